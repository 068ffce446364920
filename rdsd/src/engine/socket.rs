//! The daemon's half of one socket: its two files, its cursors and its doorbell.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::signal::{self, Doorbell, Progress, Tokens};
use rds_ipc::shm::{ClientPage, DaemonPage, Head, QueueFile, QueuePage, ReadCursor, Ring};
use rds_proto::Time;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::futex;
use zerocopy::{FromBytes, IntoBytes};

use super::landing::Landing;
use crate::state::{Folder, Kind, StateFile, Transaction};

pub(super) const DAMAGED: &str = "its shared memory was truncated or overwritten";

/// One of the client's destinations.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slot {
    /// The address that the client last named, and the connection to it.
    pub(super) route: Option<(u128, usize)>,
    /// The value of [`Socket::copies`] when the route was last found to match the client's address.
    pub(super) compared: u64,
    /// Charges in logs.
    pub(super) outstanding: u64,
    /// Charges to add to the client's credit at the next commit.
    pub(super) credit: u64,
}

#[derive(Debug)]
pub(super) struct Socket {
    pub(super) number: u64,
    pub(super) uid: u32,
    pub(super) cookie: u64,
    /// A message that is arriving in the receive ring. Evict it before using the ring.
    pub(super) landing: Option<Landing>,
    /// How many times its send ring has been copied from.
    pub(super) copies: u64,
    pub(super) client: StateFile<ClientPage>,
    pub(super) page: StateFile<DaemonPage>,
    /// Connected to the application's descriptor. `None` once the socket is closed.
    pub(super) bell: Option<OwnedFd>,
    pub(super) address: Option<SocketAddr>,
    pub(super) slots: Vec<Slot>,

    // Staged values of the daemon's page.
    pub(super) send_tail: u32,
    pub(super) taken: u64,
    pub(super) released: u64,
    pub(super) receive_head: Head,
    pub(super) delivered: u64,
    pub(super) credited: Vec<u16>,

    /// The next commit gives the reader something new.
    pub(super) arrived: bool,
    /// The next commit may let a refused send through.
    pub(super) made_room: bool,
    pub(super) congested: bool,
    /// It holds too much, and its port is marked at this time unless it has been read by then.
    pub(super) mark_due: Option<Time>,
    /// A connection waits for this socket to be read.
    pub(super) awaited: bool,
    /// A plug waits at the doorbell.
    pub(super) plugged: bool,
    /// It has been used since the sweep last found nothing to give back.
    pub(super) untidy: bool,
    pub(super) active_at: Time,
    pub(super) token_due: Time,
    /// Where the reader was when `token_due` was set.
    pub(super) token_mark: u32,
    /// The two rings' positions at the last sweep.
    pub(super) swept: (u32, u32),
}

impl Socket {
    pub(super) fn new(client: StateFile<ClientPage>, page: StateFile<DaemonPage>) -> Self {
        Self {
            number: page.id().number,
            uid: page.uid.load(Relaxed),
            cookie: page.cookie.load(Relaxed),
            landing: None,
            copies: 0,
            bell: None,
            address: page.bound.get(),
            slots: Vec::new(),
            send_tail: page.send_tail.load(Relaxed) as u32,
            taken: page.taken.load(Relaxed),
            released: page.released.load(Relaxed),
            receive_head: Head(page.receive_head.load(Relaxed)),
            delivered: page.delivered.load(Relaxed),
            credited: Vec::new(),
            arrived: false,
            made_room: false,
            congested: false,
            mark_due: None,
            awaited: false,
            plugged: false,
            untidy: false,
            active_at: Time::default(),
            token_due: Time::default(),
            token_mark: 0,
            swept: (0, 0),
            client,
            page,
        }
    }

    /// A client file is sparse and has its full length, so that the client can grow its own ring.
    pub(super) fn create_client_file(
        folder: &Folder,
        number: u64,
    ) -> io::Result<StateFile<ClientPage>> {
        let idle = StateFile::<ClientPage>::IDLE;
        StateFile::create(folder, Kind::Client.of(number), ClientPage::FILE_LEN, &idle, |_| ())
    }

    /// Makes the doorbell. `ECONNREFUSED` or `ENOENT` if the application's descriptor is gone.
    pub(super) fn connect_bell(&mut self, descriptor: &SocketAddrUnix) -> Result<(), Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let bell = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        // Connected first, so that there is no moment at which others can send to it.
        net::connect(&bell, descriptor)?;
        let name = fastrand::u64(..);
        net::bind(&bell, &signal::doorbell_address(name)?)?;
        self.page.doorbell.store(name, SeqCst);
        self.bell = Some(bell);
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        self.bell.is_some()
    }

    #[inline]
    pub(super) fn is_cut_off(&self) -> bool {
        self.page.cut_off.load(Relaxed) != 0
    }

    /// Charges in logs.
    #[inline]
    pub(super) fn outstanding(&self) -> u64 {
        self.taken.wrapping_sub(self.released)
    }

    #[inline]
    pub(super) fn send_head(&self) -> Head {
        // Acquires the client's release of the records before it.
        Head(self.client.send_head.load(Acquire))
    }

    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        self.send_head().queued(self.send_tail) != 0 && !self.is_cut_off()
    }

    #[inline]
    pub(super) fn read_cursor(&self) -> ReadCursor {
        // Acquires the client's release of the space before it.
        ReadCursor::unpack(self.client.read.load(Acquire))
    }

    /// What no working client could have done to its memory, if anything.
    pub(super) fn fault(&self) -> Option<&'static str> {
        let tail = self.read_cursor().tail;
        if !(self.client.is_intact() && self.page.is_intact()) {
            Some(DAMAGED)
        } else if self.page.ring().peek(self.receive_head, tail).is_err() {
            Some("its read position is out of range")
        } else {
            None
        }
    }

    /// Pages that the receive ring holds beyond those of an idle socket, at most.
    pub(super) fn receive_memory(&self) -> u64 {
        self.page.size().saturating_sub(DaemonPage::IDLE_LEN) as u64
    }

    /// The slot, with its word in the daemon's page made safe to write.
    #[inline]
    pub(super) fn slot(&mut self, slot: usize) -> Option<&mut Slot> {
        if slot >= self.slots.len() {
            let end = self.page.offset_of(self.page.released_by_slot.get(slot)?) + 8;
            if end > 4096 && !self.page.reserve(4096..end) {
                return None;
            }
            self.slots.resize(slot + 1, Slot::default());
        }
        self.slots.get_mut(slot)
    }

    /// The connection that a slot's messages last went to, unless it names another address now.
    pub(super) fn route(&self, slot: u16) -> Option<usize> {
        let (address, conn) = self.slots.get(usize::from(slot))?.route?;
        (self.client.destinations.get(usize::from(slot))?.address.bits() == address).then_some(conn)
    }

    /// With this much outstanding to one address, it asks for prompt acknowledgements.
    #[inline]
    pub(super) fn hurry(&self) -> u64 {
        self.page.send_buffer.load(Relaxed) / 4
    }

    /// Stages the return of `charge` to the client. Returns whether that takes one more word.
    #[inline]
    pub(super) fn credit(&mut self, slot: u16, charge: u64) -> bool {
        (self.released, self.made_room) = (self.released.wrapping_add(charge), true);
        let Some(entry) = self.slots.get_mut(usize::from(slot)) else { return false };
        let first = entry.credit == 0;
        entry.outstanding = entry.outstanding.saturating_sub(charge);
        entry.credit += charge;
        if first {
            self.credited.push(slot);
        }
        first
    }

    /// Stages a record in the receive ring. `false` if the ring cannot grow.
    #[inline(always)]
    pub(super) fn push(&mut self, tail: u32, prefix: &Incoming, payload: &[u8]) -> bool {
        const PREFIX: usize = size_of::<Incoming>();
        let (page, len) = (&self.page, PREFIX + payload.len());
        let grow = |span| page.grow_ring(span, self.receive_head.queued(tail) == 0);
        let Some(mut space) = page.ring().reserve(self.receive_head, tail, len, grow) else {
            return false;
        };
        space.prefetch(1024);
        let (front, rest) = space.body().split_at_mut(PREFIX);
        front.copy_from_slice(prefix.as_bytes());
        rest.copy_from_slice(payload);
        let head = space.finish(len);
        self.publish(head, payload.len());
        true
    }

    /// Stages the head after a record with this much payload.
    #[inline(always)]
    pub(super) fn publish(&mut self, head: Head, payload: usize) {
        debug_assert!(self.landing.is_none());
        self.receive_head = head;
        self.delivered = self.delivered.wrapping_add(payload as u64);
        self.arrived = true;
    }

    /// The prefix and payload size of each unread message, as far as the client's cursor is sane.
    pub(super) fn unread(&self) -> impl Iterator<Item = (Incoming, usize)> + '_ {
        let mut at = self.read_cursor().tail;
        let records = std::iter::from_fn(move || {
            let record = self.page.ring().peek(self.receive_head, at).ok()??;
            let mut prefix = [0; size_of::<Incoming>()];
            let len = record.size().checked_sub(prefix.len())?;
            record.copy_to(0, &mut prefix);
            at = record.next;
            Some((Incoming::read_from_bytes(&prefix).ok()?, len))
        });
        records.filter(|(prefix, _)| prefix.kind == Incoming::MESSAGE)
    }

    #[inline]
    pub(super) fn stage<'a>(&'a self, transaction: &mut Transaction<'a>) {
        let page = &self.page;
        transaction.set(page, &page.send_tail, self.send_tail.into());
        transaction.set(page, &page.taken, self.taken);
        for &slot in &self.credited {
            let word = &page.released_by_slot[usize::from(slot)];
            let credit = self.slots[usize::from(slot)].credit;
            transaction.set(page, word, word.load(Relaxed).wrapping_add(credit));
        }
        transaction.set(page, &page.released, self.released);
        transaction.set(page, &page.delivered, self.delivered);
        transaction.set(page, &page.receive_head, self.receive_head.0);
    }

    #[inline]
    pub(super) fn doorbell(&self) -> Doorbell<'_> {
        Doorbell { parked: &self.page.parked, rung: &self.client.rung }
    }

    #[inline]
    pub(super) fn tokens(&self) -> Tokens<'_> {
        Tokens { sent: &self.page.tokens_sent, taken: &self.client.tokens_taken }
    }

    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        self.receive_head.queued(self.read_cursor().tail) != 0
            || self.client.congestion_cleared.load(Relaxed) != 0
    }

    /// Makes the descriptor readable: if there is something to read, or `regardless`.
    pub(super) fn send_token(&self, regardless: bool) {
        let Some(bell) = &self.bell else { return };
        let send = || net::send(bell, &[], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok();
        self.tokens().offer(|| regardless || self.is_readable(), send);
    }

    #[inline]
    pub(super) fn wake_readers(&self, regardless: bool) {
        wake(
            Progress { count: &self.page.receive_progress, sleeper: &self.client.receive_sleeper },
            regardless,
        );
    }

    #[inline]
    pub(super) fn wake_senders(&self, regardless: bool) {
        wake(
            Progress { count: &self.page.send_progress, sleeper: &self.client.send_sleeper },
            regardless,
        );
    }

    /// Makes every call of the application fail from now on, and wakes those that wait.
    pub(super) fn abort(&self) {
        self.page.cut_off.store(1, SeqCst);
        self.wake_readers(true);
        self.wake_senders(true);
        self.send_token(true);
    }

    /// Gives back the pages of rings that are empty and have hardly been used since the last call.
    pub(super) fn trim(&mut self) {
        let (send, receive) = (self.send_head(), self.receive_head);
        let before = std::mem::replace(&mut self.swept, (send.position(), receive.position()));
        if is_spare(receive, self.read_cursor().tail, before.1) {
            self.trim_receive_ring();
        } else if receive.order() == 0 && self.receive_memory() > 0 {
            // It grew for a message that never came whole.
            self.page.shrink_ring();
        }
        let head = &self.client.send_head;
        let claimed = send.is_trimming()
            || is_spare(send, self.send_tail, before.0)
                && head.compare_exchange(send.0, send.trimming().0, SeqCst, Relaxed).is_ok();
        if claimed {
            self.client.discard_from(ClientPage::IDLE_LEN);
            head.store(self.client.ring().trimmed(send).0, SeqCst);
        }
    }

    /// Whatever is unread is lost.
    pub(super) fn trim_receive_ring(&mut self) {
        self.receive_head = self.page.ring().trimmed(self.receive_head);
        self.page.receive_head.store(self.receive_head.0, SeqCst);
        self.page.shrink_ring();
    }
}

/// Whether a ring is empty, larger than the smallest, and moved little since it was at `before`.
pub(super) fn is_spare(head: Head, tail: u32, before: u32) -> bool {
    let size = Ring::span(head.order().min(DaemonPage::MAX_ORDER)).len();
    head.order() > 0 && head.queued(tail) == 0 && (head.queued(before) as usize) < size / 4
}

#[inline]
fn wake(progress: Progress<'_>, regardless: bool) {
    if progress.advance() || regardless {
        let _ = futex::wake(progress.count, futex::Flags::empty(), i32::MAX as u32);
    }
}
