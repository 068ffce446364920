//! The command, through libibumad, against ibsim's simulated subnets.

mod nets;
mod sim;

use std::process::Command;
use std::time::Duration;
use std::{env, fs, io};

use rds_fabric::{Arrival, Packet, Settings, Umad, Wire};
use sim::{FABRIC, Ran, Sim, Topology};

#[test]
fn a_fat_tree_of_702_nodes_matches_ibnetdiscover() {
    let Some(sim) = Sim::start(nets::fat_tree(18, 36, 18)) else { return };
    let ran = sim.fabric(&["--json", "--progress", "always"]).exits(0);
    let found = Topology::from_json(&ran.json());
    assert_eq!((found.nodes.len(), found.links.len()), (702, 1296));
    assert_eq!(found, sim.ibnetdiscover());
    assert!(ran.stderr.contains("walking: "), "{}", ran.stderr);
}

#[test]
fn irregular_subnets_match_ibnetdiscover() {
    for seed in 0..12 {
        let Some(sim) = Sim::start(nets::irregular(seed)) else { return };
        let window = (1 + seed * 5).to_string();
        let found = Topology::from_json(&sim.fabric(&["--json", "-w", &window]).exits(0).json());
        assert!(found.links.len() > found.nodes.len());
        assert_eq!(found, sim.ibnetdiscover(), "seed {seed}");
    }
}

#[test]
fn a_walk_can_start_on_a_switch_or_cross_no_switch() {
    let on_a_switch = "Switch 4 \"s\"\n[3] \"h\"[1]\n\nHca 1 \"h\"\n[1] \"s\"[3]\n";
    let back_to_back = "Hca 1 \"g\"\n[1] \"h\"[1]\n\nHca 1 \"h\"\n[1] \"g\"[1]\n";
    for net in [on_a_switch, back_to_back] {
        let Some(sim) = Sim::start(net) else { return };
        let found = Topology::from_json(&sim.fabric(&["--json"]).exits(0).json());
        assert_eq!(found.links.len(), 1);
        assert_eq!(found, sim.ibnetdiscover());
        assert_eq!(
            sim.fabric(&["--hops", "h", "--json"]).json()["hops"].as_array().unwrap().len(),
            1
        );
    }
}

#[test]
fn tables_and_graphs_show_state_width_and_speed() {
    let Some(sim) = Sim::start(nets::small("1xDDR")) else { return };
    let table = sim.fabric(&[]).exits(0);
    table.has_row("switch - 6 3 left");
    table.has_row("left 3 right 4 init 1x DDR");
    table.has_row("2 switches, 2 adapters, 5 links, seen from alpha HCA-1 port 1");
    let ports = sim.fabric(&["--ports"]).exits(0);
    ports.has_row("right 3 - init link_up 4x EDR beta HCA-1 2");
    ports.has_row("right 6 - down polling - - -");
    ports.has_row("alpha HCA-1 2 - down polling - - -");
    let graph = sim.fabric(&["--dot"]).exits(0).stdout;
    assert_eq!((graph.matches("shape=").count(), graph.matches(" -- ").count()), (4, 5));
    assert!(graph.contains(r#"[taillabel="3", headlabel="4", label="init 1x DDR"]"#), "{graph}");
}

#[test]
fn hops_lead_to_a_name_a_guid_or_a_lid() {
    let Some(mut sim) = Sim::start(nets::small("4xEDR")) else { return };
    sim.console("Baselid \"beta HCA-1\"[2] 77");
    let by_name = sim.fabric(&["--hops", "beta"]).exits(0);
    let hops = ["alpha HCA-1 1 left 1", "left 2 right 1", "right 2 beta HCA-1 1"];
    assert_eq!(by_name.rows()[1..4], hops.map(|hop| format!("{hop} init 4x EDR")));
    let by_lid = sim.fabric(&["--hops", "77", "--json"]).exits(0).json();
    assert_eq!(by_lid["route"], "0,1,2,3");
    let guid = by_lid["target"]["guid"].as_str().unwrap();
    assert_eq!(sim.fabric(&["--hops", guid]).exits(0).stdout, by_name.stdout);
    let there = Ran::of(sim.command("smpquery").args(["-t", "30000", "-D", "nodedesc", "0,1,2,3"]));
    assert!(there.stdout.contains("beta HCA-1"));
    assert!(sim.fabric(&["--hops", "gamma"]).exits(1).stderr.contains("no node has"));
}

#[test]
fn an_unlinked_port_shows_in_the_comparison_by_switch_and_port() {
    let Some(mut sim) = Sim::start(nets::fat_tree(2, 3, 2)) else { return };
    sim.fabric(&["--save", "before"]).exits(0);
    assert!(sim.fabric(&["--compare", "before"]).exits(0).stdout.starts_with("nothing changed"));
    sim.console("Unlink \"leaf1\"[4]");
    sim.console("Unlink \"leaf2\"[1]");
    let changes = sim.fabric(&["--compare", "before", "--save", "after"]).exits(4);
    changes.has_row("gone leaf1 4 spine1 2 init 4x SDR -");
    changes.has_row("gone leaf2 1 host2-0 1 init 4x SDR -");
    changes.has_row("gone adapter host2-0");
    assert!(changes.stdout.contains("2 links and 1 node changed"));
    let back = sim.fabric(&["--load", "before", "--compare", "after", "--json"]).exits(4).json();
    let link = &back["links"][0];
    assert_eq!((&link["change"], &link["a"]["description"]), (&"new".into(), &"leaf1".into()));
    assert_eq!(link["a"]["port"], 4);
}

#[test]
fn a_narrower_or_slower_link_shows_in_the_comparison() {
    let Some(first) = Sim::start(nets::small("4xFDR10")) else { return };
    first.fabric(&["--save", "before"]).exits(0);
    let before = first.path("before");
    for (change, rate) in [("slower", "1x FDR10"), ("slower", "4x QDR"), ("faster", "4x HDR")] {
        let sim = Sim::start(nets::small(&rate.replace(' ', ""))).unwrap();
        let changes = sim.fabric(&["--compare", before.to_str().unwrap()]).exits(4);
        changes.has_row(&format!("{change} left 3 right 4 init 4x FDR10 init {rate}"));
    }
}

#[test]
fn a_switch_that_drops_packets_gives_a_partial_result() {
    let Some(mut sim) = Sim::start(nets::fat_tree(2, 3, 2)) else { return };
    sim.fabric(&["--save", "good"]).exits(0);
    let good = fs::read(sim.path("good")).unwrap();
    sim.console("Error \"leaf2\" 100");
    let table = sim.fabric(&[]).exits(3);
    table.has_row("neighbour of spine0 3 NodeInfo 0,1,3,3 no answer");
    table.has_row("4 switches, 4 adapters, 8 links, seen from host0-0 port 1");
    assert!(table.stderr.contains("partial result"));
    assert_eq!(sim.fabric(&["--json", "--retries", "5"]).exits(3).json()["queries"]["retries"], 10);

    sim.console("Unlink \"leaf1\"[1]");
    let changes = sim.fabric(&["--compare", "good", "--save", "good"]).exits(3);
    changes.has_row("gone leaf1 1 host1-0 1 init 4x SDR -");
    changes.has_row("unseen leaf2 1 host2-0 1 init 4x SDR -");
    assert_eq!(fs::read(sim.path("good")).unwrap(), good);
}

#[test]
fn a_node_that_withholds_its_description_is_still_walked() {
    let Some(mut sim) = Sim::start(nets::small("4xEDR")) else { return };
    sim.console("Error \"beta HCA-1\" 100 16");
    let json = sim.fabric(&["--json"]).exits(3).json();
    assert_eq!(Topology::from_json(&json).links.len(), 5);
    assert_eq!(json["unanswered"][0]["attribute"], "NodeDescription");
}

#[test]
fn a_local_port_without_a_cable_is_said_to_be_so() {
    let Some(mut sim) = Sim::start(nets::small("4xEDR")) else { return };
    sim.console("Unlink \"left\"[1]");
    assert!(sim.fabric(&[]).exits(0).stderr.contains("the local port has no link"));
    assert!(sim.fabric(&["--device", "other"]).exits(1).stderr.contains("found: ibsim0 port 1"));
}

/// Counts what is on the wire, apart from the engine's own accounts.
struct Counted {
    port: Umad,
    waiting: usize,
    peak: usize,
}

impl Wire for &mut Counted {
    fn send(&mut self, packet: &Packet, timeout: Duration) -> io::Result<()> {
        self.waiting += 1;
        self.peak = self.peak.max(self.waiting);
        self.port.send(packet, timeout)
    }

    fn receive(&mut self, wait: Duration) -> io::Result<Option<Arrival>> {
        let arrival = self.port.receive(wait)?;
        self.waiting -= usize::from(arrival.is_some());
        Ok(arrival)
    }
}

#[test]
fn the_window_is_never_exceeded() {
    // libibumad reaches the simulator only in a process that was started under it.
    if env::var_os("RDS_FABRIC_TEST_ATTACHED").is_none() {
        let Some(mut sim) = Sim::start(nets::fat_tree(6, 12, 12)) else { return };
        sim.console("Error \"spine1\" 40");
        let mut again = sim.command(env::current_exe().unwrap());
        again
            .args(["--exact", "the_window_is_never_exceeded"])
            .env("RDS_FABRIC_TEST_ATTACHED", "1");
        assert!(Ran::of(&mut again).exits(0).stdout.contains("1 passed"));
        return;
    }
    for window in [1, 2, 4, 64] {
        let mut wire = Counted { port: Umad::open(None, None).unwrap(), waiting: 0, peak: 0 };
        let timeout = Duration::from_secs(30);
        let settings =
            Settings { window: window.try_into().unwrap(), timeout, retries: 2, m_key: 0 };
        let fabric = rds_fabric::walk(&mut wire, settings, |_| {}).unwrap();
        assert!(fabric.queries.retries > 0 && fabric.nodes.len() > 150);
        assert_eq!((wire.peak, wire.waiting), (window, 0));
    }
}

#[test]
fn control_characters_in_a_description_print_harmlessly() {
    let name = "x\x1b]0;y\x07\x08\x7f\u{9b}\u{202e}&lt;\\";
    let mut net = nets::Net::default();
    let [host, switch] =
        [("Hca", "host"), ("Switch", name)].map(|(kind, name)| net.node(kind, name, 2));
    net.cable(host, switch, "4xSDR");
    let Some(mut sim) = Sim::start(net.text()) else { return };
    let json = sim.fabric(&["--json", "--save", "before"]).exits(0);
    assert_eq!(json.json()["nodes"][1]["description"], name);
    let mut outputs = vec![json];
    outputs.extend(
        [&[][..], &["--ports"], &["--dot"], &["--hops", name]]
            .map(|args| sim.fabric(args).exits(0)),
    );
    sim.console("Unlink \"host\"[1]");
    outputs.push(sim.fabric(&["--compare", "before"]).exits(4));
    for Ran { stdout, .. } in &outputs {
        assert!(stdout.contains("]0;y"), "{stdout}");
        assert!(stdout.chars().all(|c| matches!(c, ' '..='~' | '\n')), "{stdout:?}");
    }
    assert!(outputs[3].stdout.contains(r"&amp;lt;\\\n0x"), "{}", outputs[3].stdout);
}

#[test]
fn with_no_infiniband_port_it_says_so() {
    let mut command = Command::new(FABRIC);
    if fs::exists("/sys/class/infiniband").unwrap() {
        command.args(["--device", "absent"]);
    }
    let ran = Ran::of(&mut command).exits(1);
    assert!(ran.stderr.contains("no InfiniBand port") && ran.stderr.contains("RoCE and iWARP"));
}

#[test]
fn bad_input_is_named() {
    let Some(sim) = Sim::start(nets::small("4xEDR")) else { return };
    let good = sim.fabric(&["--json", "--m-key", "0xfeed"]).exits(0).stdout;
    for (contents, cause) in [
        (good[..200].to_owned(), "EOF while parsing"),
        (good.replace("\"format\": 1", "\"format\": 9"), "its format is 9"),
        (good.replace("\"port\": 4", "\"port\": 40"), "port 40 has a link but is not listed"),
        (good.replace("\"init\"", r#""\u001b""#), r"unknown variant `\u{1b}`"),
    ] {
        fs::write(sim.path("bad"), contents).unwrap();
        let error = sim.fabric(&["--compare", "bad"]).exits(1).stderr;
        assert!(error.contains("bad is not a snapshot") && error.contains(cause), "{error}");
    }
    assert!(sim.fabric(&["--m-key-file", "bad"]).exits(1).stderr.contains("64-bit number"));
    assert!(sim.fabric(&["--save", "no/such"]).exits(1).stderr.contains("cannot write no/such"));
    assert!(sim.fabric(&["--window", "0"]).exits(2).stderr.contains("from 1 to 64"));
    rds_fabric::command().debug_assert();
}
