use std::collections::VecDeque;

use super::*;
use crate::wire::Header;

const PORT: u16 = 4000;

#[test]
fn each_frame_is_bare_and_reads_back() {
    let ask = Ask { need: 0x0102_0304, wish: u32::MAX };
    for frame in [Frame::Ask(0xabcd, ask), Frame::Grant(2, 7), Frame::Release(u16::MAX)] {
        let mut header = Header::new(0, 0, 0);
        assert_eq!(Frame::read(&header), None);
        frame.write(&mut header);
        assert!(header.is_bare());
        assert_eq!(Frame::read(&header), Some(frame));
    }
    let mut header = Header::new(0, 0, 0);
    Frame::Ask(0xabcd, ask).write(&mut header);
    assert_eq!(header.extensions[..12], [0x53, 1, 0xab, 0xcd, 1, 2, 3, 4, 255, 255, 255, 255]);
}

enum Sent {
    Message(usize),
    Control(Frame),
}

#[derive(Default)]
struct Sender {
    windows: Windows,
    waiting: VecDeque<usize>,
    forward: VecDeque<Sent>,
    back: VecDeque<u32>,
}

impl Sender {
    fn send(&mut self) {
        let Some(&len) = self.waiting.front() else { return };
        let frame = if self.windows.room(PORT) >= len {
            self.forward.extend(self.waiting.pop_front().map(Sent::Message));
            self.windows.spend(PORT, len, 0, true)
        } else {
            self.windows.ask(PORT, len)
        };
        self.forward.extend(frame.map(Sent::Control));
    }
}

/// Senders, links and a reader that take their steps in any order. The reader starts
/// late, and without the review no idle sender gives anything back.
#[test]
fn a_port_stays_within_its_bound_and_every_message_gets_through() {
    let mut fullest = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (count, cap) = (rng.usize(1..20), (256 << 10) << rng.u32(..7));
        let (reviews, longest) = (rng.bool(), MAX_NEED >> rng.u32(..6));
        let mut senders: Vec<Sender> = (0..count).map(|_| Sender::default()).collect();
        for sender in &mut senders {
            sender.waiting.extend((0..rng.u32(..30)).map(|_| rng.usize(48..=longest)));
        }
        let (mut ledger, mut unread) = (Ledger::default(), 0);
        for step in 0..1_000_000 {
            if senders.iter().all(|sender| sender.waiting.is_empty() && sender.forward.is_empty()) {
                break;
            }
            let who = rng.usize(..count);
            let sender = &mut senders[who];
            match rng.u8(..10) {
                0..3 => sender.send(),
                3..6 => match sender.forward.pop_front() {
                    Some(Sent::Message(len)) => {
                        unread += len;
                        ledger.arrived(who, len);
                    }
                    Some(Sent::Control(Frame::Ask(_, ask))) => ledger.ask(who, ask),
                    Some(Sent::Control(_)) => _ = ledger.release(who),
                    None => {}
                },
                6 | 7 => _ = sender.back.pop_front().map(|n| sender.windows.take_grant(PORT, n)),
                8 if step > count * 2000 => unread = 0,
                9 if reviews && rng.u8(..20) == 0 && sender.back.is_empty() => {
                    let send = |frame| sender.forward.push_back(Sent::Control(frame));
                    sender.windows.review(0, |_| unread > 0, send);
                }
                _ => {}
            }
            while let Some((who, bytes)) = ledger.next_grant(Level { unread, cap }) {
                senders[who].back.push_back(bytes);
            }
            assert!(unread <= cap + MAX_NEED + 2 * count * STANDING, "seed {seed}");
            fullest += usize::from(unread > cap);
        }
        assert!(senders.iter().all(|sender| sender.waiting.is_empty()), "seed {seed}");
    }
    assert!(fullest > 0);
}

#[test]
fn those_that_wait_are_served_in_turn_and_a_wish_is_answered_at_once() {
    let (mut ledger, cap) = (Ledger::default(), 1 << 20);
    let (full, empty) = (Level { unread: cap, cap }, Level { unread: 0, cap });
    let ask = Ask { need: MAX_NEED as u32, wish: 0 };
    ["a", "b", "a", "c"].into_iter().for_each(|who| ledger.ask(who, ask));
    ledger.ask("d", Ask { need: 0, wish: 1000 });
    assert_eq!([ledger.next_grant(full), ledger.next_grant(full)], [Some(("d", 0)), None]);

    let served: Vec<_> = std::iter::from_fn(|| ledger.next_grant(empty)).collect();
    assert_eq!(served, [("a", ask.need), ("b", ask.need)]);
    ledger.ask("a", ask);
    ledger.void("b");
    assert_eq!([ledger.next_grant(empty), ledger.next_grant(empty)], [Some(("c", ask.need)), None]);
}

#[test]
fn a_sender_that_never_uses_its_grants_leaves_room_for_the_others() {
    let (mut ledger, level) = (Ledger::default(), Level { unread: 0, cap: 32 << 20 });
    let ask = Ask { need: MAX_NEED as u32, wish: 0 };
    let granted = (0..100).filter_map(|_| {
        ledger.ask("hoarder", ask);
        ledger.next_grant(level)
    });
    assert_eq!(granted.count(), 16);
    ledger.ask("other", ask);
    assert_eq!(
        [ledger.next_grant(level), ledger.next_grant(level)],
        [Some(("other", ask.need)), None]
    );
    ledger.arrived("hoarder", MAX_NEED);
    assert_eq!(ledger.next_grant(level), Some(("hoarder", ask.need)));
}

#[test]
fn a_new_link_or_a_review_never_adds_room_at_a_full_port() {
    let mut windows = Windows::default();
    assert_eq!(windows.spend(PORT, STANDING - 1, 2, false), None);
    windows.void();
    (0..2).for_each(|_| windows.review(2, |_| true, |frame| panic!("{frame:?}")));
    assert_eq!(windows.room(PORT), 1);
    assert!(!windows.take_grant(PORT, 1000));
    windows.review(2, |_| false, |frame| panic!("{frame:?}"));
    assert_eq!(windows.room(PORT), STANDING);
}
