//! The Python library's own tests, and installing it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use rds_tests::packages::{make, package_in};
use rds_tests::{Build, Daemon, Process, binary, run, skip, source, target_dir};

/// Python with this checkout's library, and every warning an error.
pub fn command() -> Command {
    let mut python = Command::new("python3");
    python.args(["-W", "error"]).env("PYTHONPATH", source("bindings/python"));
    python
}

#[test]
fn its_own_tests_pass() {
    let mut python = command();
    python.args(["-X", "dev"]).arg(source("bindings/python/tests/test_socket.py"));
    python.env("RDSD", binary("rdsd")).env("RDS_ADDRESS", rds_tests::address().to_string());
    let finished = Process::spawn(&mut python).wait();
    assert!(
        finished.stderr.ends_with("\nOK\n") && !finished.stderr.contains("Warning"),
        "{finished}"
    );
}

/// The pip that `make setup` or `make lint` has made, which has the build backend and so needs no network.
fn pip() -> Option<PathBuf> {
    let pip = Some(target_dir().with_file_name("venv/bin/pip")).filter(|pip| pip.exists());
    if pip.is_none() {
        skip("needs the Python environment that `make setup` makes");
    }
    pip
}

/// Installs the library into a folder of its own, and runs the examples with nothing else.
fn run_examples(pip: PathBuf, package: impl AsRef<OsStr>) {
    let (daemon, folder) = (Daemon::start(), tempfile::tempdir().unwrap());
    let flags = ["install", "--quiet", "--no-index", "--no-build-isolation", "--target"];
    run(Command::new(pip).args(flags).arg(folder.path()).arg(package));
    assert!(folder.path().join("rdsd/py.typed").exists());
    let example = |name: &str| {
        let mut python = daemon.client("python3");
        python.args(["-S", "-W", "error"]).arg(source("bindings/python/examples").join(name));
        run(python.arg(daemon.address().to_string()).env("PYTHONPATH", folder.path()))
    };
    let shown = example("hello.py");
    assert!(shown.starts_with("the server says HELLO\nno socket is bound to 127."), "{shown}");
    assert_eq!(example("hello_asyncio.py"), "the server says HELLO AGAIN\n");
}

#[test]
fn the_examples_run_from_a_wheel() {
    let Some(pip) = pip() else { return };
    let folder = tempfile::tempdir().unwrap();
    run(make(Build::Current, "wheel").arg(format!("WHEEL_DIR={}", folder.path().display())));
    run_examples(pip, package_in(folder.path()));
}

#[test]
fn the_examples_run_from_a_git_url() {
    let Some(pip) = pip() else { return };
    run_examples(pip, format!("git+file://{}#subdirectory=bindings/python", source("").display()));
}
