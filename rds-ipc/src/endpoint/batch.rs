//! Sending and receiving many messages under one lock.
//!
//! These calls take only what is plain and possible at once, and have no errors. Whatever stops
//! them is left for the next ordinary call to wait for, or to report.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::push::{Charges, put};
use super::send::total_len;
use super::{Endpoint, Item, Message};
use crate::shm::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::shm::{Head, ReadCursor, charge};

/// The daemon sees nothing of a batch before its end, so one has at most this many bytes.
const MAX_BATCH: u64 = 64 << 10;

impl Endpoint {
    /// Queues some of the first `messages` for one destination, each gathered from its parts, and
    /// returns how many. If that is none, call [`Endpoint::send`] for the first.
    #[inline]
    pub fn send_batch<'m, M: AsRef<[IoSlice<'m>]>>(
        &self,
        socket: impl AsFd,
        to: Option<SocketAddr>,
        messages: impl Iterator<Item = M>,
    ) -> usize {
        let (mut count, mut charged) = (0, 0);
        let push = |slot, port| {
            (count, charged) = self.push_batch(slot, port, messages).unwrap_or_default();
            count > 0
        };
        let _ = self.attempt_with(socket.as_fd(), to.map(Into::into), 0, None, push);
        if count > 0 {
            self.yield_now_and_then(charged as usize);
        }
        count
    }

    /// Returns how many it has published, and their charges.
    #[inline]
    fn push_batch<'m, M: AsRef<[IoSlice<'m>]>>(
        &self,
        slot: usize,
        port: u16,
        messages: impl Iterator<Item = M>,
    ) -> Option<(usize, u64)> {
        let (head, tail) = self.send_cursors()?;
        let (prefix, limit) = (self.prefix((slot, port), None, None), self.size_limit());
        // The message that uses the room up also has to make the descriptor unwritable.
        let room = self.daemon.room(&self.client, slot).min(MAX_BATCH);
        let (mut next, mut count, mut charged) = (head, 0, 0);
        for message in messages {
            let (parts, len) = (message.as_ref(), total_len(message.as_ref()));
            if len > limit || charged + charge(len) >= room {
                break;
            }
            let size = prefix.bytes().len() + len;
            let Some(mut space) = self.reserve(next, tail, size) else { break };
            let mut body = space.body();
            put(&mut body, prefix.bytes());
            for part in parts {
                put(&mut body, part);
            }
            (next, count, charged) = (space.finish(size), count + 1, charged + charge(len));
        }
        (count > 0 && self.publish(head, next, Charges::of(slot, charged)))
            .then_some((count, charged))
    }

    /// Shows up to `most` waiting messages to `take`, and returns how many it took. One for which
    /// it returns false stays queued, and ends the batch, as anything but a plain message does.
    /// Other receivers on the socket wait meanwhile.
    #[inline]
    pub fn receive_batch(
        &self,
        socket: impl AsFd,
        most: usize,
        mut take: impl FnMut(Message<'_>) -> bool,
    ) -> usize {
        let Some(_guard) = self.client.receive_lock.lock() else { return 0 };
        let mut read = ReadCursor::unpack(self.client.read.load(Relaxed));
        // Acquires the daemon's release of the records before it.
        let (head, mut count) = (Head(self.daemon.receive_head().load(Acquire)), 0);
        while count < most
            && let Some((prefix, payload, next)) = self.plain_message(head, read)
            && let Some(Item::Message(message)) = Item::decode(prefix, payload, 0)
            && take(message)
        {
            (read, count) = (read.past(next, payload.len()), count + 1);
            self.client.read.store(read.pack(), Release);
            self.after_reading(&socket, head, read);
        }
        count
    }
}
