//! The parser and encoder against what two Linux 6.12 kernels said to each other.

use std::collections::BTreeMap;

use rds_proto::wire::{Extensions, HEADER_LEN, Header, MAP_LEN, PING_PORT, PROBE_PORT, flag};
use rds_tests::source;

/// The bytes of each direction of each TCP connection in a pcap of IPv4 on Ethernet.
fn streams(name: &str) -> Vec<Vec<u8>> {
    let file = std::fs::read(source(&format!("tests/captures/{name}.pcap"))).unwrap();
    let (mut rest, mut streams) = (&file[24..], BTreeMap::new());
    while !rest.is_empty() {
        let length = u32::from_le_bytes(rest[8..12].try_into().unwrap());
        let packet;
        (packet, rest) = rest[16..].split_at(length as usize);
        let ip = &packet[14..];
        let tcp = &ip[usize::from(ip[0] & 15) * 4..u16::from_be_bytes([ip[2], ip[3]]).into()];
        let data = &tcp[usize::from(tcp[12] >> 4) * 4..];
        if !data.is_empty() {
            let sequence = u32::from_be_bytes(tcp[4..8].try_into().unwrap());
            let (first, bytes) = streams.entry(&tcp[..4]).or_insert((sequence, Vec::new()));
            let known = bytes.len().checked_sub(sequence.wrapping_sub(*first) as usize);
            bytes.extend(data.iter().skip(known.expect("the capture has a gap")));
        }
    }
    streams.into_values().map(|(_, bytes)| bytes).collect()
}

pub fn frames(name: &str) -> Vec<(Header, Vec<u8>)> {
    let mut frames = Vec::new();
    for stream in streams(name) {
        let mut rest = &stream[..];
        while !rest.is_empty() {
            let header = *Header::peek(rest).expect("a stream ends inside a header");
            let payload;
            (payload, rest) = rest[HEADER_LEN..].split_at(header.check().unwrap());
            frames.push((header, payload.to_vec()));
        }
    }
    frames
}

#[test]
fn every_frame_parses_and_encodes_to_the_same_bytes() {
    for (name, count) in [("tcp-v4", 22), ("tcp-higher-initiates", 8), ("tcp-refused-loss", 6)] {
        let frames = frames(name);
        assert_eq!(frames.len(), count, "{name}");
        for (seen, payload) in frames {
            let rebuilt = if seen.is_map() {
                Header::map()
            } else {
                Header {
                    sequence: seen.sequence,
                    flags: seen.flags & flag::RETRANSMITTED,
                    extensions: Extensions::parse(&seen.extensions).encode(),
                    ..Header::new(seen.source.get(), seen.destination.get(), payload.len() as u32)
                }
            };
            assert_eq!(rebuilt.bytes(), seen.bytes(), "{name}: {seen:?}");
        }
    }
}

#[test]
fn the_frames_mean_what_the_kernels_did() {
    let frames = frames("tcp-v4");
    let between = |ports: (u16, u16)| {
        frames.iter().filter(move |(h, _)| (h.source.get(), h.destination.get()) == ports)
    };
    for ports in [(PROBE_PORT, PING_PORT), (PING_PORT, PROBE_PORT)] {
        let offers: Vec<_> =
            between(ports).map(|(h, _)| Extensions::parse(&h.extensions)).collect();
        assert!(!offers.is_empty());
        assert!(offers.iter().all(|&e| e == Extensions { paths: Some(8), ..Default::default() }));
    }

    let mut port_4000 = vec![0; MAP_LEN];
    port_4000[500] = 1;
    assert!(frames.iter().any(|(header, map)| header.is_map() && *map == port_4000));
    for size in [0, 1, 100, 5000] {
        let counting: Vec<u8> = (0..size).map(|n| (n % 251) as u8).collect();
        assert!(frames.iter().any(|(h, data)| h.destination.get() > 1 && *data == counting));
    }
    assert_eq!(frames.iter().filter(|(h, _)| h.has(flag::RETRANSMITTED)).count(), 2);
}
