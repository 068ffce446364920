//! Finding the sockets that have work, and waking their applications.
//!
//! A socket is either **watched**, when every turn looks at its shared memory, or **parked**, when
//! its client must ring the doorbell.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use nix::sys::epoll::{EpollEvent, EpollTimeout};
use rds_ipc::shm::ClientPage;
use rds_proto::Time;
use slotmap::KeyData;

use super::Sockets;
use super::signals::Wake;
use crate::state::Committed;
use crate::table::{SocketId, Worklist};

/// While busy, doorbells are looked at this often rather than on every turn.
const DOORBELL_PERIOD: Duration = Duration::from_micros(100);
/// A socket that has been quiet this long is parked.
const WATCH_TIME: Duration = Duration::from_millis(2);
/// How long a reader that blocks in `recv` has to take a message before it gets a token anyway.
const TOKEN_DELAY: Duration = Duration::from_micros(500);
/// Datagrams read from one doorbell in one turn.
const DATAGRAMS_PER_TURN: usize = 8;

/// What a commit has changed for a socket's application.
#[derive(Clone, Copy, Debug)]
pub(crate) struct News {
    pub(crate) socket: SocketId,
    pub(crate) arrived: bool,
    pub(crate) made_room: bool,
}

impl Sockets {
    #[inline]
    pub(crate) fn watch(&mut self, id: SocketId, now: Time) {
        let socket = &mut self.rows[id];
        (socket.signals.active_at, socket.needs_sweep) = (now, true);
        if self.lists.watched.add(id) {
            socket.doorbell().watch();
        }
    }

    #[inline]
    pub(crate) fn watched(&self) -> &Worklist<SocketId> {
        &self.lists.watched
    }

    /// Takes a socket off the list without parking it, so its client does not ring either. Pass it
    /// to [`Self::inspect`], or watch it again later.
    #[inline]
    pub(crate) fn pop_watched(&mut self) -> Option<SocketId> {
        self.lists.watched.pop()
    }

    /// Returns whether a socket from [`Self::pop_watched`] has work. It goes to the back of the
    /// list, or is parked if it has been quiet.
    #[inline]
    pub(crate) fn inspect(&mut self, id: SocketId, now: Time) -> bool {
        let busy = self.has_work(id);
        if busy {
            let socket = &mut self.rows[id];
            (socket.signals.active_at, socket.needs_sweep) = (now, true);
        }
        if busy || now - self.rows[id].signals.active_at < WATCH_TIME || !self.park(id) {
            self.lists.watched.add(id);
        }
        busy
    }

    #[inline]
    pub(crate) fn has_work(&self, id: SocketId) -> bool {
        let socket = &self.rows[id];
        if socket.has_unsent() && !self.is_stalled(id) {
            return true;
        }
        socket.is_open()
            && (socket.client.attention.load(Relaxed) != 0
                || socket.client.congested_since.load(Relaxed) != 0
                || ((socket.congested || socket.awaited) && self.is_relieved(id))
                || socket.may_unblock())
    }

    /// Whether a socket has been read far enough for its congestion to end. A user who is over the
    /// memory limit gets nothing more until the socket is empty.
    #[inline]
    pub(crate) fn is_relieved(&self, id: SocketId) -> bool {
        let socket = &self.rows[id];
        let read = socket.read_cursor();
        let empty = socket.receive.head.queued(read.tail) == 0;
        socket.page.is_relieved(read)
            && (socket.receive.held() as u64) < socket.page.space_limit() / 2
            && (empty || !self.users.is_over_memory(socket.uid))
    }

    fn park(&self, id: SocketId) -> bool {
        self.rows[id].doorbell().park(|| self.has_work(id))
    }

    /// Parks every watched socket but those `exempt`. `false` if one turns out to have work.
    pub(crate) fn park_all(&mut self, exempt: impl Fn(SocketId) -> bool) -> bool {
        while let Some(id) = self.lists.watched.pop() {
            if !(exempt(id) || self.park(id)) {
                self.lists.watched.add(id);
                return false;
            }
        }
        true
    }

    /// Says why the daemon could not take its next message, if it could not. It is then left alone
    /// for a moment. Returns whether that cause is new.
    #[inline]
    pub(crate) fn set_stalled(
        &mut self,
        id: SocketId,
        cause: Option<&'static str>,
        now: Time,
    ) -> bool {
        if cause.is_some() {
            self.lists.stalled.add(id, now);
        }
        std::mem::replace(&mut self.rows[id].stalled, cause) != cause && cause.is_some()
    }

    #[inline]
    pub(crate) fn is_stalled(&self, id: SocketId) -> bool {
        self.lists.stalled.ids.contains(id)
    }

    #[inline]
    pub(crate) fn retry_stalled(&mut self, now: Time) {
        if self.lists.stalled.timer.take_due(now) {
            while let Some(id) = self.lists.stalled.ids.pop() {
                self.watch(id, now);
            }
        }
    }

    /// Watches the sockets whose doorbell has been rung.
    #[inline]
    pub(crate) fn poll_doorbells(&mut self, now: Time) {
        if now < self.doorbells_due {
            return;
        }
        self.poll_if_due(now);
        let mut ready = [EpollEvent::empty(); 64];
        let count = self.epoll.wait(&mut ready, EpollTimeout::ZERO).unwrap_or(0);
        self.doorbells_due = if count < ready.len() { now + DOORBELL_PERIOD } else { now };
        for event in &ready[..count] {
            // The transports' descriptors are in the same set, with a token that names no socket.
            let id = KeyData::from_ffi(event.data()).into();
            if self.rows.contains_key(id) {
                self.watch(id, now);
                self.lists.rung.add(id);
                self.note_ring(id);
                // Write coalescing may be leaving the socket alone, which a caller must not wait for.
                if self.rows[id].client.attention.load(Relaxed) & ClientPage::REQUEST != 0 {
                    self.lists.asking.add(id);
                }
            }
        }
    }

    /// Makes the next turn poll the doorbells.
    pub(crate) fn expect_doorbells(&mut self) {
        self.doorbells_due = Time::default();
    }

    /// Whether some doorbell may hold a datagram that epoll will not announce again.
    pub(crate) fn has_backlog(&self, now: Time) -> bool {
        !self.lists.rung.is_empty() || self.doorbells_due <= now
    }

    /// The next time at which something is due. Call [`Self::flush_deferred_tokens`] first.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let tokens = self.lists.deferred_tokens.iter().map(|id| self.rows[id].signals.token_due);
        let timers =
            [self.lists.stalled.timer.deadline(), self.reaper.deadline(), self.polled.deadline()];
        tokens.chain(timers.into_iter().flatten()).min()
    }

    /// Acts on what a client has asked for in its `attention` word.
    #[inline]
    pub(crate) fn serve_requests(&mut self, _: &Committed<'_>, id: SocketId, now: Time) {
        let attention = &self.rows[id].client.attention;
        if attention.load(Relaxed) != 0 {
            let requests = attention.swap(0, SeqCst);
            if requests & ClientPage::CLOSING != 0 {
                self.reaper.expect_close(id, now);
            }
            if requests & ClientPage::TOKEN != 0 {
                self.offer_token(id, now);
            }
            if requests & ClientPage::REQUEST != 0 {
                self.lists.asking.add(id);
            }
        }
    }

    /// A socket that may have a request in its mailbox.
    #[inline]
    pub(crate) fn next_asker(&mut self) -> Option<SocketId> {
        self.lists.asking.pop()
    }

    /// A socket whose application must be told of the last commit.
    #[inline]
    pub(crate) fn next_news(&mut self) -> Option<News> {
        let id = self.lists.unannounced.pop()?;
        let socket = &mut self.rows[id];
        let arrived = std::mem::take(&mut socket.receive.arrived);
        Some(News { socket: id, arrived, made_room: std::mem::take(&mut socket.send.made_room) })
    }

    #[inline]
    pub(crate) fn wake_readers(&mut self, _: &Committed<'_>, id: SocketId, now: Time) {
        self.rows[id].wake_readers(Wake::IfNeeded);
        self.wake_proxy(id, now);
        self.offer_token(id, now);
        // An answer is likely, and it will need no doorbell.
        self.watch(id, now);
    }

    #[inline]
    pub(crate) fn wake_senders(&mut self, committed: &Committed<'_>, id: SocketId, now: Time) {
        self.rows[id].wake_senders(Wake::IfNeeded);
        self.wake_proxy(id, now);
        self.unblock_if_room(committed, id, now);
    }

    /// Repeats every signal, as the last daemon may have died between a change and the signal.
    pub(crate) fn wake_after_restart(&mut self, _: &Committed<'_>, id: SocketId) {
        let socket = &self.rows[id];
        // Write blockers went with the old doorbell.
        socket.page.unplugged.store(socket.client.plug.load(SeqCst), SeqCst);
        socket.wake_readers(Wake::Always);
        socket.wake_senders(Wake::Always);
        socket.send_token(Wake::IfNeeded);
        self.poll_if_foreign(id);
    }

    /// Makes the descriptor readable if it should be and is not, as after a reader's death.
    pub(crate) fn repair_token(&self, _: &Committed<'_>, id: SocketId) {
        let socket = &self.rows[id];
        if socket.tokens().outstanding() == 0 && socket.is_readable() {
            socket.send_token(Wake::IfNeeded);
        }
    }

    #[inline]
    fn offer_token(&mut self, id: SocketId, now: Time) {
        let socket = &mut self.rows[id];
        if socket.service.is_some() {
            // Its thread only ever sleeps on the futex.
            return;
        }
        if socket.client.blocking_reader.load(Relaxed) == 0 {
            return socket.send_token(Wake::IfNeeded);
        }
        // The delay starts again whenever the reader has moved, so one that keeps up gets no token.
        let tail = socket.read_cursor().tail;
        if self.lists.deferred_tokens.add(id) || socket.signals.token_mark != tail {
            (socket.signals.token_due, socket.signals.token_mark) = (now + TOKEN_DELAY, tail);
        }
    }

    /// Sends the tokens that are due, and drops those that are not needed any more.
    pub(crate) fn flush_deferred_tokens(&mut self, _: &Committed<'_>, now: Time) {
        for _ in 0..self.lists.deferred_tokens.len() {
            let Some(id) = self.lists.deferred_tokens.pop() else { break };
            let socket = &self.rows[id];
            if socket.is_readable() && socket.signals.token_due <= now {
                socket.send_token(Wake::IfNeeded);
            } else if socket.is_readable() {
                self.lists.deferred_tokens.add(id);
            }
        }
    }

    /// Empties the doorbells that were rung, and sends the tokens that are due.
    #[inline]
    pub(crate) fn serve_doorbells(&mut self, committed: &Committed<'_>, now: Time) {
        for _ in 0..self.lists.rung.len() {
            let Some(id) = self.lists.rung.pop() else { break };
            self.read_doorbell(committed, id, now);
        }
        let oldest = self.lists.deferred_tokens.iter().next();
        if oldest.is_some_and(|id| self.rows[id].signals.token_due <= now) {
            self.flush_deferred_tokens(committed, now);
        }
    }

    /// Makes the descriptor writable again, if what it was blocked for has happened.
    #[inline]
    pub(crate) fn unblock_if_room(&mut self, committed: &Committed<'_>, id: SocketId, now: Time) {
        if self.rows[id].may_unblock() {
            self.read_doorbell(committed, id, now);
        }
    }

    /// Empties a doorbell of wake-ups and outdated write blockers, up to a blocker that must stay.
    pub(crate) fn read_doorbell(&mut self, _: &Committed<'_>, id: SocketId, now: Time) {
        for _ in 0..DATAGRAMS_PER_TURN {
            if !self.rows[id].take_datagram() {
                return;
            }
            // If epoll has not reported this one yet it never will, and the client rings only once.
            self.watch(id, now);
            self.note_ring(id);
        }
        self.lists.rung.add(id);
    }
}
