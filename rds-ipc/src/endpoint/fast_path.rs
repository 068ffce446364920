//! The usual send and the usual receive, with nothing to wait for and nothing to report.
//!
//! Only these hold a lock [briefly](crate::shm::RobustMutex), and so run no code of their caller's.
//! Whatever they decline is left to the general calls, which begin afresh.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use rds_proto::wire::MAX_PAYLOAD;
use zerocopy::IntoBytes;

use super::Endpoint;
use super::push::{Charges, put};
use super::receive::Parts;
use crate::shm::address::{self, Target};
use crate::shm::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::shm::record::{Incoming, Outgoing};
use crate::shm::{
    Head, ReadCursor, charge, copy_slice, copy_to_uninit, prefetch, total_send_limit,
};

impl Endpoint {
    /// Queues a message of `len` bytes for an address that the socket has sent to before.
    #[inline(always)]
    pub(super) fn send_at_once(
        &self,
        socket: &impl AsFd,
        to: Option<Target>,
        parts: &[IoSlice<'_>],
        len: usize,
    ) -> Option<()> {
        let client = &*self.client;
        // A thread that goes round many sockets misses the TLB for each of their pages. This way
        // those misses overlap, instead of following the lock.
        prefetch::for_writing(self.next_record.load(Relaxed));
        prefetch::for_reading(self.table.clearings());
        if len > MAX_PAYLOAD
            || client.expiry.load(Relaxed) != 0
            || self.is_cut_off()
            || self.services.has_bounce_regions()
        {
            return None;
        }
        let guard = client.send_lock.lock_briefly()?;
        if guard.inherited {
            self.undo_unpublished();
        }
        let to = to.or_else(|| client.peer.target())?;
        let slot = self.find_slot(to.bits)?;
        if self.table.is_congested(to.bits, to.port) || !self.leaves_room(slot, charge(len)) {
            return None;
        }
        let ((head, tail), size) = (self.send_cursors()?, size_of::<Outgoing>() + len);
        let mut space = self.reserve(head, tail, size)?;
        let (prefix, mut body) = space.body().split_at_mut(size_of::<Outgoing>());
        prefix.copy_from_slice(Outgoing::new(to.port, slot as u16).as_bytes());
        for part in parts {
            put(&mut body, part);
        }
        self.next_record.store(body.as_mut_ptr(), Relaxed);
        self.publish(head, space.finish(size), Charges::of(slot, charge(len))).then_some(())?;
        drop(guard);
        self.announce_sent(socket);
        Some(())
    }

    /// Whether a slot has room for more than this charge.
    #[inline(always)]
    fn leaves_room(&self, slot: usize, charge: u64) -> bool {
        // One address never has more outstanding than all of them, so that total usually settles it.
        let least = self.daemon.send_buffer().load(Relaxed).min(total_send_limit(0));
        self.daemon.outstanding(&self.client) + charge < least
            || self.daemon.room(&self.client, slot) > charge
    }

    /// Takes the next message if it is there, has no cookie, and nothing else comes before it. Copies
    /// what fits in `buffer`, and returns the whole length and the sender. After `None`, call
    /// [`Endpoint::receive_item`].
    #[inline(always)]
    pub fn receive_at_once(
        &self,
        socket: &impl AsFd,
        buffer: &mut [u8],
    ) -> Option<(usize, SocketAddr)> {
        self.take_at_once(
            socket,
            #[inline(always)]
            |payload| {
                let len = payload.len().min(buffer.len());
                copy_slice(&payload[..len], &mut buffer[..len]);
            },
        )
    }

    /// The same, for a buffer that need not be initialised.
    #[inline(always)]
    pub fn receive_at_once_uninit(
        &self,
        socket: &impl AsFd,
        buffer: &mut [MaybeUninit<u8>],
    ) -> Option<(usize, SocketAddr)> {
        self.take_at_once(
            socket,
            #[inline(always)]
            |payload| copy_to_uninit(payload, buffer),
        )
    }

    #[inline(always)]
    fn take_at_once(
        &self,
        socket: &impl AsFd,
        copy: impl FnOnce(&[u8]),
    ) -> Option<(usize, SocketAddr)> {
        let client = &*self.client;
        let _guard = client.receive_lock.lock_briefly()?;
        let read = ReadCursor::unpack(client.read.load(Relaxed));
        // Acquires the daemon's release of the records before it.
        let head = Head(self.daemon.receive_head().load(Acquire));
        let (prefix, payload, next) = self.plain_message(head, read)?;
        copy(payload);
        let (from, port, read) =
            (prefix.address, prefix.port.get(), read.past(next, payload.len()));
        client.read.store(read.pack(), Release);
        self.after_reading(socket, head, read);
        Some((payload.len(), SocketAddr::new(address::from_bytes(from), port)))
    }

    /// The next item, if it is just a message. The caller holds the receive lock.
    #[inline(always)]
    pub(super) fn plain_message(&self, head: Head, read: ReadCursor) -> Option<Parts<'_>> {
        if self.has_used_operations() || self.client.congestion_cleared.load(Relaxed) != 0 {
            return None;
        }
        self.record_at(head, read.tail)
            .ok()?
            .filter(|(prefix, ..)| prefix.kind == Incoming::MESSAGE)
    }
}
