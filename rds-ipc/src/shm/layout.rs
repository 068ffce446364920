//! The two files of a socket.
//!
//! ```text
//! client file   0: ClientPage, with its table of destinations    128 KiB: send ring
//! daemon file   0: DaemonPage, with its table of credits          64 KiB: receive ring
//! ```
//!
//! Both are sparse: an idle socket has two pages of each. Words that change with every message or
//! batch have a cache line to themselves. The layout is part of the compatibility promise: spare
//! words read as zero and can be given a meaning, and anything else needs a new
//! [`LAYOUT`](super::LAYOUT).

#![allow(unsafe_code)]

use std::ops::Range;

use rds_proto::TransportKind;

use super::address::{SharedAddr, SharedIp};
use super::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};
use super::mailbox::{AnswerSlot, Explanation, RequestSlot};
use super::{Head, Page, Preamble, QueuePage, RingStarts, RobustMutex};

/// How many addresses one socket can have unacknowledged messages for.
pub const MAX_DESTINATIONS: usize = 4096;

/// How many of its owner's groups fit in a socket's first page.
const FIRST_GROUPS: usize = 25;

/// What a message counts for against a send buffer. Empty ones take memory too.
#[inline]
pub fn charge(payload: usize) -> u64 {
    payload.max(32) as u64
}

/// What a socket may have unacknowledged over all destinations.
#[inline]
pub fn total_send_limit(send_buffer: u64) -> u64 {
    send_buffer.saturating_mul(32).clamp(16 << 20, 256 << 20)
}

/// Starts a new cache line.
#[derive(Debug)]
#[repr(C, align(64))]
struct Line;

/// An address that the socket sends to.
#[derive(Debug)]
#[repr(C)]
pub struct Destination {
    /// It changes only while nothing is outstanding.
    pub address: SharedIp,
    /// The charges ever sent through this slot.
    pub sent: AtomicU64,
}

/// How far the application has read: a ring position, and the payload bytes before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadCursor {
    /// The receive ring's tail.
    pub tail: u32,
    /// Wraps, like [`DaemonPage::delivered`].
    pub payload: u32,
}

impl ReadCursor {
    /// From [`ClientPage::read`].
    #[inline]
    pub fn unpack(word: u64) -> Self {
        Self { tail: word as u32, payload: (word >> 32) as u32 }
    }

    /// The cursor after a record that ends at `tail` and has this much payload.
    #[inline(always)]
    pub(crate) fn past(self, tail: u32, payload: usize) -> Self {
        Self { tail, payload: self.payload.wrapping_add(payload as u32) }
    }

    /// For [`ClientPage::read`].
    #[inline]
    pub fn pack(self) -> u64 {
        u64::from(self.tail) | u64::from(self.payload) << 32
    }
}

/// What the application writes. The daemon trusts none of it.
#[derive(Debug)]
#[repr(C)]
pub struct ClientPage {
    preamble: Preamble,
    /// The default destination. Guarded by `send_lock`.
    pub peer: SharedAddr,
    /// Nanoseconds, or zero for none.
    pub send_timeout: AtomicU64,
    /// Nanoseconds, or zero for none.
    pub receive_timeout: AtomicU64,
    /// The type of service, which selects the lane.
    pub tos: AtomicU32,
    /// Nonzero to be told of messages that found no socket.
    pub report_undelivered: AtomicU32,
    /// Nonzero to have the end of congestion reported through `congestion_cleared`.
    pub monitor_congestion: AtomicU32,
    /// Slots of `destinations` in use.
    pub destination_count: AtomicU32,
    /// For the client library's own options, which must follow the socket across `exec`.
    pub options: [AtomicU64; 7],

    _signals: Line,
    /// Requests that wait for the daemon: see [`ClientPage::CLOSING`].
    pub attention: AtomicU32,
    /// The value of [`DaemonPage::parked`] that the doorbell was last rung for.
    pub rung: AtomicU32,
    /// Set by a thread about to sleep on [`DaemonPage::send_progress`].
    pub send_sleeper: AtomicU32,
    /// Set by a thread about to sleep on [`DaemonPage::receive_progress`].
    pub receive_sleeper: AtomicU32,
    /// Nonzero while the application waits inside `recv` rather than on the descriptor.
    pub blocking_reader: AtomicU32,
    /// [Tokens](super::signal::Tokens) drained from the descriptor.
    pub tokens_taken: AtomicU32,
    /// The number of the latest write blocker: see [`PLUG_LEN`](super::signal::PLUG_LEN).
    pub plug: AtomicU32,
    /// The slot that must have room before the daemon removes the write blocker.
    pub plug_slot: AtomicU32,
    /// If nonzero, the write blocker stays until `send_progress` differs from the low half of this.
    pub plug_progress: AtomicU64,
    /// Bit `slot % 64` for each slot refused since a write blocker was last removed.
    pub refused_slots: AtomicU64,
    /// The congestion table's `clearings` when a send was refused, inverted, so that the maximum is
    /// the earliest refusal and zero is none.
    pub congested_since: AtomicU64,
    /// Bit `port % 64` for each port that refused a send that would not wait.
    pub congested_ports: AtomicU64,
    /// The bits of `congested_ports` that have cleared since, for a monitoring socket.
    pub congestion_cleared: AtomicU64,
    /// Nonzero while the descriptor is readable only to signal the end of congestion.
    pub hinted: AtomicU32,

    _sender: Line,
    /// Held while sending.
    pub send_lock: RobustMutex,
    /// The total [`charge`] of all messages ever sent.
    pub sent: AtomicU64,
    /// The slot, old head, old slot total and old `sent` of the send in progress, which let the
    /// next holder of the lock repair the totals if this one dies.
    pub undo: [AtomicU64; 4],

    _head: Line,
    /// The send ring's [`Head`].
    pub send_head: AtomicU64,
    /// The send ring's table.
    pub send_starts: RingStarts,
    /// Held while receiving.
    pub receive_lock: RobustMutex,
    _read: Line,
    /// A [`ReadCursor`].
    pub read: AtomicU64,
    _spare: Line,
    /// Milliseconds within which a message must be written to its peer, or zero for no limit.
    pub expiry: AtomicU32,
    /// Nonzero to be told when a peer goes down, comes back or loses its state.
    pub watch_peers: AtomicU32,
    /// Zero until the socket starts an operation. Then bit 32, and the position in the receive ring
    /// before which every status has been taken. Guarded by `receive_lock`.
    pub status_cursor: AtomicU64,
    /// How many of `zero_copy_cookies` have ever been added. Guarded by `send_lock`.
    pub cookies_added: AtomicU32,
    /// How many have been taken. Guarded by `receive_lock`.
    pub cookies_taken: AtomicU32,
    /// In a [service socket](super::service): the serial number of the latest job that was begun.
    pub started: AtomicU64,
    /// Congested ports that have refused a send, for the daemon to take and show in its report:
    /// see [`ClientPage::note_congested`].
    refused_by: [AtomicU32; 8],
    spare: [AtomicU64; 12],
    /// In plain mode: how many frames came before the latest message that was tried, in the high
    /// half, and where the send ring's head then was.
    pub frames_taken: AtomicU64,
    /// In plain mode: how many items lie before a position in the receive ring, in the high half,
    /// and that position. One of the two has the position of `read`.
    pub items_read: [AtomicU64; 2],
    /// The name of the program that made the socket, by its own account.
    pub comm: [AtomicU64; 2],
    /// What the application asks of the daemon.
    pub request: RequestSlot,

    /// Where messages go.
    pub destinations: [Destination; MAX_DESTINATIONS],
    /// By a hash of an address, the slot where it was last found.
    pub slot_hints: [AtomicU16; MAX_DESTINATIONS],
    /// A circular queue of the cookies of zero-copy sends, which the application has yet to take.
    pub zero_copy_cookies: [AtomicU32; ClientPage::MAX_ZERO_COPY_COOKIES],
}

impl ClientPage {
    /// In `attention`: a descriptor is about to be closed, and it may be the last.
    pub const CLOSING: u32 = 1;
    /// In `attention`: the descriptor should be readable and has no token.
    pub const TOKEN: u32 = 2;
    /// In `attention`: a request has been posted.
    pub const REQUEST: u32 = 1 << 8;

    /// Notes that a congested port, at the address in `slot`, has refused a send. If too many
    /// others are noted that the daemon has not taken yet, it replaces one. Hold `send_lock`.
    pub fn note_congested(&self, slot: usize, port: u16) {
        let (places, note) = (&self.refused_by, (slot as u32 + 1) << 16 | u32::from(port));
        let holding = |word| places.iter().find(|place| place.load(Ordering::Relaxed) == word);
        let any = &places[(slot + usize::from(port)) % places.len()];
        holding(note).or_else(|| holding(0)).unwrap_or(any).store(note, Ordering::Release);
    }

    /// Takes the slots and ports that were noted. The first release's library notes none.
    pub fn take_congested(&self) -> impl Iterator<Item = (usize, u16)> {
        let used = self.refused_by.iter().filter(|place| place.load(Ordering::Relaxed) != 0);
        let words = used.map(|place| place.swap(0, Ordering::Acquire));
        words.filter_map(|word| Some((((word >> 16) as usize).checked_sub(1)?, word as u16)))
    }

    /// How many cookies of zero-copy sends may wait to be taken.
    pub const MAX_ZERO_COPY_COOKIES: usize = 4096;

    /// How many do.
    #[inline]
    pub fn cookies_waiting(&self) -> usize {
        let taken = self.cookies_taken.load(Ordering::Acquire);
        self.cookies_added.load(Ordering::Acquire).wrapping_sub(taken) as usize
    }
}

// SAFETY: `repr(C)`, a preamble first, and only atomics and mutexes; `ring` asserts the size.
unsafe impl Page for ClientPage {
    const MAGIC: [u8; 8] = *b"rdsd-tx\0";
    const MAPPED: usize = Self::FILE_LEN;
}

impl QueuePage for ClientPage {
    const RING_OFFSET: usize = 128 << 10;
    const MAX_ORDER: u8 = 11;

    #[inline]
    fn starts(&self) -> &RingStarts {
        &self.send_starts
    }
}

/// What the daemon writes and the application reads.
#[derive(Debug)]
#[repr(C)]
pub struct DaemonPage {
    preamble: Preamble,
    /// The socket's address.
    pub bound: SharedAddr,
    /// The transport that serves it, by [`DaemonPage::set_transport`].
    transport: AtomicU64,
    /// Unacknowledged bytes allowed for each destination.
    pub send_buffer: AtomicU64,
    /// Unread bytes above which the port is congested.
    pub receive_buffer: AtomicU64,
    /// Names the doorbell: see [`signal::doorbell_address`](super::signal::doorbell_address).
    pub doorbell: AtomicU64,
    /// Nonzero once the daemon has given up on this client.
    pub cut_off: AtomicU64,
    /// Nonzero once the last descriptor is closed: the monotonic clock's nanoseconds then.
    pub closed_at: AtomicU64,
    /// `SO_COOKIE` of the application's descriptor.
    pub cookie: AtomicU64,
    /// Its inode.
    pub inode: AtomicU64,
    /// The user that made the socket.
    pub uid: AtomicU32,
    /// The process that made it.
    pub pid: AtomicU32,
    /// That process's name.
    pub comm: [AtomicU64; 2],

    _signals: Line,
    /// Odd while the daemon does not watch this socket, so that work needs the doorbell.
    pub parked: AtomicU32,
    /// Tokens sent to the descriptor, or about to be.
    pub tokens_sent: AtomicU32,
    /// The number of the latest write blocker that the daemon has removed.
    pub unplugged: AtomicU32,
    /// Nonzero while the daemon waits for the receive ring to drain.
    pub congested: AtomicU32,

    _send: Line,
    /// The send ring's tail.
    pub send_tail: AtomicU64,
    /// The charges ever taken from the send ring.
    pub taken: AtomicU64,
    _credit: Line,
    /// The charges ever acknowledged or discarded.
    pub released: AtomicU64,
    /// A futex that changes whenever a refused send might now succeed.
    pub send_progress: AtomicU32,

    _receive: Line,
    /// The receive ring's [`Head`].
    pub receive_head: AtomicU64,
    /// Payload bytes ever delivered. Only the low half counts.
    pub delivered: AtomicU64,
    /// A futex that changes whenever there may be more to receive.
    pub receive_progress: AtomicU32,
    /// The receive ring's table.
    pub receive_starts: RingStarts,
    /// What the daemon can do beyond the first release: see [`DaemonPage::EXPIRY`].
    pub features: AtomicU64,
    /// The part of `released` that was given back ahead of its acknowledgement. A commit stores it
    /// before `released`.
    pub unconfirmed: AtomicU64,
    /// While the ring has records that are held back for an operation, its true [`Head`].
    pub held_head: AtomicU64,
    /// Then, one more than the true `delivered`. Otherwise zero.
    pub held_delivered: AtomicU64,
    /// In a [service socket](super::service): the number of the socket that it serves.
    pub serves: AtomicU64,
    /// In a service socket: the high half of the ids of its operations.
    pub tag: AtomicU64,
    /// In a service socket: the ring's tail. The daemon needs a job until it has the verdict.
    pub retired: AtomicU64,
    /// In a service socket: requests up to this serial number must not be begun any more.
    pub revoked: AtomicU64,
    /// In a service socket: those of them that have been answered.
    pub expired: AtomicU64,
    /// In a service socket: one more than the key of the latest bounce region, or zero for none.
    pub exposed_key: AtomicU64,
    spare: [AtomicU64; 5],
    /// Nonzero in a socket that was made for plain mode.
    pub plain: AtomicU64,
    /// How many groups `uid` had when it made the socket. Zero if that was not recorded.
    group_count: AtomicU32,
    first_groups: [AtomicU32; FIRST_GROUPS],
    /// The inode of the network namespace that the descriptor belongs to, or zero if unknown.
    pub namespace: AtomicU64,
    /// The answer to [`ClientPage::request`].
    pub answer: AnswerSlot,

    /// `released`, for each of the client's destinations.
    pub released_by_slot: [AtomicU64; MAX_DESTINATIONS],
    /// Why the request was refused.
    pub explanation: Explanation,
    /// The groups after `first_groups`. Few sockets have any, and only those have pages here.
    more_groups: [AtomicU32; DaemonPage::MAX_GROUPS - FIRST_GROUPS],
}

impl DaemonPage {
    /// In `features`: it understands [`Outgoing::EXPIRES`](super::record::Outgoing::EXPIRES).
    pub const EXPIRY: u64 = 1;
    /// In `features`: it follows [`ClientPage::watch_peers`].
    pub const PEER_NOTICES: u64 = 2;
    /// In `features`: it understands [`Outgoing::TOKEN`](super::record::Outgoing::TOKEN).
    pub const COMPLETIONS: u64 = 4;
    /// In `features`: it makes [service sockets](super::service), and understands
    /// [`Outgoing::EXTENDED`](super::record::Outgoing::EXTENDED).
    pub const OPERATIONS: u64 = 8;
    /// In `features`: it calls [`RobustMutex::forbid_bias`] before another process maps the socket.
    pub const BIASED_LOCKS: u64 = 16;
    /// In `features`: it frees no page of a send ring whose head is [pinned](Head::is_pinned).
    pub const PINS: u64 = 32;
    /// In `features`: it answers [`ClientPage::request`].
    pub const MAILBOX: u64 = 1 << 8;

    /// How many of its owner's groups a socket can record.
    pub const MAX_GROUPS: usize = 4096;

    const TRANSPORTS: [TransportKind; 4] =
        [TransportKind::Tcp, TransportKind::Ib, TransportKind::Iwarp, TransportKind::Loop];

    /// The transport that serves the bound address.
    pub fn transport(&self) -> Option<TransportKind> {
        let number = self.transport.load(Ordering::Relaxed) as usize;
        Self::TRANSPORTS.get(number.checked_sub(1)?).copied()
    }

    /// Records the transport.
    pub fn set_transport(&self, kind: TransportKind) {
        let index = Self::TRANSPORTS.iter().position(|&known| known == kind);
        self.transport.store(index.map_or(0, |index| index as u64 + 1), Ordering::Relaxed);
    }

    /// The bytes of the file, beyond its first page, that so many groups are written to.
    pub fn extra_room_for_groups(count: usize) -> Option<Range<usize>> {
        let start = std::mem::offset_of!(Self, more_groups);
        let more = count.min(Self::MAX_GROUPS).saturating_sub(FIRST_GROUPS);
        (more > 0).then_some(start..start + more * size_of::<AtomicU32>())
    }

    /// Records the owner's groups, up to [`Self::MAX_GROUPS`].
    pub fn set_groups(&self, groups: &[u32]) {
        self.group_count.store(groups.len() as u32, Ordering::Relaxed);
        for (word, &group) in self.first_groups.iter().chain(&self.more_groups).zip(groups) {
            word.store(group, Ordering::Relaxed);
        }
    }

    /// The groups that were recorded.
    pub fn groups(&self) -> impl Iterator<Item = u32> {
        let words = self.first_groups.iter().chain(&self.more_groups);
        words.take(self.group_count()).map(|word| word.load(Ordering::Relaxed))
    }

    /// How many groups the owner had, which may be more than were recorded.
    pub fn group_count(&self) -> usize {
        self.group_count.load(Ordering::Relaxed) as usize
    }

    /// Unread payload, and the ring space that holds it.
    #[inline]
    pub fn unread(&self, read: ReadCursor) -> (u64, u64) {
        let space = Head(self.receive_head.load(Ordering::Acquire)).queued(read.tail);
        let payload = (self.delivered.load(Ordering::Relaxed) as u32).wrapping_sub(read.payload);
        (payload.min(space).into(), space.into())
    }

    /// Ring space above which the port is congested however little payload it holds.
    #[inline]
    pub fn space_limit(&self) -> u64 {
        2 * self.receive_buffer.load(Ordering::Relaxed) + (256 << 10)
    }

    /// Whether so much is unread that the port is congested.
    #[inline]
    pub fn is_overfull(&self, read: ReadCursor) -> bool {
        let (payload, space) = self.unread(read);
        payload > self.receive_buffer.load(Ordering::Relaxed) || space > self.space_limit()
    }

    /// Whether so little is unread that congestion ends: under half, as in Linux.
    #[inline]
    pub fn is_relieved(&self, read: ReadCursor) -> bool {
        let (payload, space) = self.unread(read);
        2 * payload < self.receive_buffer.load(Ordering::Relaxed) && 2 * space < self.space_limit()
    }

    /// Whether the socket may send to the address in `slot`. As in Linux, the message that
    /// crosses the limit is still taken.
    #[inline]
    pub fn has_room(&self, client: &ClientPage, slot: usize) -> bool {
        self.room(client, slot) > 0
    }

    /// The charge that would use that room up.
    #[inline(always)]
    pub fn room(&self, client: &ClientPage, slot: usize) -> u64 {
        let limit = self.send_buffer.load(Ordering::Relaxed);
        let overall = total_send_limit(limit).saturating_sub(self.outstanding(client));
        limit.saturating_sub(self.outstanding_to(client, slot)).min(overall)
    }

    /// The charges that are sent and not yet released.
    #[inline]
    pub fn outstanding(&self, client: &ClientPage) -> u64 {
        client.sent.load(Ordering::Relaxed).saturating_sub(self.released.load(Ordering::Acquire))
    }

    /// The same, for one slot.
    #[inline]
    pub fn outstanding_to(&self, client: &ClientPage, slot: usize) -> u64 {
        let slot = slot % MAX_DESTINATIONS;
        let released = self.released_by_slot[slot].load(Ordering::Acquire);
        client.destinations[slot].sent.load(Ordering::Relaxed).saturating_sub(released)
    }
}

// SAFETY: `repr(C)`, a preamble first, and only atomics; `ring` asserts the size.
unsafe impl Page for DaemonPage {
    const MAGIC: [u8; 8] = *b"rdsd-rx\0";
    const MAPPED: usize = Self::FILE_LEN;
}

impl QueuePage for DaemonPage {
    const RING_OFFSET: usize = 64 << 10;
    const MAX_ORDER: u8 = 15;

    #[inline]
    fn starts(&self) -> &RingStarts {
        &self.receive_starts
    }
}
