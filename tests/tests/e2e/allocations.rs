//! Neither a daemon nor a client allocates for a message.

use std::fs;
use std::process::Command;

use rds_tests::{Daemon, run, source};

#[test]
fn more_messages_take_no_more_allocations() {
    let folder = tempfile::tempdir().unwrap();
    let counter = folder.path().join("counter.so");
    let code = source("tests/c/count-allocations.c");
    run(Command::new("cc")
        .args(["-O2", "-Wall", "-shared", "-fPIC", "-o"])
        .arg(&counter)
        .arg(code));
    let files = ["first", "second", "client"].map(|name| folder.path().join(name));
    let [a, b] = [&files[0], &files[1]]
        .map(|file| Daemon::builder().env("LD_PRELOAD", &counter).env("ALLOCATIONS", file).start());
    let counts = || {
        let read = |file| fs::read(file).map_or(0, |b| i64::from_ne_bytes(b.try_into().unwrap()));
        files.each_ref().map(read)
    };
    let place = |daemon: &Daemon| format!("{}@{}", daemon.address(), daemon.socket().display());

    // A round trip is a batch of its own at every stage, so it also shows what a batch allocates.
    for (test, size, to, extra) in [
        ("latency", "64", &b, 3_000),
        ("latency", "64", &a, 3_000),
        ("stream", "64", &b, 100_000),
        ("stream", "8..128KiB", &b, 3_000),
    ] {
        let allocations = |messages: i64| {
            let before = counts();
            run(a
                .tool("rds-bench")
                .args([test, "--quiet", "--size", size, "--count", &messages.to_string()])
                .args(["--from", &place(&a), "--to", &place(to)])
                .env("LD_PRELOAD", &counter)
                .env("ALLOCATIONS", &files[2]));
            let after = counts();
            [0, 1, 2].map(|process| after[process] - before[process])
        };
        let (few, many) = (allocations(10), allocations(10 + extra));
        assert!(few[0] > 0 && few[2] > 0, "setting up allocates, so the counter is not working");
        // What is allowed is for timers, and for lists that reach their size.
        let allowed = (0..3).all(|process| many[process] - few[process] < extra / 10);
        assert!(allowed, "{test} of {size}: {few:?} allocations, {many:?} with {extra} more");
    }
}
