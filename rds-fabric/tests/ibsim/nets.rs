//! Subnets, as ibsim's net files.

use std::process::Command;

use crate::sim::Ran;

pub fn fat_tree(spines: u8, leaves: u8, hosts: u8) -> String {
    let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/bench/fat-tree"));
    Ran::of(script.args([spines, leaves, hosts].map(|n| n.to_string()))).exits(0).stdout
}

struct Node {
    kind: &'static str,
    name: String,
    ports: u8,
    cables: Vec<String>,
    free: Vec<u8>,
}

#[derive(Default)]
pub struct Net(Vec<Node>);

impl Net {
    pub fn node(&mut self, kind: &'static str, name: &str, ports: u8) -> usize {
        let free = (1..=ports).rev().collect();
        self.0.push(Node { kind, name: name.into(), ports, cables: Vec::new(), free });
        self.0.len() - 1
    }

    /// Joins the next free ports of two nodes, if they have any.
    pub fn cable(&mut self, a: usize, b: usize, rate: &str) {
        let (Some(p), Some(q)) = (self.0[a].free.pop(), self.0[b].free.pop()) else { return };
        for (from, port, to, peer_port) in [(a, p, b, q), (b, q, a, p)] {
            let own = if self.0[from].kind == "Hca" { "lid 0 lmc 0 " } else { "" };
            let peer = &self.0[to].name;
            let line = format!("[{port}] \"{peer}\"[{peer_port}] # {own}\"{peer}\" lid 0 {rate}\n");
            self.0[from].cables.push(line);
        }
    }

    pub fn text(&self) -> String {
        let record = |Node { kind, name, ports, cables, .. }: &Node| {
            format!("vendid=0x2c9\ndevid=0x1003\n{kind} {ports} \"{name}\"\n{}\n", cables.concat())
        };
        self.0.iter().map(record).collect()
    }
}

/// Switches in a random tree with more cables added, which makes loops, parallel cables and
/// cables from a switch to itself. Adapters have two ports, and one or both cabled.
pub fn irregular(seed: u64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut net = Net::default();
    let local = net.node("Hca", "local", 2);
    let last = random.usize(2..12);
    for n in 1..=last {
        net.node("Switch", &format!("switch{n}"), 36);
        random.shuffle(&mut net.0[n].free);
    }
    let mut cables = vec![(local, 1), (local, last), (1, 2), (1, 2), (last, last)];
    cables.extend((2..=last).map(|n| (n, random.usize(1..n))));
    cables.extend((0..last).map(|_| (random.usize(1..=last), random.usize(1..=last))));
    for n in 0..random.usize(1..20) {
        let host = net.node("Hca", &format!("host{n} HCA-1"), 2);
        random.shuffle(&mut net.0[host].free);
        cables.extend((0..random.usize(1..=2)).map(|_| (host, random.usize(1..=last))));
    }
    // ibsim takes no other rate for a router.
    let router = net.node("Rt", "router", 2);
    net.cable(router, last, "4xSDR");
    let rates = ["1xSDR", "4xDDR", "8xQDR", "4xFDR10", "12xFDR", "4xEDR", "2xHDR"];
    for (a, b) in cables {
        net.cable(a, b, random.choice(rates).unwrap());
    }
    net.text()
}

/// alpha, left, two cables to right (the second at `rate`), and the two ports of beta.
pub fn small(rate: &str) -> String {
    let mut net = Net::default();
    let [alpha, beta] = ["alpha HCA-1", "beta HCA-1"].map(|name| net.node("Hca", name, 2));
    let [left, right] = ["left", "right"].map(|name| net.node("Switch", name, 6));
    for (a, b) in [(alpha, left), (left, right), (right, beta), (right, beta)] {
        net.cable(a, b, "4xEDR");
    }
    net.cable(left, right, rate);
    net.text()
}
