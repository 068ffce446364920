//! Debuggers, memory checkers and sanitizers.

use std::fs;
use std::process::Command;

use rds_tests::{Daemon, Process, Signal, c_program, preload_library, run, source, wait_until};

use super::support::*;

fn life() -> String {
    format!("open bind {USE} query pass share reopen")
}

/// Compiles `rds-steps` with a sanitizer, and gives the command for some steps as the manual has it.
fn sanitized(daemon: &Daemon, sanitizer: &str, runtime: &str) -> impl Fn(&str) -> Command {
    let program = rds_tests::target_dir().join(format!("rds-steps-{sanitizer}"));
    let mut compile = Command::new("cc");
    compile.args(["-pthread", &format!("-fsanitize={sanitizer}"), "-o"]).arg(&program);
    run(compile.arg(source("tests/c/rds-steps.c")));
    let runtime = run(Command::new("cc").arg(format!("-print-file-name={runtime}")));
    let preload = format!("LD_PRELOAD={} {}", runtime.trim(), preload_library().display());
    move |list| {
        // GCC 12's sanitizers cannot cope with the widest address randomisation.
        let mut command = daemon.client("setarch");
        command.args(["-R", "env", &preload]).arg(&program).arg(daemon.address().to_string());
        command.args(list.split(' '));
        command
    }
}

#[track_caller]
fn expect_report(command: &mut Command, report: &str) {
    let end = Process::spawn(command).wait();
    assert!(!end.status.success() && end.stderr.contains(report), "{end}");
}

#[test]
fn address_sanitizer_finds_the_programs_mistake_and_none_of_the_librarys() {
    let daemon = Daemon::start();
    let steps = sanitized(&daemon, "address", "libasan.so");
    run(&mut steps(&life()));
    expect_report(&mut steps("open bind overflow"), "heap-buffer-overflow");
}

#[test]
fn thread_sanitizer_does_the_same_with_the_manuals_suppression() {
    let daemon = Daemon::start();
    let steps = sanitized(&daemon, "thread", "libtsan.so");
    let manual = fs::read_to_string(source("docs/hosts.md")).unwrap();
    let file = daemon.folder().join("suppressions");
    fs::write(&file, manual.split("```\n").nth(1).unwrap()).unwrap();
    let options = format!("suppressions={}", file.display());
    run(steps(&life()).env("TSAN_OPTIONS", &options));
    expect_report(steps("open bind race").env("TSAN_OPTIONS", &options), "in race");
}

#[test]
fn valgrind_does_the_same() {
    if !is_installed("valgrind") {
        return;
    }
    let daemon = Daemon::start();
    let valgrind = "valgrind -q --error-exitcode=9 --leak-check=full";
    run(&mut wrapped_steps(&daemon, valgrind, &life()));
    expect_report(&mut wrapped_steps(&daemon, valgrind, "open bind overflow"), "Invalid write");
}

#[test]
fn gdb_stops_a_program_dumps_a_small_core_and_lets_it_finish() {
    if !is_installed("gdb") {
        return;
    }
    let daemon = Daemon::start();
    let core = daemon.folder().join("core");
    let wrapper = format!("set exec-wrapper env LD_PRELOAD={}", preload_library().display());
    let mut gdb = daemon.client("gdb");
    gdb.args(["-nx", "-batch", "-iex", "set debuginfod enabled off"]);
    for line in [&wrapper, "break cancel", "run", &format!("gcore {}", core.display()), "continue"]
    {
        gdb.args(["-ex", line]);
    }
    gdb.arg("--args").arg(c_program("rds-steps")).arg(daemon.address().to_string());
    assert_contains(&run(gdb.args(life().split(' '))), "exited normally");
    assert!(core.metadata().unwrap().len() < 16 * MIB);
}

#[test]
fn a_blocked_receive_outlasts_stops_and_a_tracer() {
    if !(is_root() && is_installed("strace")) {
        return;
    }
    let daemon = Daemon::start();
    for (port, seconds) in [(4000, 0), (4001, 600)] {
        let list = format!("open bind={port} receive={seconds}");
        let mut program = Process::spawn(&mut steps(&daemon, &list));
        reach(&mut program, "receive: waiting");
        let id = program.id().to_string();
        wait_for_futex(&program);
        program.signal(Signal::SIGSTOP);
        let status = format!("/proc/{id}/status");
        wait_until("the stop", || fs::read_to_string(&status).unwrap().contains("stopped"));
        program.signal(Signal::SIGCONT);
        wait_for_futex(&program);
        let mut tracer = Process::spawn(Command::new("strace").args(["-p", &id]));
        tracer.wait_for_output("attached");
        tracer.signal(Signal::SIGTERM);
        tracer.wait();
        wait_for_futex(&program);
        daemon.bind(0).send_to(b"x", (daemon.address(), port)).unwrap();
        program.wait().success();
    }
}
