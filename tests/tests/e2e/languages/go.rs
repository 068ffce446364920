//! The Go library's own tests, and installing it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rds_tests::packages::{Format, Root};
use rds_tests::{Build, Daemon, Process, run, skip, source, target_dir};

pub fn is_available() -> bool {
    let found = Command::new("go").arg("version").output().is_ok();
    if !found {
        skip("needs go, from the package golang-go");
    }
    found
}

/// `go` in a folder, with no cgo and no network.
pub fn command(folder: &Path) -> Command {
    let mut go = Command::new("go");
    go.current_dir(folder).env("GOCACHE", target_dir().with_file_name("go-cache"));
    go.envs([("CGO_ENABLED", "0"), ("GOPROXY", "off"), ("GOFLAGS", "-buildvcs=false")]);
    go
}

#[test]
fn its_own_tests_pass_under_the_race_detector() {
    if is_available() {
        let daemon = Daemon::start();
        let mut go = command(&source("bindings/go"));
        go.args(["test", "-race", "-count=1", "-v", "."]).env("CGO_ENABLED", "1");
        go.env("RDSD_SOCKET", daemon.socket()).env("RDS_ADDRESS", daemon.address().to_string());
        let shown = Process::spawn(&mut go).wait_within(Duration::from_secs(300)).success();
        assert!(shown.matches("--- PASS").count() >= 6, "{shown}");
    }
}

/// Builds the example in a module of its own, which finds the library at `library`, and runs it.
fn run_example(library: &Path) {
    let (daemon, folder) = (Daemon::start(), tempfile::tempdir().unwrap());
    fs::copy(library.join("examples/hello/main.go"), folder.path().join("main.go")).unwrap();
    let go = |args: &[&str]| run(command(folder.path()).args(args));
    go(&["mod", "init", "hello"]);
    go(&["mod", "edit", "-replace", &format!("rdsd/rds={}", library.display())]);
    go(&["mod", "tidy"]);
    go(&["build"]);
    let shown = run(daemon.client(folder.path().join("hello")).arg(daemon.address().to_string()));
    assert_eq!(shown, "the server says HELLO\n");
}

#[test]
fn the_example_runs_from_the_deb() {
    let Some(root) = Root::new(Format::Deb).filter(|_| is_available()) else { return };
    let folder = tempfile::tempdir().unwrap();
    let deb = Format::Deb.build(Build::Current, &folder.path().join("deb"), &[]);
    root.sh(&format!("dpkg-deb --extract {} .", deb.display()));
    run_example(&root.path().join("usr/share/gocode/src/rdsd/rds"));
}

#[test]
fn the_example_runs_from_a_git_url() {
    if is_available() {
        let (clone, url) =
            (tempfile::tempdir().unwrap(), format!("file://{}", source("").display()));
        run(Command::new("git").args(["clone", "--quiet", "--depth=1", &url]).arg(clone.path()));
        run_example(&clone.path().join("bindings/go"));
    }
}
