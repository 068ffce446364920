//! Slow housekeeping: sockets whose process died, queues to shrink, linger times.

use std::collections::BTreeSet;
use std::time::Duration;

use rds_proto::Time;

use super::socket::is_spare;
use super::{Engine, Worklist};

const PERIOD: Duration = Duration::from_millis(500);
/// Sockets asked each period whether they are still open, besides the congested ones.
const PROBES: usize = 128;
/// A close follows its announcement at once, unless the process is preempted in between.
const CLOSE_DELAYS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(50)];

#[derive(Debug, Default)]
pub(super) struct Sweep {
    due: Time,
    /// When to look at the lingering sockets ahead of the next sweep.
    soon: Option<Time>,
    next_probe: usize,
    /// When to ask, the socket's number, and how often it has been asked.
    closing: BTreeSet<(Time, u64, usize)>,
    expected: BTreeSet<u64>,
    pub(super) lingering: Worklist,
    short_of_space: bool,
}

impl Sweep {
    #[inline]
    pub(super) fn deadline(&self) -> Time {
        let closing = self.closing.first().map(|&(at, ..)| at);
        [closing, self.soon].into_iter().flatten().fold(self.due, Time::min)
    }

    pub(super) fn expect_close(&mut self, number: u64, now: Time) {
        if self.expected.insert(number) {
            self.closing.insert((now + CLOSE_DELAYS[0], number, 0));
        }
    }

    pub(super) fn look_soon(&mut self, now: Time) {
        self.soon.get_or_insert(now + CLOSE_DELAYS[1]);
    }
}

impl Engine {
    #[inline]
    pub(super) fn sweep_if_due(&mut self) {
        if self.sweep.deadline() > self.now {
            return;
        }
        self.commit();
        self.probe_closing();
        let full = self.sweep.due <= self.now;
        if self.sweep.soon.take_if(|at| *at <= self.now).is_some() || full {
            self.sweep
                .lingering
                .iter()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|index| self.finish_lingering(index));
            self.retry_listeners();
        }
        if full {
            self.sweep.due = self.now + PERIOD;
            self.sweep_sockets();
            self.sweep_connections();
            self.check_space();
        }
    }

    fn check_space(&mut self) {
        let short = !self.folder.refill_spares();
        if std::mem::replace(&mut self.sweep.short_of_space, short) != short
            && let Some(suppressed) = self.throttle.admit(self.now)
        {
            let folder = self.folder.path().display();
            if short {
                tracing::warn!(
                    suppressed,
                    "the file system of {folder} is full; queues cannot grow"
                );
            } else {
                tracing::info!(suppressed, "the file system of {folder} has room again");
            }
        }
    }

    fn probe_closing(&mut self) {
        for _ in 0..PROBES {
            let Some(&(_, number, asked)) =
                self.sweep.closing.first().filter(|(at, ..)| *at <= self.now)
            else {
                break;
            };
            self.sweep.closing.pop_first();
            let open =
                self.by_number.get(&number).copied().is_some_and(|index| self.check_socket(index));
            match CLOSE_DELAYS.get(asked + 1).filter(|_| open) {
                Some(&delay) => {
                    _ = self.sweep.closing.insert((self.now + delay, number, asked + 1))
                }
                None => _ = self.sweep.expected.remove(&number),
            }
        }
    }

    fn sweep_sockets(&mut self) {
        let (slots, first) = (self.sockets.capacity(), self.sweep.next_probe);
        let mut probes = 0;
        for index in (first..slots).chain(0..first.min(slots)) {
            let Some(socket) = self.sockets.get_mut(index).filter(|socket| socket.is_open()) else {
                continue;
            };
            let in_turn = probes < PROBES;
            if in_turn {
                (probes, self.sweep.next_probe) = (probes + 1, index + 1);
            }
            // A socket that has done nothing since it was last tidied is left untouched.
            if (in_turn || socket.congested || socket.untidy) && self.check_socket(index) {
                self.tidy(index);
            }
        }
    }

    /// Closes a socket that is abandoned or damaged. Returns whether it is still open.
    fn check_socket(&mut self, index: usize) -> bool {
        if !self.sockets[index].is_open() || self.close_if_gone(index) {
            return false;
        }
        self.sockets[index].fault().inspect(|fault| self.cut_off(index, fault)).is_none()
    }

    fn tidy(&mut self, index: usize) {
        self.evict_landing(index);
        let socket = &mut self.sockets[index];
        let (uid, held) = (socket.uid, socket.receive_memory());
        socket.trim();
        socket.untidy = socket.send_head().order() > 0 || socket.receive_head.order() > 0;
        let left = socket.receive_memory();
        // A client may have died between publishing and ringing, or have found no page to grow by.
        if socket.tokens().outstanding() == 0 && socket.is_readable() {
            socket.send_token(false);
        }
        self.account(uid, held, left);
        self.wake_senders(index);
        if self.sockets[index].mark_due.is_some() {
            self.review_congestion(index);
        }
        if self.has_work(index) || self.sockets[index].congested {
            self.watch(index);
        }
    }

    fn sweep_connections(&mut self) {
        let mut expired = Vec::new();
        for (index, conn) in &mut self.conns {
            let head = conn.log.head();
            let before = std::mem::replace(&mut conn.swept, head.position());
            // A log that failed to grow or to move is in its smallest ring, in a longer file.
            if head.order() == 0 || is_spare(head, conn.log.start(), before) {
                conn.log.trim();
            }
            if conn.expires.is_some_and(|at| at <= self.now) && !conn.protocol.is_wanted() {
                expired.push(index);
            }
        }
        expired.into_iter().for_each(|index| self.remove_connection(index));
        for (_, link) in &mut self.links {
            if std::mem::replace(&mut link.swept, link.written) + 4096 > link.written {
                link.inbox.trim();
                link.outbox.shrink_to(rds_proto::wire::HEADER_LEN);
            }
        }
        self.pool.trim();
        self.sorter.trim();
    }
}
