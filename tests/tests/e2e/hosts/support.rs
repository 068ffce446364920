//! Running `tests/c/rds-steps.c`, and what else these tests share.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use rds_client::ipc::path;
use rds_tests::{Daemon, DaemonBuilder, Process, Signal, c_program, run, sh, skip, wait_until};

use crate::support::{address_of, bytes, receive};

pub const MIB: u64 = 1 << 20;
/// The steps that use an open socket in every way that needs only that socket.
pub const USE: &str = "trips=300000 timeout resize=99999 cancel";

/// Whether this is root. If not, the test is skipped.
#[track_caller]
pub fn is_root() -> bool {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        skip("it needs root");
    }
    root
}

#[track_caller]
pub fn is_installed(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        skip(format_args!("{program} is not installed"));
    }
    found
}

/// A user with no processes.
pub fn stranger() -> u32 {
    fastrand::u32(20_000..60_000)
}

/// `rds-steps` as a client of the daemon, started through `wrapper` if that has any words.
pub fn wrapped_steps(daemon: &Daemon, wrapper: &str, steps: &str) -> Command {
    let mut command = daemon.preloaded("env");
    command.args(wrapper.split_whitespace()).arg(c_program("rds-steps"));
    command.arg(daemon.address().to_string()).args(steps.split_whitespace());
    command
}

pub fn steps(daemon: &Daemon, steps: &str) -> Command {
    wrapped_steps(daemon, "", steps)
}

/// Has the daemon started after these steps.
pub fn after_steps(builder: DaemonBuilder, steps: &str) -> DaemonBuilder {
    let program = c_program("rds-steps");
    let words = [program.to_str().unwrap(), "0.0.0.0"].into_iter().chain(steps.split(' '));
    builder.wrapper(&words.chain(["--"]).collect::<Vec<_>>())
}

/// A daemon that is to run as a user of its own.
pub fn as_stranger(builder: DaemonBuilder) -> Daemon {
    let daemon = after_steps(builder, &format!("user={}", stranger())).stopped();
    fs::set_permissions(daemon.folder(), Permissions::from_mode(0o777)).unwrap();
    fs::set_permissions(daemon.config_path(), Permissions::from_mode(0o644)).unwrap();
    daemon
}

/// Starts the steps, and waits until they have come to `wait=NAME`.
#[track_caller]
pub fn run_until(command: &mut Command, name: &str) -> Process {
    let mut program = Process::spawn(command);
    reach(&mut program, &format!("wait: {name}"));
    program
}

#[track_caller]
pub fn reach(program: &mut Process, line: &str) {
    wait_until(line, || {
        assert!(program.is_running(), "it ended before {line:?}");
        program.stdout().contains(line)
    });
}

/// Lets the steps go on from a `wait`, and asserts that the rest succeed.
#[track_caller]
pub fn finish(mut program: Process) {
    program.signal(Signal::SIGUSR1);
    program.wait().success();
}

/// Asserts which step fails and how, and gives the standard error.
#[track_caller]
pub fn failure(command: &mut Command, line: &str) -> String {
    let end = Process::spawn(command).wait();
    assert_eq!((end.status.code(), end.stdout.trim()), (Some(1), line), "{end}");
    end.stderr
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
}

#[track_caller]
pub fn wait_for_log(daemon: &Daemon, text: &str) {
    wait_until(&format!("{text:?} in the log"), || daemon.log().contains(text));
}

/// Sends messages up to the largest size each way.
#[track_caller]
pub fn exchange(a: &Daemon, b: &Daemon) {
    let sockets = [a.bind(0), b.bind(0)];
    for len in [1, 40_000, MIB as usize] {
        for (from, to) in [(0, 1), (1, 0)] {
            sockets[from].send_to(&bytes(len, 1), address_of(&sockets[to])).unwrap();
            assert!(receive(&sockets[to]) == bytes(len, 1));
        }
    }
}

pub fn state_folder(daemon: &Daemon) -> PathBuf {
    path::state_folder(&daemon.socket())
}

/// The bytes that the files with send rings have pages for.
pub fn send_ring_memory(daemon: &Daemon) -> u64 {
    let files = fs::read_dir(state_folder(daemon)).unwrap().map(|entry| entry.unwrap().path());
    let rings = files.filter(|file| file.extension().is_some_and(|kind| kind == "tx"));
    rings.map(|file| file.metadata().unwrap().blocks() * 512).sum()
}

/// The numbers of system calls, as the `allow` and `refuse` steps take them.
#[track_caller]
pub fn system_calls<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    static NUMBERS: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
        let macros = sh("cc -E -dM -include sys/syscall.h - </dev/null");
        let pairs = macros.lines().filter_map(|l| l.strip_prefix("#define __NR_")?.split_once(' '));
        pairs.map(|(name, number)| (name.into(), number.into())).collect()
    });
    let number = |name| NUMBERS.get(name).unwrap_or_else(|| panic!("{name} is no system call"));
    names.into_iter().map(|name| number(name).as_str()).collect::<Vec<_>>().join(",")
}

/// Runs the steps, and asserts that they succeed.
#[track_caller]
pub fn succeed(daemon: &Daemon, list: &str) {
    run(&mut steps(daemon, list));
}

/// Waits until the program's first thread sleeps in one of the futex calls.
#[track_caller]
pub fn wait_for_futex(program: &Process) {
    let (file, calls) = (
        format!("/proc/{}/syscall", program.id()),
        system_calls(["futex", "futex_waitv", "restart_syscall"]),
    );
    wait_until("the call to sleep", || {
        let state = fs::read_to_string(&file).unwrap();
        calls.split(',').any(|call| state.split(' ').next() == Some(call))
    });
}
