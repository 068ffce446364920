//! The shape of the code: no crate has an import circle, and the daemon keeps to its layers.

mod checker;
mod graph;
mod rules;
mod source;

use std::fs;
use std::path::Path;
use std::process::Command;

use graph::Graph;
use rules::Layer;
use serde_json::Value;

/// The daemon's top-level modules, top first. A module may use those in the layers below its own.
const LAYERS: [Layer; 6] = [
    Layer {
        modules: &["runtime", "control", "live", "metrics", "bonding", "cli", "systemd"],
        independent: false,
    },
    Layer { modules: &["engine"], independent: false },
    Layer { modules: &["datapath"], independent: false },
    Layer { modules: &["sockets", "peers", "links"], independent: true },
    Layer { modules: &["state"], independent: false },
    Layer {
        modules: &["clock", "config", "counters", "events", "logging", "table", "throttle"],
        independent: false,
    },
];

/// What the simulator drives, and so must not depend on a runtime.
const WITHOUT_TOKIO: [&str; 6] = ["datapath", "sockets", "peers", "links", "state", "engine"];

fn graph(root: &Path) -> Graph {
    Graph::new(root, &|file| fs::read_to_string(file).ok())
}

/// The libraries and programs of the workspace's packages that `is_wanted` picks by name.
fn crates(is_wanted: impl Fn(&str) -> bool) -> Vec<Graph> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let metadata = rds_tests::run(cargo.current_dir(rds_tests::source("")));
    let metadata: Value = serde_json::from_str(&metadata).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    packages
        .filter(|package| is_wanted(package["name"].as_str().unwrap()))
        .flat_map(|package| package["targets"].as_array().unwrap())
        .filter(|target| !matches!(target["kind"][0].as_str(), Some("test" | "example" | "bench")))
        .map(|target| graph(target["src_path"].as_str().unwrap().as_ref()))
        .collect()
}

fn daemon() -> Graph {
    let daemon = graph(&rds_tests::source("rdsd/src/lib.rs"));
    assert_saw(std::slice::from_ref(&daemon), 50, 200);
    daemon
}

/// A checker that read little would find nothing wrong.
#[track_caller]
fn assert_saw(crates: &[Graph], least_modules: usize, least_edges: usize) {
    let modules: usize = crates.iter().map(|one| one.modules.len()).sum();
    let edges: usize = crates.iter().map(|one| one.edges.len()).sum();
    println!("{modules} modules, {edges} edges");
    assert!(modules >= least_modules && edges >= least_edges, "the checker saw too little");
}

#[track_caller]
fn assert_none(what: &str, breaches: &[String]) {
    assert!(breaches.is_empty(), "{what}:\n{}", breaches.join("\n"));
}

#[track_caller]
fn assert_no_circles(is_wanted: impl Fn(&str) -> bool, least_modules: usize, least_edges: usize) {
    let crates = crates(is_wanted);
    assert_saw(&crates, least_modules, least_edges);
    let circles: Vec<_> = crates.iter().flat_map(rules::circles).collect();
    assert_none("sibling modules use each other in a circle", &circles);
}

#[test]
fn the_daemon_has_no_import_circle() {
    assert_no_circles(|name| name == "rdsd", 50, 200);
}

#[test]
fn the_tools_have_no_import_circle() {
    assert_no_circles(|name| name == "rds-tools", 15, 30);
}

#[test]
fn the_fabric_scanner_has_no_import_circle() {
    assert_no_circles(|name| name == "rds-fabric", 10, 20);
}

#[test]
fn no_other_crate_has_an_import_circle() {
    assert_no_circles(|name| !["rdsd", "rds-tools", "rds-fabric"].contains(&name), 130, 400);
}

#[test]
fn the_daemons_imports_point_downward() {
    assert_none("the layers are broken", &rules::upward_uses(&daemon(), &LAYERS));
}

#[test]
fn the_engine_is_implemented_in_at_most_three_files() {
    let daemon = daemon();
    let files = rules::files_implementing(&daemon, "Engine");
    assert!((1..=3).contains(&files.len()), "{files:#?}");
}

#[test]
fn the_daemons_core_never_names_tokio() {
    let daemon = daemon();
    for name in WITHOUT_TOKIO {
        assert!(daemon.modules.keys().any(|module| module == &[name]), "rdsd has no module {name}");
    }
    let is_core = |module: &[String]| {
        module.first().is_some_and(|top| WITHOUT_TOKIO.contains(&top.as_str()))
            && module != ["engine", "handle"]
    };
    assert_none(
        "only engine/handle.rs may name tokio",
        &rules::mentions(&daemon, "tokio", is_core),
    );
}
