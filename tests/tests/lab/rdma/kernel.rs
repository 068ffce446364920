//! Against Linux's `rds_rdma` over soft-RoCE. Guest 1 has rdsd, and guest 2 the kernel.

use std::net::IpAddr;

use rds_proto::DropReason;
use rds_proto::transport::LinkInfo;
use rds_tests::audit::figure;
use rds_tests::lab::{Job, Lab, Remote, v4, v6};
use rds_tests::requests::{self, HostWithoutGrants};
use rds_tests::{Process, Signal, c_program, scale, sh, wait_for, wait_until};

use super::node::{Node, builder};
use super::{RXE, adapters, case, kernel_lanes, kernel_operations, kernel_wire};

/// rdsd's second address is above all of the kernel's, and its first below.
const HIGH: u8 = 99;
/// The kernel's address for the case with faults.
const INTERRUPTED: u8 = 8;

/// By default the kernel allows the links that it dials one retry, which busy guests can use up.
fn set_up(kernel: &Remote) {
    let up = kernel.spawn(
        "printf 'addr add 10.77.0.%s/24 dev eth0\\n' 4 5 6 7 8 15 25 | ip -batch -
         rdma-up rxe; modprobe rds_rdma rds_ib_retry_count=7",
    );
    sh(&format!("ip addr add {}/24 dev eth0", v4(HIGH)));
    RXE.add();
    up.wait().success();
}

#[test]
fn talks_to_linux() {
    requests::program();
    Lab::new().drive(|_, kernel| {
        set_up(kernel);
        kernel_wire::transport_alone(kernel);

        let builder = builder(RXE, v4(1)).listen(v4(HIGH)).listen(v6(1));
        let mut node = Node::start(builder);
        // This is first because Linux 6.12 takes a second for each link that a fault drops.
        case("resets, stops, kills and a blackhole", || interrupted(&mut node, kernel));
        case("either address, either side connecting", || every_pairing(&node, kernel));
        case("the largest messages", || largest(&node, kernel));
        case("IPv6", || both_ways(&node, kernel, (v6(1), v6(2)), 4100, true, ""));
        case("a lane without lane 0", || lanes(&node, kernel));
        case("a slow reader", || slow_reader(&node, kernel));
        case("clients that overrun an echo server", || overrun(&mut node, kernel));
        case("eight lanes that drop at once", || eight_lanes(&node, kernel));
    });
}

#[test]
fn reads_and_writes_with_linux() {
    Lab::new().drive(|_, kernel| {
        set_up(kernel);
        let node = Node::start(builder(RXE, v4(1)));
        case("Linux starts them", || kernel_operations::on_rdsds_memory(&node, kernel, v4(4)));
        case("rdsd starts them", || kernel_operations::on_the_kernels_memory(&node, kernel, v4(5)));
    });
}

/// `LAB_KERNEL=7` runs all of the other test on that kernel.
#[test]
fn talks_to_linux_7() {
    Lab::new().kernel("7").drive(|_, kernel| {
        set_up(kernel);
        case("a device that is revoked", || adapters::one_of_two_removed(true));
        let node = Node::start(builder(RXE, v4(1)).listen(v4(HIGH)));
        case("either address, either side connecting", || every_pairing(&node, kernel));
        case("eight lanes that drop at once", || eight_lanes(&node, kernel));
    });
}

fn eight_lanes(node: &Node, kernel: &Remote) {
    for own in [1, HIGH] {
        kernel_lanes::reconnect(node, kernel, v4(own), v4(7));
    }
}

/// One `rds-audit` stream, with an end in each guest.
struct Audit {
    here: Process,
    there: Job,
    count: u64,
}

impl Audit {
    /// `ends` are rdsd's address and the kernel's. `options` are for both ends, then the sender.
    fn start(
        (node, kernel): (&Node, &Remote),
        ends: (IpAddr, IpAddr),
        rdsd_sends: bool,
        (port, count): (u16, u64),
        [both, sending]: [&str; 2],
    ) -> Self {
        let (from, to) = if rdsd_sends { ends } else { (ends.1, ends.0) };
        let send = format!("send {from} {to} {port} {count} -t ib -T 600 {both} {sending}");
        let recv = format!("recv {to} {port} {count} -t ib -T 600 -i 60 {both}");
        let (here, there) = if rdsd_sends { (send, recv) } else { (recv, send) };
        let there = kernel.spawn(&format!("rds-audit {there}"));
        let mut program = node.preloaded(c_program("rds-audit"));
        Self { here: Process::spawn(program.args(here.split_whitespace())), there, count }
    }

    #[track_caller]
    fn finish(self) {
        let reports = self.there.wait().success() + &self.here.wait().success();
        assert_eq!(figure(&reports, "received"), self.count, "{reports}");
    }
}

/// The side that sends first is the one that connects.
fn both_ways(
    node: &Node,
    kernel: &Remote,
    ends: (IpAddr, IpAddr),
    port: u16,
    rdsd_first: bool,
    options: &str,
) {
    for (port, rdsd_sends) in [(port, rdsd_first), (port + 1, !rdsd_first)] {
        Audit::start((node, kernel), ends, rdsd_sends, (port, 100), [options, "-m 20000"]).finish();
    }
}

fn every_pairing(node: &Node, kernel: &Remote) {
    let pairings = [(1, 2, true), (1, 4, false), (HIGH, 2, true), (HIGH, 4, false)];
    for (first_port, opening) in [(4000, true), (4010, false)] {
        let start = |(port, (own, peer, rdsd_dials))| {
            let (ends, rdsd_sends) = ((v4(own), v4(peer)), rdsd_dials == opening);
            Audit::start((node, kernel), ends, rdsd_sends, (port, 100), ["", "-m 20000"])
        };
        let audits: Vec<_> = (first_port..).zip(pairings).map(start).collect();
        audits.into_iter().for_each(Audit::finish);
    }
    let (connections, log) = (node.report().connections, kernel.sh("dmesg"));
    for (own, peer, rdsd_dials) in pairings {
        let it = connections.iter().find(|c| (c.local, c.remote) == (v4(own), v4(peer))).unwrap();
        let Some(LinkInfo::Rdma(link)) = &it.link else { panic!("{it:?}") };
        let shape = (&*it.peer, &*link.version, link.fragment_size, link.recv_depth);
        assert_eq!(shape, ("kernel", "4.1", 4096, 1024), "{it:?}");
        // Only the first link counts: after a drop both sides dial.
        let connected = format!("conn connected <::ffff:{},::ffff:{},0>", it.remote, it.local);
        let first = log.lines().find(|line| line.contains(&connected)).expect(&log);
        assert!(first.contains(if rdsd_dials { "Passive" } else { "Active" }), "{first}");
        if !it.history.iter().any(|drop| drop.was_up) {
            assert_eq!(it.attempt_at.is_some(), rdsd_dials, "{it:?}");
        }
    }
}

fn largest(node: &Node, kernel: &Remote) {
    kernel.sh("echo 4000000 >/proc/sys/net/core/wmem_max");
    let largest = [(4020, true), (4021, false)].map(|(port, rdsd_sends)| {
        let options = ["-b 4000000", "-m 1048576"];
        Audit::start((node, kernel), (v4(1), v4(2)), rdsd_sends, (port, 4), options)
    });
    largest.into_iter().for_each(Audit::finish);
}

/// The kernel has to read rdsd's congestion maps, both to stop and to go on.
fn slow_reader(node: &Node, kernel: &Remote) {
    let receive = "recv 10.77.0.1 4250 1000 -b 8192 -i 60 -T 600".split(' ');
    let mut reader = Process::spawn(node.preloaded(c_program("rds-audit")).args(receive));
    let before = node.received();
    let sender = kernel.spawn("rds-audit send 10.77.0.2 10.77.0.1 4250 1000 -t ib -r 500 -T 600");
    wait_until("the stream", || node.received() > before + 20);
    reader.signal(Signal::SIGSTOP);
    wait_until("the kernel to hold back", || {
        let seen = node.received();
        kernel.sh("sleep 0.1");
        node.report().sockets.iter().any(|socket| socket.congested) && node.received() == seen
    });
    reader.signal(Signal::SIGCONT);
    let reports = sender.wait().success() + &reader.wait().success();
    assert!(figure(&reports, "enobufs") > 0, "{reports}");
}

fn overrun(node: &mut Node, kernel: &Remote) {
    node.set(&["limits.receive_overrun=0"]);
    requests::overrun(node, HostWithoutGrants::Kernel(kernel, v4(2)), 4260);
    node.set(&["limits.receive_overrun=32MiB"]);
}

fn lanes(node: &Node, kernel: &Remote) {
    both_ways(node, kernel, (v4(1), v4(6)), 4200, false, "-q 3");
    both_ways(node, kernel, (v4(1), v4(6)), 4202, true, "-q 32");
    for tos in [3, 32] {
        node.link(v4(6), tos);
        assert!(kernel.sh("dmesg").contains(&format!("::ffff:10.77.0.1,{tos}> version")));
    }
    assert_eq!((node.lane(v4(6), 0), node.drops(DropReason::IbBaseConnDown)), (None, 0));
}

/// Streams are started again for as long as there are faults left.
fn interrupted(node: &mut Node, kernel: &Remote) {
    let (mut faults, mut ports) = ((0..scale("RDS_FAULTS", 6)).peekable(), 4300..);
    while faults.peek().is_some() {
        let mut audits = [true, false].map(|rdsd_sends| {
            let (size, options) = ((ports.next().unwrap(), 500), ["", "-m 20000 -r 100"]);
            Audit::start((node, kernel), (v4(1), v4(INTERRUPTED)), rdsd_sends, size, options)
        });
        let mut running = || audits.iter_mut().all(|audit| audit.here.is_running());
        while super::faults::advances(&[node], 20, &mut running)
            && let Some(fault) = faults.next()
        {
            match fault % 6 {
                1 => node.stop(),
                3 => node.kill(),
                4 => blackhole(node),
                _ => node.reset_all(v4(1)),
            }
            if !node.is_running() {
                node.launch();
            }
        }
        audits.into_iter().for_each(Audit::finish);
    }
}

/// Nothing is acknowledged, so the link drops with its sends still posted.
fn blackhole(node: &Node) {
    let chain = "chain in { type filter hook input priority 0; udp dport 4791 drop; }";
    let down = || {
        let lane = node.lane(v4(INTERRUPTED), 0).unwrap();
        lane.last_drop.clone().filter(|drop| drop.down_ms.is_none())
    };
    sh(&format!("nft 'table inet hole {{ {chain}; }}'"));
    node.set(&["heartbeat.interval=200ms", "heartbeat.timeout=1s"]);
    let drop = wait_for("the drop", down);
    assert!(["hb_timeout", "ib_send_comp_err"].contains(&&*drop.reason), "{drop:?}");
    node.set(&["heartbeat.interval=1s", "heartbeat.timeout=30s"]);
    sh("nft delete table inet hole");
}
