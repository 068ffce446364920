//! The transport alone against Linux, and what its packets show.

use std::net::IpAddr;
use std::process::Command;

use rds_proto::transport::{LinkId, LinkInfo, RdmaInfo, Transport};
use rds_proto::wire::{HEADER_LEN, Header, PING_PORT, flag};
use rds_proto::{ConnKey, DropReason};
use rds_tests::lab::{Remote, v4};
use rds_tests::{run, sh, transport_suite, wait_until};
use rds_transport_ib::{IbTransport, Settings};

use super::{RXE, case};

type Rig = transport_suite::Rig<IbTransport>;

/// A RoCE packet's opcode follows the UDP header. An acknowledgement's is 0x11, and 12 bytes later
/// come three bits that are 1 for "receiver not ready", and five for the delay, in which 10 is
/// 0.32 ms. The opcodes below 5 are a queue pair's SENDs.
const COUNTERS: &str = "table ip wire {
    counter short {}
    counter long {}
    counter default_class {}
    counter lane_class {}
    chain out {
        type filter hook output priority 0
        udp dport != 4791 return
        @th,64,8 0x11 @th,160,8 0x2a counter name short return
        @th,64,8 0x11 @th,160,8 0x20-0x3f counter name long
        @th,64,8 < 5 ip dscp 26 counter name default_class
        @th,64,8 < 5 ip dscp 8 counter name lane_class
    }
}";

/// The kernel must have the addresses 10.77.0.5, 10.77.0.15 and 10.77.0.25.
pub fn transport_alone(kernel: &Remote) {
    // Addresses of its own, or the kernel would go on dialling the next case's daemon.
    let addresses =
        |verb| sh(&format!("for n in 97 98; do ip addr {verb} 10.77.0.$n/24 dev eth0; done"));
    addresses("add");
    let make = || IbTransport::new(RXE.kind, Settings::default()).unwrap();
    let mut rig = Rig::new(make, v4(97), v4(98));
    run(Command::new("nft").arg(COUNTERS));
    case("credits, and a second request", || credits_and_a_second_request(&mut rig, kernel, v4(5)));
    case("traffic classes", || traffic_classes(&mut rig, v4(15)));
    case("a full ring", || full_ring(&mut rig, v4(25)));
    sh("nft delete table ip wire");
    drop(rig);
    addresses("del");
}

fn packets(counter: &str) -> u64 {
    let listing = run(Command::new("nft").args(["list", "counter", "wire", counter]));
    listing
        .split_whitespace()
        .skip_while(|&word| word != "packets")
        .nth(1)
        .unwrap()
        .parse()
        .unwrap()
}

fn info(rig: &Rig, link: LinkId) -> RdmaInfo {
    let Some(LinkInfo::Rdma(info)) = rig.a.transport.info(link) else { panic!("no description") };
    info
}

/// Dials until the kernel accepts, and gives the link and the rejects before it.
fn connect(rig: &mut Rig, remote: IpAddr, tos: u8) -> (LinkId, u32) {
    for rejects in 0.. {
        let link = rig.a.transport.connect(ConnKey { local: rig.a.address, remote, tos }).unwrap();
        rig.a.links.insert(link, Default::default());
        rig.run_until("an answer", |rig| {
            rig.a.link(link).established || rig.a.link(link).failed.is_some()
        });
        if rig.a.link(link).established {
            return (link, rejects);
        }
        let failure = rig.a.link(link).failed.clone().unwrap();
        assert_eq!(failure.reason, DropReason::IbConsumerDefinedRej);
        assert!(failure.detail.contains("proposing version 4.1"), "{failure}");
        rig.a.close(link);
        // The kernel dials too, and rejects for as long as it waits for an answer.
        rig.settle();
        for (request, _) in std::mem::take(&mut rig.a.incoming) {
            rig.a.close(request);
        }
    }
    unreachable!()
}

fn queue_pings(rig: &mut Rig, link: LinkId, count: usize, len: usize) {
    for sequence in 1..=count as u64 {
        let header = Header::new(7, PING_PORT, len as u32);
        let header = Header { sequence: sequence.into(), flags: flag::ACK_REQUIRED, ..header };
        rig.a.link(link).outgoing.extend([header.bytes(), &vec![0; len]].concat());
    }
}

/// Sends pings in many fragments, and waits for their answers.
fn ping(rig: &mut Rig, link: LinkId, count: usize) {
    queue_pings(rig, link, count, 10_000);
    rig.run_until("the answers", |rig| {
        assert_eq!(rig.a.link(link).failed, None);
        let (mut rest, mut answers) = (&rig.a.link(link).received[..], 0);
        while let Some(header) = Header::peek(rest) {
            answers += usize::from(header.destination == 7);
            rest = rest.get(HEADER_LEN + header.check().unwrap()..).unwrap_or_default();
        }
        answers >= count
    });
}

fn credits_and_a_second_request(rig: &mut Rig, kernel: &Remote, peer: IpAddr) {
    // With this the kernel sends only on credit, and 300 answers need more than it starts with.
    kernel.sh("echo 1 >/proc/sys/net/rds/ib/flow_control");
    let (first, _) = connect(rig, peer, 0);
    let link = info(rig, first);
    assert_eq!((&*link.version, link.recv_depth, link.fragment_size), ("4.1", 1024, 4096));
    ping(rig, first, 300);
    assert!(kernel.sh("dmesg").contains("version 4.1, flow control"));
    kernel.sh("echo 0 >/proc/sys/net/rds/ib/flow_control");

    // A second request is rejected just as a wrong version would be.
    let (second, rejects) = connect(rig, peer, 0);
    assert!(rejects > 0);
    assert_eq!(info(rig, second).version, "4.1");
}

fn traffic_classes(rig: &mut Rig, peer: IpAddr) {
    let port = "/sys/kernel/config/rdma_cm/rxe0/ports/1";
    sh(&format!(
        "mount -t configfs none /sys/kernel/config; mkdir /sys/kernel/config/rdma_cm/rxe0
         echo $((26 << 2)) >{port}/default_roce_tos"
    ));
    for (tos, level, counter) in [(0, 0, "default_class"), (8 << 2 | 3, 3, "lane_class")] {
        let (link, _) = connect(rig, peer, tos);
        ping(rig, link, 1);
        assert_eq!(info(rig, link).service_level, level);
        assert!(packets(counter) > 0, "nothing counts as {counter}");
    }
    sh(&format!("echo 0 >{port}/default_roce_tos"));
}

/// The kernel's answers are never read, and are more than the ring holds.
fn full_ring(rig: &mut Rig, peer: IpAddr) {
    rig.a.transport.set_settings(Settings { recv_depth: 8, ..Settings::default() }).unwrap();
    let (link, _) = connect(rig, peer, 0);
    let before = packets("short");
    rig.a.link(link).paused = true;
    queue_pings(rig, link, 100, 0);
    rig.run_until("the pings", |rig| rig.a.link(link).written == 100 * HEADER_LEN);
    wait_until("the ring to be full", || packets("short") + packets("long") > before);

    // The kernel dials, and sends them again. The transport is not polled, so it never sees that
    // the link is established.
    rig.a.close(link);
    let from_peer = |rig: &Rig| rig.a.incoming.iter().find(|(_, key)| key.remote == peer).copied();
    rig.run_until("the kernel's request", |rig| from_peer(rig).is_some());
    let before = packets("short");
    rig.a.transport.accept(from_peer(rig).unwrap().0).unwrap();
    wait_until("the ring to be full again", || packets("short") + packets("long") > before);
    assert_eq!(packets("long"), 0);
}
