//! Two daemons in one guest, on each device.

use std::io::ErrorKind;
use std::thread;

use rds_client::control::{Direction, TraceRecord};
use rds_client::{MAX_MESSAGE, RdsSocket};
use rds_proto::DropReason::*;
use rds_tests::lab::{Lab, v4};
use rds_tests::{Signal, TIMEOUT, Traffic, run, sh, wait_until};

use super::node::{Node, builder};
use super::{
    Device, RXE, SIW, adapters, both_hosts, case, each_of, faults, operation, reasons, requests,
};

#[test]
fn on_roce() {
    rds_tests::requests::program();
    Lab::new().guest(|| every_case(RXE));
}

#[test]
fn on_iwarp() {
    rds_tests::requests::program();
    Lab::new().guest(|| every_case(SIW));
}

fn every_case(device: Device) {
    both_hosts();
    each_of(&[("start", &|| {
        case("no libraries", || operation::no_libraries(device));
        case("no device", || operation::no_device(device));
    })]);
    device.add();
    each_of(&[
        ("memlock", &|| operation::beyond_locked_memory(device)),
        ("allow", &|| operation::allowed_peers(device)),
        ("tls", &|| operation::plaintext_peers(device)),
        ("adapters", &|| adapters::every_case(device)),
        ("reconnects", &|| faults::reconnects(device)),
        ("requests", &|| requests::keep_running(device)),
        ("operations", &|| operations(device)),
        ("trace", &|| trace(device)),
        ("pair", &|| one_pair(device)),
        ("reasons", &|| reasons::provoke_all(device)),
    ]);
    let log = sh("dmesg");
    assert!(!log.contains("Oops"), "{log}");
}

fn operations(device: Device) {
    let [a, b] = [1, 2].map(|host| Node::start(builder(device, v4(host))));
    rds_tests::operations::probe(&a, &b);
    assert_eq!(a.link(v4(2), 0).device, device.name());
    assert!(a.lane(v4(2), 0).unwrap().history.iter().all(|drop| !drop.was_up));
}

/// A message of many fragments is one frame in the trace of each end.
fn trace(device: Device) {
    let [a, b] = [1, 2].map(|host| Node::start(builder(device, v4(host))));
    let traces = [(&a, v4(2), Direction::Out), (&b, v4(1), Direction::In)]
        .map(|(node, peer, direction)| (node.control().trace(&[peer], None).unwrap(), direction));
    let (sender, reader, sizes) = (roomy(&a), b.bind(4000), [1, 200_000, 2]);
    for len in sizes {
        sender.send_to(&message(len), reader.local_addr().unwrap()).unwrap();
    }
    for (mut trace, direction) in traces {
        let records = std::iter::from_fn(|| trace.recv(Some(TIMEOUT)).unwrap()).take(200);
        let messages = records.filter_map(|record| match record {
            TraceRecord::Frame(frame) if frame.kind == "message" => Some(frame),
            _ => None,
        });
        let seen: Vec<_> = messages.take(3).map(|m| (m.direction, m.len as usize)).collect();
        assert_eq!(seen, sizes.map(|len| (direction, len)));
    }
    assert_eq!(a.link(v4(2), 0).device, device.name());
}

fn one_pair(device: Device) {
    let [mut a, mut b] = [1, 2].map(|host| Node::start(builder(device, v4(host))));
    case("sizes", || sizes(&a, &b));
    case("rds-info -I", || listed(device, &a));
    case("congestion", || congestion(&a, &b));
    case("resets, stops and kills", || faults::at_random([&mut a, &mut b]));
    case("new depths", || operation::new_depths(&a, &b));
    if device == RXE {
        case("depths beyond the device", || operation::beyond_the_device(&a, &b));
    } else {
        case("a long wire", || long_wire(&a, &b));
    }
    case("simultaneous connects", || simultaneous(&mut a, &mut b));
    case("a silent peer", || heartbeat(&a, &mut b));
    case("device removal", || removal(device, &a, &mut b));
}

fn message(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn roomy(node: &Node) -> RdsSocket {
    let socket = node.bind(0);
    socket.set_send_buffer_size(2 * MAX_MESSAGE).unwrap();
    socket
}

fn sizes(a: &Node, b: &Node) {
    let edges = [1, 4096, 16384 - 96, 65536].into_iter().flat_map(|len| [len - 1, len, len + 1]);
    let sizes: Vec<_> = edges.chain([MAX_MESSAGE, 0]).collect();
    let (a, b, mut buffer) = (roomy(a), roomy(b), vec![0; MAX_MESSAGE + 1]);
    for (from, to) in [(&a, &b), (&b, &a)] {
        for &len in &sizes {
            from.send_to(&message(len), to.local_addr().unwrap()).unwrap();
            assert_eq!(to.recv_from(&mut buffer).unwrap(), (len, from.local_addr().unwrap()));
            assert!(buffer[..len] == message(len));
        }
    }
}

/// The send ring goes round many times while its first packets are still on their way.
fn long_wire(a: &Node, b: &Node) {
    a.expect(Reconfigured, || a.set(&["rdma.send_depth=8"]));
    let (from, to, sent) = (roomy(a), roomy(b), message(MAX_MESSAGE));
    a.link(v4(2), 0);
    let drops = b.drops(IwFragHeaderMismatch) + b.drops(IwHeaderCorrupted);
    sh("tc qdisc add dev lo root netem delay 20ms");
    from.send_to(&sent, to.local_addr().unwrap()).unwrap();
    let whole = to.recv_with(|bytes, _| bytes == sent);
    sh("tc qdisc del dev lo root");
    assert!(whole.unwrap(), "the message changed on its way");
    assert_eq!(b.drops(IwFragHeaderMismatch) + b.drops(IwHeaderCorrupted), drops);
    a.expect(Reconfigured, || a.set(&["rdma.send_depth=64"]));
    a.link(v4(2), 0);
}

fn listed(device: Device, a: &Node) {
    let link = a.link(v4(2), 0);
    assert_eq!((link.device, link.fragment_size, link.credits), (device.name(), 16384, true));
    let table = run(a.tool("rds-info").arg("-I"));
    let row = table.lines().find(|line| line.contains("10.77.0.2")).expect(&table);
    let wanted = ["10.77.0.1", "10.77.0.2", "0", "0", &link.local_gid, &link.remote_gid];
    assert_eq!(row.split_whitespace().take(6).collect::<Vec<_>>(), wanted);
    assert_eq!(row.split_whitespace().nth(6), Some(&*link.local_qp.to_string()));
}

fn congestion(a: &Node, b: &Node) {
    let (sender, reader) = (a.bind(0), b.bind(0));
    reader.set_recv_buffer_size(16384).unwrap();
    let to = reader.local_addr().unwrap();
    let numbered = |number: u32| number.to_le_bytes().repeat(256);
    let mut buffer = [0; 1024];
    for _ in 0..5 {
        let mut sent = 0;
        wait_until("the port to congest", || {
            for _ in 0..8 {
                match sender.try_send_to(&numbered(sent), to) {
                    Ok(_) => sent += 1,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    Err(error) => assert_eq!(error.raw_os_error(), Some(nix::libc::ENOBUFS)),
                }
            }
            a.lane(v4(2), 0).unwrap().congested_ports == 1
        });
        a.reset_lane(0);
        thread::scope(|scope| {
            scope.spawn(|| sender.send_to(&numbered(sent), to).unwrap());
            for number in 0..=sent {
                assert_eq!(reader.recv(&mut buffer).unwrap(), 1024);
                assert!(buffer[..] == numbered(number));
            }
        });
    }
}

/// Both daemons find a message for a new lane as they wake.
fn simultaneous(a: &mut Node, b: &mut Node) {
    let yielded = |node: &Node| node.drops(IbReqWhileConnecting) + node.drops(IwReqWhileConnecting);
    let before = yielded(a) + yielded(b);
    for tos in 1..=8 {
        let sockets = [a.bind(0), b.bind(0)];
        let addresses = sockets.each_ref().map(|socket| socket.local_addr().unwrap());
        [&mut *a, &mut *b].into_iter().for_each(|node| node.signal(Signal::SIGSTOP));
        for (socket, to) in sockets.iter().zip([addresses[1], addresses[0]]) {
            socket.set_tos(tos).unwrap();
            for number in 0..3 {
                socket.send_to(&[number], to).unwrap();
            }
        }
        [&mut *a, &mut *b].into_iter().for_each(|node| node.signal(Signal::SIGCONT));
        for socket in &sockets {
            for number in 0..3 {
                assert_eq!(socket.recv_with(|bytes, _| bytes.to_vec()).unwrap(), [number]);
            }
        }
        a.link(v4(2), tos);
    }
    assert!(yielded(a) + yielded(b) > before, "no lane raced");
}

fn heartbeat(a: &Node, b: &mut Node) {
    let traffic = Traffic::start(a, b);
    traffic.flows();
    a.set(&["heartbeat.interval=200ms", "heartbeat.timeout=1s"]);
    a.expect(HbTimeout, || b.signal(Signal::SIGSTOP));
    a.set(&["heartbeat.interval=1s", "heartbeat.timeout=30s"]);
    b.signal(Signal::SIGCONT);
    traffic.finish();
}

fn removal(device: Device, a: &Node, b: &mut Node) {
    let both_ways = [Traffic::start(a, b), Traffic::start(b, a)];
    both_ways.iter().for_each(Traffic::flows);
    sh(&device.removal());
    // The first daemon to notice disconnects from the other.
    assert!(a.drops(IbUmmod) + b.drops(IbUmmod) > 0);
    // A daemon that starts now has sockets to keep, and so waits for the device.
    b.restart();
    assert!(b.report().listeners[0].waiting.as_ref().unwrap().contains("this host has no"));
    device.add();
    both_ways.into_iter().for_each(|traffic| _ = traffic.finish());
}
