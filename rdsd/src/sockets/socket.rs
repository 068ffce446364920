//! One row of the table: a socket's two files, and the daemon's place in each.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::task::Waker;
use std::time::Duration;

use rds_ipc::control::{Refusal, mailbox};
use rds_ipc::shm::mailbox::Words;
use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{ClientPage, DaemonPage, Head, QueueFile, QueuePage, ReadCursor, Ring};
use rds_proto::Time;
use zerocopy::FromBytes;

use super::receive::{self, ReceiveQueue};
use super::send::SendQueue;
use super::service::Service;
use super::waits::Waits;
use crate::state::{Committed, StateFile, is_underused};
use crate::table::{ConnId, SocketId};

/// What is wrong with a client's shared memory, for the log.
pub(crate) type Fault = &'static str;

pub(crate) const DAMAGED: Fault = "its shared memory was truncated or overwritten";

/// What the daemon remembers of waking a socket's application, and of being woken by it.
#[derive(Debug, Default)]
pub(super) struct Signals {
    /// The doorbell, connected to the application's descriptor. `None` once the socket is closed.
    pub(super) bell: Option<OwnedFd>,
    /// Wakes the task that works its queues, in plain mode.
    pub(super) proxy: Option<Waker>,
    /// A write blocker waits at the doorbell.
    pub(super) blocked: bool,
    pub(super) active_at: Time,
    /// Sweeps since the last ring that found work for which the client should have rung.
    pub(super) missed_rings: u8,
    /// When a reader that blocks in `recv` gets a token after all,
    pub(super) token_due: Time,
    /// and how far it had read when that was set.
    pub(super) token_mark: u32,
}

#[derive(Debug)]
pub(crate) struct Socket {
    /// Names its files, and its segments in logs.
    pub(crate) number: u64,
    pub(crate) uid: u32,
    pub(crate) address: Option<SocketAddr>,
    /// What the application writes. None of it is trusted.
    pub(crate) client: StateFile<ClientPage>,
    /// What the daemon writes.
    pub(crate) page: StateFile<DaemonPage>,
    pub(crate) send: SendQueue,
    pub(crate) receive: ReceiveQueue,
    /// If it is a service socket.
    pub(crate) service: Option<Box<Service>>,
    /// Its service sockets: one for each process that uses operations on it.
    pub(crate) services: Vec<SocketId>,
    /// Its port is marked in the congestion map.
    pub(crate) congested: bool,
    /// A connection waits for it to be read: for a grant, or paused.
    pub(crate) awaited: bool,
    /// Why the daemon could not take its next message.
    pub(crate) stalled: Option<&'static str>,
    /// What held up its sends at the last look.
    pub(crate) waits: Waits,
    /// It is from before the host's last boot, so its deadlines have all passed.
    pub(crate) from_earlier_boot: bool,
    /// It has been used since the sweep last found no pages to give back.
    pub(crate) needs_sweep: bool,
    pub(super) signals: Signals,
    /// What its user's total includes for it.
    pub(super) counted_memory: u64,
    /// The two rings' positions at the last sweep.
    swept: (u32, u32),
}

/// A socket whose queues may be changed, because the next commit will store them.
#[derive(Debug)]
pub(crate) struct SocketEdit<'a> {
    pub(crate) number: u64,
    pub(crate) client: &'a StateFile<ClientPage>,
    pub(crate) page: &'a StateFile<DaemonPage>,
    pub(crate) send: &'a mut SendQueue,
    pub(crate) receive: &'a mut ReceiveQueue,
}

impl SocketEdit<'_> {
    /// With this much outstanding to one address, the socket asks for prompt acknowledgements.
    #[inline]
    pub(crate) fn urgent_at(&self) -> u64 {
        self.page.send_buffer.load(Relaxed) / 4
    }

    /// Whether the socket wants to hear of its messages that find no socket.
    #[inline]
    pub(crate) fn wants_reports(&self) -> bool {
        self.client.report_undelivered.load(Relaxed) != 0
    }
}

impl Socket {
    pub(super) fn new(client: StateFile<ClientPage>, page: StateFile<DaemonPage>) -> Self {
        Self {
            number: page.id().number,
            uid: page.uid.load(Relaxed),
            address: page.bound.get(),
            send: SendQueue::new(&page),
            receive: ReceiveQueue::new(&page),
            service: Service::of(&page),
            services: Vec::new(),
            congested: false,
            awaited: false,
            stalled: None,
            waits: Waits::default(),
            from_earlier_boot: false,
            needs_sweep: false,
            signals: Signals::default(),
            counted_memory: 0,
            swept: (0, 0),
            client,
            page,
        }
    }

    #[inline(always)]
    pub(super) fn edit(&mut self) -> SocketEdit<'_> {
        let Self { number, client, page, send, receive, .. } = self;
        SocketEdit { number: *number, client, page, send, receive }
    }

    pub(super) fn cookie(&self) -> u64 {
        self.page.cookie.load(Relaxed)
    }

    /// The process that made it.
    pub(crate) fn pid(&self) -> u32 {
        self.page.pid.load(Relaxed)
    }

    /// That process's name. If the daemon could not see the process, it is the client's own word.
    pub(crate) fn comm(&self) -> String {
        let seen = self.page.comm[0].load(Relaxed) != 0;
        let words = if seen { &self.page.comm } else { &self.client.comm };
        let bytes = words.each_ref().map(|word| word.load(Relaxed).to_ne_bytes());
        let name = bytes.as_flattened().split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(name).into()
    }

    /// The request in its mailbox and its ticket, unless that has been answered.
    pub(crate) fn request(&self) -> Option<(u64, Words)> {
        self.client.request.read().filter(|&(ticket, _)| !self.page.answer.answers(ticket))
    }

    pub(crate) fn answer(&self, _: &Committed<'_>, ticket: u64, outcome: Result<(), Refusal>) {
        let reserve = || self.page.reserve(self.page.range_of(&self.page.explanation));
        mailbox::answer(&self.page, ticket, outcome, reserve);
    }

    pub(crate) fn tos(&self) -> u8 {
        self.client.tos.load(Relaxed) as u8
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.signals.bell.is_some()
    }

    /// The host's uptime when it was found closed.
    pub(crate) fn closed_at(&self) -> Option<Duration> {
        Some(self.page.closed_at.load(Relaxed)).filter(|&at| at != 0).map(Duration::from_nanos)
    }

    #[inline]
    pub(crate) fn is_cut_off(&self) -> bool {
        self.page.cut_off.load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn send_head(&self) -> Head {
        // Acquires the client's release of the records before it.
        Head(self.client.send_head.load(Acquire))
    }

    #[inline]
    pub(crate) fn has_unsent(&self) -> bool {
        self.send_head().queued(self.send.tail) != 0 && !self.is_cut_off()
    }

    /// The connection that a slot's messages last went to, unless it names another address now.
    pub(crate) fn route(&self, slot: u16) -> Option<ConnId> {
        let route = self.send.slots.get(usize::from(slot))?.route?;
        let named = self.client.destinations.get(usize::from(slot))?.address.bits();
        (named == route.address).then_some(route.conn)
    }

    /// The addresses that it has sent to, as its client says.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = IpAddr> + '_ {
        let count = self.client.destination_count.load(Relaxed) as usize;
        self.client.destinations.iter().take(count).map(|destination| destination.address.get())
    }

    #[inline]
    pub(crate) fn read_cursor(&self) -> ReadCursor {
        if self.service.is_some() {
            return ReadCursor::unpack(self.page.retired.load(Relaxed));
        }
        // Acquires the client's release of the space before it.
        ReadCursor::unpack(self.client.read.load(Acquire))
    }

    /// Whether a `recv` would return at once.
    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        self.receive.visible().head.queued(self.read_cursor().tail) != 0
            || self.client.cookies_waiting() != 0
            || self.client.congestion_cleared.load(Relaxed) != 0
    }

    /// The prefix and payload size of each unread message, as far as the client's cursor is sane.
    pub(crate) fn unread(&self) -> impl Iterator<Item = (Incoming, usize)> + '_ {
        let mut at = self.read_cursor().tail;
        let records = std::iter::from_fn(move || {
            let record = self.page.ring().peek(self.receive.head, at).ok()??;
            let mut prefix = [0; receive::PREFIX];
            let len = record.size().checked_sub(prefix.len())?;
            record.copy_to(0, &mut prefix);
            at = record.next;
            Some((Incoming::read_from_bytes(&prefix).ok()?, len))
        });
        records.filter(|(prefix, _)| prefix.kind == Incoming::MESSAGE)
    }

    /// What no working client could have done to its memory, if anything.
    pub(crate) fn fault(&self) -> Option<Fault> {
        let tail = self.read_cursor().tail;
        if !(self.client.is_intact() && self.page.is_intact()) {
            Some(DAMAGED)
        } else if self.page.ring().peek(self.receive.head, tail).is_err() {
            Some("its read position is out of range")
        } else {
            None
        }
    }

    /// Pages that the receive ring holds beyond those of an idle socket, at most, and any bounce
    /// regions.
    #[inline]
    pub(super) fn receive_memory(&self) -> u64 {
        let bounces = self.service.as_ref().map_or(0, |service| service.bounce_bytes);
        self.page.size().saturating_sub(DaemonPage::IDLE_LEN) as u64 + bounces
    }

    pub(super) fn trim(&mut self, committed: &Committed<'_>) {
        let (send, receive) = (self.send_head(), self.receive.head);
        let before = std::mem::replace(&mut self.swept, (send.position(), receive.position()));
        if is_underused(receive, self.read_cursor().tail, before.1) && self.receive.gates.is_empty()
        {
            self.trim_receive_ring(committed);
        } else if receive.order() == 0 && self.page.size() > DaemonPage::IDLE_LEN {
            // It grew for a message that never came whole.
            self.page.shrink_ring();
        }
        // The client must not write while pages go, so the daemon first marks the head.
        let head = &self.client.send_head;
        let marked = send.is_trimming()
            || (is_underused(send, self.send.tail, before.0) || self.has_stray_pages(send))
                && !send.is_pinned()
                && head.compare_exchange(send.0, send.trimming().0, SeqCst, Relaxed).is_ok();
        if marked {
            self.client.discard_from(ClientPage::IDLE_LEN);
            head.store(self.client.ring().trimmed(send).0, SeqCst);
        }
        self.needs_sweep = self.send_head().order() > 0 || self.receive.head.order() > 0;
    }

    /// Whether the send ring is empty, and its file has pages that no message needed. A program
    /// gives it those by locking or reading all its memory, as `mlockall` and memory checkers do.
    fn has_stray_pages(&self, send: Head) -> bool {
        /// Room for rounding up to huge pages.
        const SLACK: usize = 4 << 20;
        let rings = Ring::span(send.order().min(ClientPage::MAX_ORDER)).end;
        send.queued(self.send.tail) == 0
            && self.client.allocated() > ClientPage::RING_OFFSET + rings + SLACK
    }

    /// Whatever is unread is lost.
    pub(super) fn trim_receive_ring(&mut self, _: &Committed<'_>) {
        self.receive.shrink(&self.page);
    }
}
