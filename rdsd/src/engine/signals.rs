//! Watching sockets for work, and waking their applications. `rds_ipc::shm::signal` has the rules.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rds_ipc::shm::ClientPage;
use rds_proto::Time;
use rustix::net::{self, RecvFlags};

use super::{Counters, Engine};

/// A socket that has been quiet this long goes back to using its doorbell.
const WATCH_TIME: Duration = Duration::from_millis(2);
/// How long a reader that blocks in `recv` has to take a message before it gets a token anyway.
const TOKEN_DELAY: Duration = Duration::from_micros(500);
/// After about this many bytes from all sockets together, the links have their turn.
const DRAIN_PER_TURN: u64 = 8 << 20;
/// Datagrams read from one doorbell in one turn.
const BELLS_PER_TURN: usize = 8;

impl Engine {
    #[inline]
    pub(super) fn watch(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        (socket.active_at, socket.untidy) = (self.now, true);
        if self.watched.add(index) {
            socket.doorbell().watch();
        }
    }

    pub(super) fn serve_sockets(&mut self) {
        let drained = |counters: &Counters| counters.send_bytes + 64 * counters.send_messages;
        let enough = drained(&self.counters) + DRAIN_PER_TURN;
        for _ in 0..self.watched.len() {
            if drained(&self.counters) > enough {
                break;
            }
            let Some(index) = self.watched.pop() else { break };
            if self.gather.rests(index) {
                // It is not parked, so it does not ring, and it is watched again after its rest.
                continue;
            }
            // Still listed while it is served, so that its removal takes it off the list.
            if self.has_work(index) {
                self.watched.add(index);
                self.serve_socket(index);
            } else if self.now - self.sockets[index].active_at < WATCH_TIME || !self.park(index) {
                self.watched.add(index);
            }
        }
    }

    #[inline]
    pub(super) fn has_work(&self, index: usize) -> bool {
        let socket = &self.sockets[index];
        if socket.has_unsent() && !self.stalled.contains(index) {
            return true;
        }
        socket.is_open()
            && (socket.client.attention.load(Relaxed) != 0
                || socket.client.congested_since.load(Relaxed) != 0
                || ((socket.congested || socket.awaited) && self.is_relieved(index))
                || (socket.plugged && self.may_unplug(index)))
    }

    fn park(&self, index: usize) -> bool {
        self.sockets[index].doorbell().park(|| self.has_work(index))
    }

    /// Returns whether every socket could be parked.
    pub(super) fn park_all(&mut self) -> bool {
        while let Some(index) = self.watched.pop() {
            if !(self.gather.rests(index) || self.park(index)) {
                self.watched.add(index);
                return false;
            }
        }
        true
    }

    fn serve_socket(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        (socket.active_at, socket.untidy) = (self.now, true);
        if socket.client.attention.load(Relaxed) != 0 {
            let wishes = socket.client.attention.swap(0, SeqCst);
            if wishes & ClientPage::CLOSING != 0 {
                self.sweep.expect_close(socket.number, self.now);
            }
            if wishes & ClientPage::TOKEN != 0 {
                self.offer_token(index);
            }
        }
        if self.sockets[index].client.congested_since.load(Relaxed) != 0 {
            self.await_clearing(index);
        }
        let socket = &self.sockets[index];
        if socket.congested || socket.awaited {
            self.review_congestion(index);
        }
        self.review_plug(index);
        if !self.stalled.contains(index)
            && let Some(fault) = self.drain(index, None)
        {
            self.cut_off(index, fault);
        }
    }

    /// Tells a socket's application what the last commit changed.
    #[inline]
    pub(super) fn announce(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        for slot in socket.credited.drain(..) {
            socket.slots[usize::from(slot)].credit = 0;
        }
        let (arrived, made_room) = (socket.arrived, socket.made_room);
        (socket.arrived, socket.made_room) = (false, false);
        if arrived {
            self.review_congestion(index);
            self.sockets[index].wake_readers(false);
            self.offer_token(index);
            // An answer is likely, and it will need no doorbell.
            self.watch(index);
        }
        if made_room {
            self.wake_senders(index);
        }
    }

    pub(super) fn wake_senders(&mut self, index: usize) {
        self.sockets[index].wake_senders(false);
        self.review_plug(index);
    }

    #[inline]
    fn offer_token(&mut self, index: usize) {
        let socket = &mut self.sockets[index];
        if socket.client.blocking_reader.load(Relaxed) == 0 {
            socket.send_token(false);
        } else {
            // Counted from the latest batch: a reader that keeps up never needs a token.
            if self.deferred_tokens.add(index) || socket.token_mark != socket.read_cursor().tail {
                socket.token_due = self.now + TOKEN_DELAY;
                socket.token_mark = socket.read_cursor().tail;
            }
        }
    }

    /// Sends the tokens that are due, and returns when the next one is.
    pub(super) fn flush_deferred_tokens(&mut self) -> Option<Time> {
        let mut next = None::<Time>;
        for _ in 0..self.deferred_tokens.len() {
            let Some(index) = self.deferred_tokens.pop() else { break };
            let socket = &self.sockets[index];
            if !socket.is_readable() {
                continue;
            }
            if socket.token_due <= self.now {
                socket.send_token(false);
            } else {
                self.deferred_tokens.add(index);
                next = Some(next.map_or(socket.token_due, |next| next.min(socket.token_due)));
            }
        }
        next
    }

    pub(super) fn serve_signals(&mut self) {
        for _ in 0..self.rung.len() {
            let Some(index) = self.rung.pop() else { break };
            self.read_doorbell(index);
        }
        if self.deferred_tokens.iter().next().is_some_and(|i| self.sockets[i].token_due <= self.now)
        {
            self.flush_deferred_tokens();
        }
    }

    #[inline]
    fn review_plug(&mut self, index: usize) {
        if self.sockets[index].plugged && self.may_unplug(index) {
            self.read_doorbell(index);
        }
    }

    /// Whether what the client plugged its descriptor for has happened.
    fn may_unplug(&self, index: usize) -> bool {
        let (client, page) = (&self.sockets[index].client, &self.sockets[index].page);
        let progress = client.plug_progress.load(SeqCst);
        if progress != 0 {
            return progress as u32 != page.send_progress.load(Relaxed);
        }
        let last = client.plug_slot.load(Relaxed) as usize;
        // One dead peer must not hide that another, refused earlier, has room again.
        let others = client.refused_slots.load(Relaxed) & !(1 << (last % 64));
        let mut earlier =
            (0..self.sockets[index].slots.len()).filter(|slot| others >> (slot % 64) & 1 == 1);
        page.has_room(client, last)
            || (others != 0 && earlier.any(|slot| page.has_room(client, slot)))
    }

    /// Reads bells and outdated plugs, and stops at a plug that must stay.
    pub(super) fn read_doorbell(&mut self, index: usize) {
        self.sockets[index].plugged = false;
        for _ in 0..BELLS_PER_TURN {
            let socket = &self.sockets[index];
            let Some(bell) = &socket.bell else { return };
            let mut number = [0; 4];
            let Ok((len, _)) = net::recv(bell, &mut number, RecvFlags::PEEK) else { return };
            if len == number.len() {
                let number = u32::from_ne_bytes(number);
                if number == socket.client.plug.load(SeqCst) {
                    if !self.may_unplug(index) {
                        self.sockets[index].plugged = true;
                        return;
                    }
                    socket.client.refused_slots.store(0, Relaxed);
                }
                // First, so that a client that still thinks itself plugged has an edge to come.
                socket.page.unplugged.store(number, SeqCst);
            }
            let _ = net::recv(bell, &mut [0u8; 0], RecvFlags::empty());
            // If epoll has not reported this one yet it never will, and the client rings only once.
            self.watch(index);
        }
        self.rung.add(index);
    }
}
