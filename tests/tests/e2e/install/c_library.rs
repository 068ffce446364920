//! `<rdsd.h>` and librdsd. `packages.rs` tries them from the deb and the RPM.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rds_tests::c_library::{self, Installed};
use rds_tests::{Build, Daemon, Process, address, packages, run, source, target_dir};

use crate::support::{receive, wipe};

/// Runs a `make install` into `prefix`.
fn install(make: &mut Command, prefix: &Path) -> Installed {
    make.args(["PREFIX", "SYSCONFDIR"].map(|name| format!("{name}={}", prefix.display())));
    Process::spawn(make).wait_within(Duration::from_secs(3600)).success();
    Installed { root: "/".into(), libraries: prefix.join("lib") }
}

#[test]
fn the_installed_library_passes_its_cases_shared_and_static_and_exports_only_its_header() {
    let prefix = tempfile::tempdir().unwrap();
    let library = install(&mut packages::make(Build::Current, "install"), prefix.path());

    let header = fs::read_to_string(prefix.path().join("include/rdsd.h")).unwrap();
    let declarations = header.lines().filter(|line| line.starts_with(char::is_alphabetic));
    let declared: BTreeSet<_> =
        declarations.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next()).collect();
    assert!(declared.len() > 20, "{declared:?}");
    for file in ["--dynamic librdsd.so", "librdsd.a"] {
        let symbols = library.sh(&format!("nm --defined-only --extern-only {file}"));
        let names = symbols.lines().filter_map(|line| line.split(' ').nth(2));
        assert_eq!(names.collect::<BTreeSet<_>>(), declared, "{file}");
    }

    let daemon = Daemon::start();
    let addresses = [daemon.address(), address()].map(|ip| ip.to_string());
    for program in library.compile(&source("tests/c/library.c"), prefix.path()) {
        let cases = run(&mut Command::new(&program));
        assert_eq!(cases.lines().count(), 14);
        for case in cases.lines() {
            let finished =
                Process::spawn(daemon.client(&program).args(&addresses).arg(case)).wait();
            assert_eq!(finished.stderr, "", "{case}");
            finished.success();
        }
    }

    let from_cpp = library.sh(
        r#"printf '#include <rdsd.h>\n#include <cstdio>\nint main() { rds_close(-1); puts(rds_last_error()); }' |
        c++ -x c++ - $(pkg-config --cflags --libs rdsd) -o ../cpp; LD_LIBRARY_PATH=. ../cpp"#,
    );
    assert_eq!(from_cpp, "rds_close: Bad file descriptor\n");
}

#[test]
fn a_socket_uses_its_lane_and_hears_of_its_peer() {
    let (near, mut far) = Daemon::pair();
    let (reader, folder) = (far.bind(4000), tempfile::tempdir().unwrap());
    let program = folder.path().join("library");
    c_library::compile(&source("tests/c/library.c"), &program);
    let addresses = [&near, &far].map(|daemon| daemon.address().to_string());
    let watcher = Process::spawn(near.client(program).args(&addresses).arg("watch"));
    assert_eq!(receive(&reader), b"x");
    let connections = near.control().report().unwrap().connections;
    assert!(connections.iter().any(|connection| connection.tos == 8), "{connections:?}");

    let expect = |news: &str| watcher.wait_for_output(&format!("{} is {news}\n", addresses[1]));
    far.kill();
    expect("down");
    wipe(&far);
    far.launch();
    expect("up");
    expect("lost state");
}

/// Clones the last commit from a URL, installs that, removes the clone, and runs the example.
fn install_from_git(variables: &[String]) {
    let folder = tempfile::tempdir().unwrap();
    let [clone, prefix] = ["clone", "prefix"].map(|name| folder.path().join(name));
    let url = format!("file://{}", source("").display());
    run(Command::new("git").args(["clone", "--quiet", "--depth=1", &url]).arg(&clone));
    let mut make = Command::new("make");
    make.arg("-C").arg(&clone).arg("install").args(variables).env_remove("CARGO_TARGET_DIR");
    let library = install(&mut make, &prefix);
    fs::remove_dir_all(clone).unwrap();
    library.run_example(&prefix);
}

#[test]
fn a_clone_installs_the_built_library_and_the_example_runs() {
    install_from_git(&[format!("BINARIES={}", target_dir().display())]);
}

#[test]
#[ignore = "a cold release build; run it with `make c-from-git`"]
fn a_clone_builds_the_library_from_nothing_and_the_example_runs() {
    install_from_git(&[]);
}
