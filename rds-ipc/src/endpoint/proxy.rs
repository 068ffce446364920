//! The application's half of a socket in plain mode, which the daemon works for the client.
//!
//! Nothing else maps such a socket, so there are no locks, and the caller does all the waking.
//! What must outlast a crash is how far the client's frames and items had got. Each of the two
//! counts is stored together with a ring position, which shows whether the step that it counts was
//! completed.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use super::{Endpoint, Item, SendError};
use crate::shm::address::Target;
use crate::shm::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use crate::shm::{Head, ReadCursor, total_send_limit};

/// How far past a socket's total limit a proxy goes for messages that were already on their way.
const OVERDRAFT: u64 = 4 << 20;

/// Sends that have to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Blocked {
    /// Those to a port that is congested.
    Port(SocketAddr),
    /// Those to a host whose send buffer is full.
    Host(IpAddr),
    /// All, as the socket is at its total limit.
    Socket,
}

/// The low half of a count, and a ring position.
#[derive(Clone, Copy, Debug)]
struct Mark {
    count: u32,
    position: u32,
}

impl Mark {
    fn unpack(word: u64) -> Self {
        Self { count: (word >> 32) as u32, position: word as u32 }
    }

    fn pack(self) -> u64 {
        u64::from(self.count) << 32 | u64::from(self.position)
    }
}

/// A socket's queues, for the one task that uses them. After a call that changes them, use
/// [`Proxy::announce`].
#[derive(Debug)]
pub struct Proxy {
    endpoint: Endpoint,
    /// The end of what has been shown.
    shown: ReadCursor,
    /// The cursor after each item that has been shown and not consumed.
    unconsumed: VecDeque<ReadCursor>,
}

impl Proxy {
    /// Maps a socket's files, as they were made or as an earlier proxy left them.
    pub fn new(files: &[OwnedFd; 3]) -> io::Result<Self> {
        let endpoint = Endpoint::from_files(files, None)?;
        endpoint.undo_unpublished();
        let shown = ReadCursor::unpack(endpoint.client.read.load(Relaxed));
        Ok(Self { endpoint, shown, unconsumed: VecDeque::new() })
    }

    /// For the socket's options and sizes.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Whether the daemon has given up on the socket. Its queues are then gone.
    pub fn is_cut_off(&self) -> bool {
        self.endpoint.is_cut_off()
    }

    /// The longest message that it takes.
    pub fn max_message(&self) -> usize {
        self.endpoint.size_limit()
    }

    /// Calls `ring` if the daemon does not watch the socket.
    pub fn announce(&self, ring: impl FnOnce()) {
        self.endpoint.doorbell().notify(|| {
            ring();
            true
        });
    }

    /// What keeps a message for `to` out of a socket that keeps to its limits.
    pub fn obstacle(&self, to: SocketAddr) -> Option<Blocked> {
        [Blocked::Port(to), Blocked::Socket, Blocked::Host(to.ip())]
            .into_iter()
            .find(|&blocked| self.holds(blocked))
    }

    /// Whether those sends have to wait now. If so, the daemon signals when that may have changed.
    pub fn holds(&self, blocked: Blocked) -> bool {
        let Endpoint { client, daemon, table, .. } = &self.endpoint;
        let buffer = daemon.send_buffer().load(Relaxed);
        match blocked {
            Blocked::Port(to) => {
                let (to, clearings) = (Target::from(to), table.clearings().load(Acquire));
                let congested = table.is_congested(to.bits, to.port);
                if congested {
                    let slot = self.slot_for(to);
                    slot.inspect(|&slot| client.note_congested(slot, to.port));
                    client.congested_since.fetch_max(!clearings, SeqCst);
                }
                congested
            }
            Blocked::Host(ip) => {
                let slot = self.endpoint.find_slot(Target::from(SocketAddr::new(ip, 0)).bits);
                slot.is_some_and(|slot| daemon.outstanding_to(client, slot) >= buffer)
            }
            Blocked::Socket => daemon.outstanding(client) >= total_send_limit(buffer),
        }
    }

    /// Queues the message in the client's frame with this number, whatever the
    /// [obstacle](Proxy::obstacle). The caller has checked its route. It gives [`SendError::Full`]
    /// if there is no space, or the socket is far over its limit.
    pub fn push(&self, frame: u64, to: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        let (endpoint, len, limit) = (&self.endpoint, payload.len(), self.max_message());
        let Endpoint { client, daemon, .. } = endpoint;
        if len > limit {
            return Err(SendError::TooLarge { len, limit });
        }
        if self.is_cut_off() {
            return Err(SendError::CutOff);
        }
        let most = total_send_limit(daemon.send_buffer().load(Relaxed)) + OVERDRAFT;
        let slot = self.slot_for(Target::from(to));
        let slot = slot.filter(|_| daemon.outstanding(client) < most).ok_or(SendError::Full)?;
        let mark = Mark { count: (frame - 1) as u32, position: self.send_position() };
        client.frames_taken.store(mark.pack(), SeqCst);
        let parts = [IoSlice::new(payload)];
        let pushed = endpoint.push_with_terms(slot, to.port(), None, None, &parts, len);
        pushed.then_some(()).ok_or(SendError::Full)
    }

    /// The destination's slot, which it is given if it has none and one is free.
    fn slot_for(&self, to: Target) -> Option<usize> {
        self.endpoint.find_slot(to.bits).or_else(|| self.endpoint.add_destination(to.ip()))
    }

    fn send_position(&self) -> u32 {
        Head(self.endpoint.client.send_head.load(Acquire)).position()
    }

    /// How many of the client's frames have been dealt with, given that it knows of `confirmed`.
    pub fn frames_taken(&self, confirmed: u64) -> u64 {
        let mark = Mark::unpack(self.endpoint.client.frames_taken.load(Relaxed));
        // The head has moved if the next frame's message was published.
        let taken = mark.count.wrapping_add((mark.position != self.send_position()).into());
        // Frames that queued nothing leave no mark, so the client may know of more.
        let ahead = taken.wrapping_sub(confirmed as u32) as i32;
        confirmed.saturating_add(ahead.max(0) as u64)
    }

    /// Shows the next message or notice to `take`, and leaves it in the ring. `false` if there is
    /// none.
    pub fn show_next(&mut self, take: impl FnOnce(Item<'_>)) -> bool {
        if self.is_cut_off() {
            return false;
        }
        let head = Head(self.endpoint.daemon.receive_head().load(Acquire));
        while let Ok(Some((prefix, payload, next))) = self.endpoint.record_at(head, self.shown.tail)
        {
            self.shown = self.shown.past(next, payload.len());
            if let Some(item) = Item::decode(prefix, payload, 0) {
                take(item);
                self.unconsumed.push_back(self.shown);
                return true;
            }
        }
        // Records that are not items go without the client's word.
        self.consume(0);
        false
    }

    /// How many items have been shown and not consumed.
    pub fn unconsumed(&self) -> usize {
        self.unconsumed.len()
    }

    /// The ring space that they take.
    pub fn unconsumed_bytes(&self) -> usize {
        self.shown.tail.wrapping_sub(self.read_cursor().tail) as usize
    }

    /// The low half of the number of items that have ever been consumed.
    pub fn consumed(&self) -> u32 {
        self.read_mark().1.count
    }

    /// Removes the oldest `count` of the items that have been shown.
    ///
    /// # Panics
    /// If that is more than [`Proxy::unconsumed`].
    pub fn consume(&mut self, count: usize) {
        let last = self.unconsumed.drain(..count).next_back();
        let read = if self.unconsumed.is_empty() { Some(self.shown) } else { last };
        let Some(read) = read.filter(|&read| read != self.read_cursor()) else { return };
        let (client, (current, mark)) = (&self.endpoint.client, self.read_mark());
        let mark = Mark { count: mark.count.wrapping_add(count as u32), position: read.tail };
        client.items_read[1 - current].store(mark.pack(), SeqCst);
        client.read.store(read.pack(), SeqCst);
    }

    /// Whether the daemon waits for the ring to drain, and enough of it has.
    pub fn is_relieved(&self) -> bool {
        let daemon = &self.endpoint.daemon;
        daemon.congested().load(Relaxed) != 0 && daemon.is_relieved(self.read_cursor())
    }

    fn read_cursor(&self) -> ReadCursor {
        ReadCursor::unpack(self.endpoint.client.read.load(Relaxed))
    }

    /// The one of the two marks that goes with the read cursor, and its index.
    fn read_mark(&self) -> (usize, Mark) {
        let marks = self.endpoint.client.items_read.each_ref();
        let marks = marks.map(|word| Mark::unpack(word.load(Relaxed)));
        let index = usize::from(marks[0].position != self.read_cursor().tail);
        (index, marks[index])
    }
}
