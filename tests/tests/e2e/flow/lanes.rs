//! A lane of its own takes a short message past a backlog, on a slow link.

use std::net::IpAddr;
use std::time::Instant;

use rds_tests::{Daemon, Netns, wait_until};

use super::MIB;
use crate::support::{address_of, bytes, receive, report};

const TOS: u8 = 0x28;
/// Messages of 1 MiB on lane 0, which take the link five seconds.
const BACKLOG: u64 = 12;

/// The ToS, or IPv6's traffic class, of each TCP connection in a namespace, in order.
fn marks(netns: &Netns, family: IpAddr) -> Vec<u8> {
    let prefix = if family.is_ipv4() { "tos:" } else { "tclass:" };
    let sockets = netns.sh("ss -Htn --tos state established");
    let values = sockets.split_whitespace().filter_map(|word| word.strip_prefix(prefix));
    let parse = |value: &str| u8::from_str_radix(value.trim_start_matches("0x"), 16).unwrap();
    // The two low bits are ECN's.
    let mut marks: Vec<_> = values.map(|value| parse(value) & !3).collect();
    marks.sort_unstable();
    marks
}

fn pass_the_backlog(from: &Netns, to: &Netns, address: fn(&Netns) -> IpAddr) {
    let [near, far] =
        [from, to].map(|netns| Daemon::builder().netns(netns).listen(address(netns)).start());
    let ([bulk, urgent], [bulk_reader, urgent_reader]) =
        ([near.bind(0), near.bind(0)], [far.bind(0), far.bind(0)]);
    bulk.set_send_buffer_size(16 << 20).unwrap();
    bulk_reader.set_recv_buffer_size(16 << 20).unwrap();
    urgent.set_tos(TOS).unwrap();

    from.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 32k latency 50ms");
    // One more, which is read to know that the link is busy.
    for number in 0..=BACKLOG {
        bulk.send_to(&bytes(MIB as usize, number), address_of(&bulk_reader)).unwrap();
    }
    assert!(receive(&bulk_reader) == bytes(MIB as usize, 0));
    let start = Instant::now();
    urgent.send_to(b"urgent", address_of(&urgent_reader)).unwrap();
    assert_eq!(receive(&urgent_reader), b"urgent");
    let took = start.elapsed();
    let arrived: u64 = report(&far).sockets.iter().map(|socket| socket.receive_queued).sum();
    println!("from {}: {took:.1?}, after {arrived} bytes of the backlog", near.address());
    assert!(arrived < BACKLOG * MIB / 2, "it waited for {arrived} bytes of the backlog");

    for (netns, daemon) in [(from, &near), (to, &far)] {
        wait_until("a connection for each lane, with its ToS", || {
            marks(netns, daemon.address()) == [0, TOS]
        });
        let mut lanes: Vec<_> = report(daemon).connections.iter().map(|lane| lane.tos).collect();
        lanes.sort_unstable();
        assert_eq!(lanes, [0, TOS]);
    }
    from.sh("tc qdisc change dev eth0 root tbf rate 10gbit burst 1m latency 50ms");
    for number in 1..=BACKLOG {
        assert!(receive(&bulk_reader) == bytes(MIB as usize, number), "message {number}");
    }
}

#[test]
fn a_short_message_passes_a_backlog_from_the_lower_address() {
    for address in [Netns::address, Netns::address6] {
        let Some((lower, higher)) = Netns::pair() else { return };
        pass_the_backlog(&lower, &higher, address);
    }
}

#[test]
fn a_short_message_passes_a_backlog_from_the_higher_address() {
    for address in [Netns::address, Netns::address6] {
        let Some((lower, higher)) = Netns::pair() else { return };
        pass_the_backlog(&higher, &lower, address);
    }
}
