//! Snapshots that the release's `rds-fabric` saved, of a subnet that ibsim simulates.

use std::fs;
use std::process::Command;

use rds_tests::Build::{self, Current, Released};
use rds_tests::{Process, run, skip, source};
use serde_json::Value;

use crate::support::json;

/// Whether `new` has all that `old` has. It may have more fields.
fn includes(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(name, was)| new.get(name).is_some_and(|is| includes(is, was)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(is, was)| includes(is, was))
        }
        _ => new == old,
    }
}

#[test]
fn an_old_snapshot_loads_and_matches_the_subnet_it_was_taken_of() {
    if Command::new("ibsim").arg("--version").output().is_err() {
        return skip("needs ibsim, from the package ibsim-utils");
    }
    let folder = tempfile::tempdir().unwrap();
    let in_subnet = |program: &str| {
        let mut command = Command::new(program);
        command.current_dir(&folder).env("IBSIM_SOCKNAME", folder.path().file_name().unwrap());
        command
    };
    let net = run(Command::new(source("rds-fabric/bench/fat-tree")).args(["2", "3", "2"]));
    fs::write(folder.path().join("net"), net).unwrap();
    let simulator = Process::spawn(in_subnet("stdbuf").args(["-oL", "ibsim", "-s", "-n", "net"]));
    simulator.wait_for_output("simulator ready");
    let fabric = |build: Build, args: &[&str]| {
        let mut command = in_subnet("ibsim-run");
        json(command.arg(build.binary("rds-fabric")).args(["--timeout=30s", "--json"]).args(args))
    };

    let old = fabric(Released, &["--save", "snapshot"]);
    assert_eq!(["nodes", "links"].map(|list| old[list].as_array().unwrap().len()), [11, 12]);
    let loaded = fabric(Current, &["--load", "snapshot"]);
    assert!(includes(&loaded, &old), "{old}\nwas loaded as\n{loaded}");
    let [old, new] = [Released, Current].map(|build| fabric(build, &["--compare", "snapshot"]));
    assert!(includes(&new, &old), "{old}\nis now\n{new}");
}
