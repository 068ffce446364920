//! The names that scripts depend on: JSON fields, counters, metrics, drop reasons and flags.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;
use std::process::Command;

use rds_tests::Build::{self, Current, Released};
use rds_tests::{Daemon, Process, address, run, wait_until};
use serde_json::Value;

use crate::support::*;

/// The values in a JSON document by path, such as `.sockets[].pid`. The items of a list share one.
fn fields(document: &Value) -> BTreeMap<String, &Value> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![(String::new(), document)]);
    while let Some((path, value)) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items.iter().map(|it| (format!("{path}[]"), it))),
            // These are keyed by whatever reasons came up in this run.
            Value::Object(_) if path.ends_with(".drops") || path.ends_with(".failures") => {}
            Value::Object(members) => {
                pending.extend(members.iter().map(|(name, it)| (format!("{path}.{name}"), it)));
            }
            _ => {}
        }
        found.insert(path, value);
    }
    found
}

/// Asserts that `old` has at least so many fields, and `new` each of them with the same type.
#[track_caller]
fn assert_fields_kept(old: &Value, new: &Value, at_least: usize) {
    let (old, new) = (fields(old), fields(new));
    assert!(old.len() >= at_least, "only {} fields: {:?}", old.len(), old.keys());
    let alike =
        |a: &Value, b: &Value| a.is_null() || b.is_null() || discriminant(a) == discriminant(b);
    let lost = old.iter().filter(|(path, was)| !new.get(*path).is_some_and(|is| alike(was, is)));
    let lost: Vec<_> = lost.map(|(path, _)| path).collect();
    assert!(lost.is_empty(), "gone, or of another type: {lost:?}");
}

/// What a build's own tools say of a daemon that has queued messages and a drop behind it.
struct Outputs {
    report: Value,
    metrics: String,
}

impl Outputs {
    fn of(build: Build) -> Self {
        let own = address();
        let options = with_old_clients(build).clients(build);
        let a = options.clone().listen(own).set("metrics.listen", format!("{own}:9385")).start();
        let [b, mut absent] = [(); 2].map(|()| options.clone().start());
        let mut streams = [Batches::start(&b, &a, 4000, 2), Batches::start(&a, &absent, 4001, 2)];
        absent.stop();
        streams.iter_mut().for_each(|[sender, _]| sender.step());
        for name in ["recv_messages", "send_messages"] {
            wait_until(name, || counter(&a, name) == Batches::MESSAGES);
        }
        a.reset(b.address());
        a.wait_for_state(b.address(), "up");
        let url = format!("http://{own}:9385/metrics");
        Self {
            report: json(&mut tool(&a, "rds-info --json -rst")),
            metrics: run(Command::new("curl").args(["-sSf", "--noproxy", "*", &url])),
        }
    }

    fn metric_types(&self) -> BTreeSet<&str> {
        self.metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")).collect()
    }
}

#[test]
fn the_report_and_the_metrics_keep_their_fields_and_counters() {
    let [old, new] = [Released, Current].map(Outputs::of);
    assert_fields_kept(&old.report, &new.report, 120);
    let (old, new) = (old.metric_types(), new.metric_types());
    assert!(old.len() >= 30, "{old:?}");
    assert_eq!(old.difference(&new).collect::<Vec<_>>(), [&""; 0], "metrics that are gone");
}

#[test]
fn the_benchmark_keeps_its_fields() {
    for test in ["stream", "latency"] {
        let [old, new] = [Released, Current].map(|build| {
            let args = [test, "--spawn", "--json", "--quiet", "-n", "10"];
            json(Command::new(build.binary("rds-bench")).args(args))
        });
        assert_fields_kept(&old, &new, 15);
    }
}

#[test]
fn drop_reasons_keep_their_codes_and_names() {
    let [old, new] = [Released, Current]
        .map(|build| json(Command::new(build.binary("rds-info")).args(["--reasons", "--json"])));
    assert_fields_kept(&old, &new, 5);
    let [old, new] = [old, new].map(|reasons| -> BTreeSet<_> {
        let reasons = reasons.as_array().unwrap().iter();
        reasons.map(|reason| format!("{} {}", reason["code"], reason["name"])).collect()
    });
    assert!(old.len() >= 57, "{old:?}");
    assert!(old.is_subset(&new), "gone: {:?}", old.difference(&new).collect::<Vec<_>>());
}

/// The flags that begin the lines of a `--help` text.
fn flags(help: &str) -> Vec<&str> {
    let words = help.lines().flat_map(|line| {
        line.split([' ', ',']).filter(|word| !word.is_empty()).take_while(|w| w.starts_with('-'))
    });
    let flags = words.map(|word| word.split(['[', '=']).next().unwrap());
    flags.filter(|flag| flag.len() > 1).collect()
}

/// A deprecated flag may be hidden from the help, so each is put to the parser.
#[test]
fn every_old_flag_is_still_known() {
    let unused = Daemon::builder().stopped();
    let programs = ["rdsd", "rds-info", "rds-ping", "rds-ctl", "rds-bench", "rds-fabric"];
    let mut tried = 0;
    for program in programs {
        // `--help` ends each run before it does anything.
        let is_known = |flag| {
            let end = Process::spawn(unused.tool(program).args([flag, "--help"])).wait();
            !end.stderr.contains("unexpected argument")
        };
        assert!(!is_known("--no-such-flag"), "{program} refuses a flag in other words");
        let help = run(Command::new(Released.binary(program)).arg("--help"));
        for flag in flags(&help) {
            assert!(is_known(flag), "{program} no longer takes {flag}");
            tried += 1;
        }
    }
    assert!(tried >= 100, "only {tried} flags");
}
