//! What every [`Transport`] must do, whatever it runs on.

mod rig;

use std::io::IoSlice;
use std::net::IpAddr;

use rds_proto::transport::{LinkId, Transport};
use rds_proto::wire::{HEADER_LEN, Header, MAX_PAYLOAD};
pub use rig::{End, LinkState, Rig};

/// A behaviour's name and its check.
pub type Case<T> = (&'static str, fn(&mut Rig<T>));

/// Runs every case on a fresh pair of transports, listening on two addresses of this host.
pub fn run<T: Transport>(mut make: impl FnMut() -> T, a: IpAddr, b: IpAddr) {
    for (name, case) in cases() {
        println!("transport suite: {name}");
        case(&mut Rig::new(&mut make, a, b));
    }
}

/// The cases, for a caller that builds the [`Rig`] itself.
pub fn cases<T: Transport>() -> Vec<Case<T>> {
    vec![
        ("every size, both ways", every_size),
        ("a stopped reader blocks the writer", backpressure),
        ("a close is seen by the peer", close_is_seen),
        ("a refused request fails", refusal),
        ("a connect to no listener fails", no_listener),
        ("crossing connects give two links", crossing),
        ("a closed link is inert", closed_link),
        ("closing under load leaks no bytes into the next link", close_under_load),
    ]
}

/// Frames with payloads of these sizes, different for each seed.
pub fn frames(seed: u64, sizes: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), Vec::new());
    for (sequence, size) in (1u64..).zip(sizes) {
        let header = Header::new(random.u16(2..), random.u16(2..), size as u32);
        bytes.extend(Header { sequence: sequence.into(), ..header }.bytes());
        let start = bytes.len();
        bytes.resize(start + size, 0);
        random.fill(&mut bytes[start..]);
    }
    bytes
}

/// Asserts that `received` is the start of `sent`, but for the fields that a transport owns.
#[track_caller]
fn assert_prefix(mut received: &[u8], mut sent: &[u8]) {
    while let Some(got) = Header::peek(received) {
        let wanted = Header::peek(sent).expect("more was received than sent");
        assert_eq!(&Header { credits: 0, checksum: 0.into(), ..*got }, wanted);
        let end = (HEADER_LEN + wanted.len.get() as usize).min(received.len());
        assert!(received[HEADER_LEN..end] == sent[HEADER_LEN..end], "payload of {wanted:?}");
        (received, sent) = (&received[end..], &sent[end..]);
    }
}

/// Waits for all that is queued in both directions, and compares it.
fn deliver<T: Transport>(rig: &mut Rig<T>, (a, b): (LinkId, LinkId)) {
    rig.run_until("every byte", |rig| {
        let (a, b) = (rig.a.link(a), rig.b.link(b));
        assert_eq!((&a.failed, &b.failed), (&None, &None));
        a.received.len() >= b.outgoing.len() && b.received.len() >= a.outgoing.len()
    });
    let (a, b) = (rig.a.link(a), rig.b.link(b));
    assert_eq!((a.received.len(), b.received.len()), (b.outgoing.len(), a.outgoing.len()));
    assert_prefix(&a.received, &b.outgoing);
    assert_prefix(&b.received, &a.outgoing);
}

fn exchange<T: Transport>(rig: &mut Rig<T>, (a, b): (LinkId, LinkId), sizes: &[usize]) {
    rig.a.link(a).outgoing.extend(frames(a.0, sizes.iter().copied()));
    rig.b.link(b).outgoing.extend(frames(!b.0, sizes.iter().rev().copied()));
    deliver(rig, (a, b));
}

fn every_size<T: Transport>(rig: &mut Rig<T>) {
    let (a, b) = rig.establish();
    assert!(rig.a.transport.info(a).is_some() && rig.b.transport.info(b).is_some());
    let edges = [1, 48, 4096, 8192, 16384, 65536].into_iter().flat_map(|n| [n - 1, n, n + 1]);
    let sizes: Vec<_> = edges.chain([MAX_PAYLOAD, 0]).chain(0..300).collect();
    exchange(rig, (a, b), &sizes);
}

fn backpressure<T: Transport>(rig: &mut Rig<T>) {
    let (a, b) = rig.establish();
    rig.b.link(b).paused = true;
    while !rig.a.link(a).blocked {
        assert!(rig.a.link(a).written < 256 << 20, "the transport buffers without bound");
        rig.a.link(a).outgoing.extend(frames(1, [65536; 32]));
        rig.settle();
    }
    // The other direction, and other links, still work.
    rig.b.link(b).outgoing = frames(2, [100]);
    rig.run_until("the reverse frame", |rig| rig.a.link(a).received.len() == HEADER_LEN + 100);
    let other = rig.establish();
    exchange(rig, other, &[10]);
    rig.b.link(b).paused = false;
    deliver(rig, (a, b));
}

fn close_is_seen<T: Transport>(rig: &mut Rig<T>) {
    for dialler_closes in [true, false] {
        let (a, b) = rig.establish();
        exchange(rig, (a, b), &[10]);
        let ends = |rig: &mut Rig<T>| {
            let state = if dialler_closes { rig.b.link(b) } else { rig.a.link(a) };
            (state.failed.clone(), state.read_error.clone())
        };
        if dialler_closes {
            rig.a.close(a)
        } else {
            rig.b.close(b)
        }
        rig.run_until("the close", |rig| matches!(ends(rig), (Some(_), Some(_))));
        let (announced, returned) = ends(rig);
        assert_eq!(announced, returned, "both give the first cause");
        if dialler_closes { rig.b.close(b) } else { rig.a.close(a) }
    }
}

fn refusal<T: Transport>(rig: &mut Rig<T>) {
    let (a, b) = rig.request();
    rig.b.close(b);
    rig.run_until("the refusal", |rig| rig.a.link(a).failed.is_some());
    rig.a.close(a);
    let links = rig.establish();
    exchange(rig, links, &[10]);
}

fn no_listener<T: Transport>(rig: &mut Rig<T>) {
    rig.b.transport.unlisten(rig.b.address);
    if let Ok(link) = rig.a.connect(rig.b.address) {
        rig.run_until("the failure", |rig| rig.a.link(link).failed.is_some());
        assert!(!rig.a.link(link).established);
        rig.a.close(link);
    }
    rig.b.transport.listen(rig.b.address).unwrap();
    let links = rig.establish();
    exchange(rig, links, &[10]);
}

fn crossing<T: Transport>(rig: &mut Rig<T>) {
    let from_a = rig.a.connect(rig.b.address).unwrap();
    let from_b = rig.b.connect(rig.a.address).unwrap();
    rig.run_until("both requests", |rig| rig.a.incoming.len() + rig.b.incoming.len() == 2);
    let (at_a, at_b) = (rig.a.incoming[0].0, rig.b.incoming[0].0);
    rig.a.transport.accept(at_a).unwrap();
    rig.b.transport.accept(at_b).unwrap();
    exchange(rig, (from_a, at_b), &[10, 5000]);
    exchange(rig, (at_a, from_b), &[20, 6000]);
}

fn closed_link<T: Transport>(rig: &mut Rig<T>) {
    let (old, old_b) = rig.establish();
    rig.a.close(old);
    rig.b.close(old_b);
    let links = rig.establish();
    let transport = &mut rig.a.transport;
    assert_eq!(transport.write(old, &[IoSlice::new(&frames(1, [5]))]).unwrap_or(0), 0);
    assert_eq!(transport.read(old, &mut [0; 8]).unwrap_or(0), 0);
    assert_eq!((transport.info(old), transport.in_flight(old)), (None, None));
    transport.half_close(old);
    transport.seal(old);
    transport.close(old);
    exchange(rig, links, &[10]);
}

fn close_under_load<T: Transport>(rig: &mut Rig<T>) {
    for round in 0..10 {
        let (a, b) = rig.establish();
        let sent = frames(round, [30_000; 12]);
        rig.a.link(a).outgoing = sent.clone();
        rig.b.link(b).outgoing = frames(!round, [30_000; 12]);
        rig.run_until("some bytes", |rig| rig.b.link(b).received.len() > round as usize * 9000);
        rig.a.close(a);
        rig.run_until("the end", |rig| rig.b.link(b).read_error.is_some());
        assert_prefix(&rig.b.link(b).received, &sent);
        rig.b.close(b);
    }
}
