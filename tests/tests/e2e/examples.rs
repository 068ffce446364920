//! The demo and the examples, run as the manual says.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rds_client::DropReason;
use rds_tests::{Daemon, Process, binary, run, skip, source, target_dir};

const NOBODY: u32 = 65534;

#[test]
fn the_demo_needs_no_root_loses_nothing_and_cleans_up() {
    // Copies, because that user may not be able to enter the checkout.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let programs = ["rdsd", "rdsd-info", "rdsd-ping", "rds-ctl", "rds-bench"].map(binary);
    run(Command::new("install").args(programs).arg(source("examples/demo")).arg(folder.path()));
    let mut demo = Command::new(folder.path().join("demo"));
    demo.arg(folder.path()).current_dir("/").env("RDSD_SOCKET", "/nonexistent").process_group(0);
    if nix::unistd::geteuid().is_root() {
        demo.uid(NOBODY).gid(NOBODY).env_remove("TMPDIR");
    }
    let demo = Process::spawn(&mut demo);
    let group = nix::unistd::Pid::from_raw(demo.id() as i32);
    let shown = demo.wait().success();
    assert!(shown.contains("0 lost, 0 duplicated, 0 reordered, 0 corrupt"), "{shown}");
    assert!(shown.contains("Latest: 127.0.0.1 -> 127.0.0.2, user_reset"), "{shown}");
    assert!(nix::sys::signal::killpg(group, None).is_err(), "the demo left a process behind");
}

#[test]
fn the_python_example_talks_between_two_daemons() {
    let (a, b) = Daemon::pair();
    let [near, far] = [&a, &b].map(|daemon| daemon.address().to_string());
    let python = |daemon: &Daemon, args: &[&str]| {
        Process::spawn(
            daemon.client("python3").arg("-I").arg(source("examples/plain.py")).args(args),
        )
    };
    let server = python(&b, &["echo", &far, "4000"]);
    server.wait_for_output("listening");
    let answer = python(&a, &["send", &near, &far, "4000", "hello"]).wait().success();
    assert_eq!(answer, format!("{far} port 4000 says b'hello'\n"));

    let socket = a.bind(0);
    let large = crate::support::bytes(rds_client::MAX_MESSAGE, 0);
    socket.send_to(&large, (b.address(), 4000)).unwrap();
    assert!(crate::support::receive(&socket) == large);

    let failed = python(&a, &["send", &near, &far, "4001", "hello"]).wait();
    assert_eq!(failed.stderr, format!("plain.py: no socket is bound to {far}:4001\n"));
    assert_eq!(failed.status.code(), Some(1));
}

#[test]
fn the_rust_examples_talk_to_each_other() {
    let folder = target_dir().join("examples");
    if !folder.join("tokio_fan_out").exists() {
        return skip("the examples are not built; `cargo test --workspace` builds them");
    }
    let (a, b) = Daemon::pair();
    let start = |daemon: &Daemon, name: &str, args: &[&str]| {
        Process::spawn(daemon.client(folder.join(name)).args(args))
    };
    let [own, near, far] =
        [(&a, 0), (&a, 4000), (&b, 4000)].map(|(d, port)| format!("{}:{port}", d.address()));
    let servers = [start(&a, "echo", &[&near]), start(&b, "echo", &[&far])];
    servers.iter().for_each(|server| server.wait_for_output("listening"));
    assert_eq!(start(&a, "hello", &[&own, &far]).wait().success(), format!("{far} says hello\n"));
    let answers = start(&a, "tokio_fan_out", &[&own, &near, &far]).wait().success();
    assert!([near, far].iter().all(|peer| answers.contains(&format!("{peer} says hello"))));

    let store = format!("{}:4001", b.address());
    let server = start(&b, "blocks", &["serve", &store]);
    server.wait_for_output("listening");
    let used = start(&a, "blocks", &["use", &own, &store]).wait().success();
    assert_eq!(used, "block 7 came back the same\n");

    let drops = start(&a, "drops", &[]);
    drops.wait_for_output("waiting");
    a.reset(b.address());
    drops.wait_for_output(&format!("user_reset. {}", DropReason::UserReset.advice()));
}
