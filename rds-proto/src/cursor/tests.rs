use std::time::Duration;

use super::*;
use crate::connection::{Durable, Settings};
use crate::transport::{Greeting, LinkId};
use crate::{ConnKey, TransportKind};

const NOW: Time = Time::from_nanos(0);

/// Each segment is one "message" of repeated bytes. Its position is its index.
#[derive(Default)]
struct Log {
    segments: Vec<(Vec<u8>, Content)>,
    oldest: u32,
    stamps: Vec<u32>,
}

impl SendLog for Log {
    fn oldest(&self) -> u32 {
        self.oldest
    }

    fn view(&self, at: u32) -> Option<SegmentView<'_>> {
        let (&(ref frames, content), first) = (self.segments.get(at as usize)?, u64::from(at) + 2);
        Some(SegmentView { frames, first, last: first, next: at + 1, content, urgent: false })
    }

    fn apply_stamp(&mut self, at: u32, _: Stamp) {
        self.stamps.push(at);
    }
}

/// A connection that is up, to a kernel.
fn connection() -> Connection {
    let key = ConnKey { local: [10, 0, 0, 1].into(), remote: [10, 0, 0, 2].into(), tos: 0 };
    let second = Duration::from_secs(1);
    let settings = Settings {
        heartbeat_interval: second,
        heartbeat_timeout: 3 * second,
        min_delay: second,
        max_delay: second,
        attempt_timeout: second,
    };
    let durable = Durable { synchronised: true, ..Durable::new(1) };
    let mut connection = Connection::new(key, TransportKind::Ib, settings, durable, 1);
    connection.handle_dialled(Ok(LinkId(1)), NOW);
    connection.handle_established(LinkId(1), Greeting::Kernel { ack: 0 }, NOW);
    connection
}

struct Sender {
    connection: Connection,
    log: Log,
    cursor: SendCursor,
    control: Vec<u8>,
    wire: Vec<u8>,
}

impl Sender {
    fn new(segments: impl IntoIterator<Item = (Vec<u8>, Content)>) -> Self {
        let log = Log { segments: segments.into_iter().collect(), ..Log::default() };
        let cursor = SendCursor::new(&log);
        Self { connection: connection(), log, cursor, control: Vec::new(), wire: Vec::new() }
    }

    fn of(texts: &[&str]) -> Self {
        Self::new(texts.iter().map(|text| (text.as_bytes().to_vec(), Content::Messages)))
    }

    /// One write to a link that has `room` for so many bytes.
    fn write(&mut self, room: usize) {
        let ready = self.cursor.stamp(&mut self.connection, &mut self.log, NOW);
        self.write_stamped(ready, room);
    }

    fn write_stamped(&mut self, ready: Stamped, room: usize) {
        let Self { connection, log, cursor, control, wire } = self;
        let mut slices = [IoSlice::new(&[]); MAX_SEGMENTS + 1];
        let count = cursor.gather(connection, log, control, ready, &mut slices);
        let before = wire.len();
        wire.extend(slices[..count].iter().flat_map(|slice| slice.iter()).take(room));
        cursor.advance(connection, log, control, ready, wire.len() - before);
    }
}

#[test]
fn short_writes_send_each_live_segment_once_and_stamp_it_once() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let contents = [Content::Messages, Content::Messages, Content::Notices, Content::Cancelled];
        let segment = |byte| (vec![byte; random.usize(1..50)], contents[random.usize(..4)]);
        let mut sender = Sender::new((0..200).map(segment));
        while sender.cursor.position() < 200 {
            sender.write(random.usize(..3000));
        }
        let live = (0..).zip(&sender.log.segments).filter(|(_, s)| s.1 == Content::Messages);
        let (positions, bytes): (Vec<u32>, Vec<_>) = live.map(|(at, s)| (at, &s.0[..])).unzip();
        assert_eq!((&sender.wire, &sender.log.stamps), (&bytes.concat(), &positions));
        assert!(positions.len() > 50);
    }
}

#[test]
fn a_partly_written_segment_is_finished_first_and_kept_until_then_though_cancelled() {
    let mut sender = Sender::of(&["aaaa", "bb"]);
    sender.write(1);
    (sender.log.segments[0].1, sender.control) = (Content::Cancelled, b"C".to_vec());
    assert!(!sender.cursor.release_oldest(&sender.connection, &sender.log));
    sender.write(100);
    assert_eq!(sender.wire, b"aaaaCbb");
    assert!(sender.cursor.release_oldest(&sender.connection, &sender.log));
    sender.log.oldest = 1;
    assert!(!sender.cursor.release_oldest(&sender.connection, &sender.log), "not acknowledged");
}

#[test]
fn a_write_that_begins_no_segment_only_finishes_the_one_begun() {
    let mut sender = Sender::of(&["aaaa", "bb"]);
    sender.write(1);
    sender.control = b"C".to_vec();
    sender.write_stamped(sender.cursor.stamp_nothing(), 100);
    assert_eq!((&sender.wire[..], sender.cursor.position()), (&b"aaaaC"[..], 1));
}

#[test]
fn only_segments_that_tcp_has_acknowledged_in_full_have_arrived() {
    let mut sender = Sender::of(&["aaaa", "bbbb", "cccc"]);
    sender.write(10);
    let through = |in_flight| {
        sender.cursor.flight(&sender.connection, &sender.log, 10, in_flight, &[]).through
    };
    assert_eq!([0, 2, 3, 6, 7].map(through), [3, 3, 2, 2, 0]);
}
