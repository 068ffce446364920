//! A subnet in memory with a virtual clock, for the faults that ibsim cannot inject.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use crate::{Arrival, Attribute, Packet, Settings, Wire};

pub const TIMEOUT: Duration = Duration::from_millis(100);
pub const M_KEY: u64 = 0x0123_4567_89ab_cdef;

pub fn settings(window: usize, retries: u8) -> Settings {
    Settings { window: NonZeroUsize::new(window).unwrap(), timeout: TIMEOUT, retries, m_key: M_KEY }
}

/// Gives, for each packet sent, the packets that come back and how long each takes.
pub struct Scripted<F> {
    script: F,
    now: Instant,
    coming: Vec<(Instant, Packet)>,
    /// The id and deadline of each question that awaits an answer, counted apart from the engine.
    waiting: Vec<([u8; 4], Instant)>,
    pub peak: usize,
}

impl<F: FnMut(&Packet) -> Vec<(Duration, Packet)>> Scripted<F> {
    pub fn new(script: F) -> Self {
        Self { script, now: Instant::now(), coming: Vec::new(), waiting: Vec::new(), peak: 0 }
    }
}

impl<F: FnMut(&Packet) -> Vec<(Duration, Packet)>> Wire for &mut Scripted<F> {
    fn send(&mut self, packet: &Packet, timeout: Duration) -> io::Result<()> {
        assert_eq!(packet[3], 1, "only Get may be sent");
        assert_eq!(packet[24..32], M_KEY.to_be_bytes());
        let now = self.now;
        self.waiting.retain(|(_, deadline)| *deadline > now);
        self.waiting.push((packet[12..16].try_into().unwrap(), now + timeout));
        self.peak = self.peak.max(self.waiting.len());
        self.coming.extend((self.script)(packet).into_iter().map(|(delay, p)| (now + delay, p)));
        self.coming.sort_by_key(|(at, _)| *at);
        Ok(())
    }

    fn receive(&mut self, wait: Duration) -> io::Result<Option<Arrival>> {
        if self.coming.first().is_none_or(|(at, _)| *at > self.now + wait) {
            self.now += wait;
            return Ok(None);
        }
        let (at, packet) = self.coming.remove(0);
        self.now = self.now.max(at);
        self.waiting.retain(|(id, _)| *id != packet[12..16]);
        Ok(Some(Arrival::Answer(packet)))
    }

    fn now(&self) -> Instant {
        self.now
    }
}

/// The answer to `question`, with the high half of its id changed as the kernel does.
pub fn reply(question: &Packet, status: u16, data: &[u8]) -> Packet {
    let mut packet = *question;
    packet[3] = 0x81;
    packet[4..6].copy_from_slice(&(status | 0x8000).to_be_bytes());
    packet[8..12].fill(0xee);
    packet[64..][..data.len()].copy_from_slice(data);
    packet
}

pub fn asks(packet: &Packet, attribute: Attribute) -> bool {
    packet[16..18] == (attribute as u16).to_be_bytes()
}

/// Node 0 is the local adapter. Every node is Mellanox's, and every link 4x QDR.
#[derive(Default)]
pub struct Subnet {
    /// Each node's GUID and number of ports. One with more than two is a switch.
    pub nodes: Vec<(u64, u8)>,
    pub cables: BTreeMap<(usize, u8), (usize, u8)>,
}

impl Subnet {
    pub fn new(ports: &[u8], cables: &[(usize, u8, usize, u8)]) -> Self {
        let both = |&(a, p, b, q): &(usize, u8, usize, u8)| [((a, p), (b, q)), ((b, q), (a, p))];
        let nodes = (0..).zip(ports.iter().copied()).collect();
        Self { nodes, cables: cables.iter().flat_map(both).collect() }
    }

    /// The nodes that a packet passes through, and the port that it enters each by.
    pub fn path(&self, packet: &Packet) -> Vec<(usize, u8)> {
        packet[129..][..packet[7].into()].iter().fold(vec![(0, 1)], |mut path, port| {
            path.push(self.cables[&(path[path.len() - 1].0, *port)]);
            path
        })
    }

    pub fn answer(&self, packet: &Packet) -> Packet {
        let (node, arrival) = *self.path(packet).last().unwrap();
        let (guid, ports) = self.nodes[node];
        let mut data = [0; 64];
        if asks(packet, Attribute::NodeInfo) {
            data[2..4].copy_from_slice(&[if ports > 2 { 2 } else { 1 }, ports]);
            data[12..20].copy_from_slice(&guid.to_be_bytes());
            data[36..40].copy_from_slice(&[arrival, 0, 0x02, 0xc9]);
        } else if asks(packet, Attribute::PortInfo) {
            let cabled = self.cables.contains_key(&(node, packet[23]));
            data[31..36].copy_from_slice(&if cabled {
                [2, 4, 0x50, 0, 0x40]
            } else {
                [2, 1, 0x20, 0, 0x40]
            });
        } else if asks(packet, Attribute::NodeDescription) {
            return reply(packet, 0, format!("node{node}").as_bytes());
        } else {
            return reply(packet, 0x000c, &[]);
        }
        reply(packet, 0, &data)
    }
}
