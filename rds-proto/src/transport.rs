//! The interface between the daemon and TCP, verbs or a test double.
//!
//! A transport moves frames and reports what happened to its links. Sequence numbers,
//! retransmission, backoff, heartbeats and races are not its business.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use serde::{Deserialize, Serialize};

use crate::operation::Performed;
pub use crate::tcp_stats::{BlackHole, TcpStats};
use crate::{ConnKey, Failure, Time};

/// One TCP connection or queue pair. A transport never gives the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// What a link's set-up showed of the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Greeting {
    /// Nothing, as on TCP. The first frame will tell.
    Unknown,
    /// It is an rdsd.
    Rdsd,
    /// It is a kernel.
    Kernel {
        /// The last sequence that it says it received, or 0.
        ack: u64,
    },
}

/// Something that happened in a transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer wants a link. Answer with [`Transport::accept`] or [`Transport::close`].
    Incoming {
        /// The new link.
        link: LinkId,
        /// Whose it would be.
        key: ConnKey,
    },
    /// A link that was dialled or accepted can now carry frames.
    Established {
        /// The link.
        link: LinkId,
        /// Who answered.
        greeting: Greeting,
    },
    /// There may be bytes to read. Not repeated until a read has come up short.
    Readable(LinkId),
    /// A link that took only part of a write has room again.
    Writable(LinkId),
    /// The link is dead. What arrived before can still be read; then close it.
    Failed {
        /// The link.
        link: LinkId,
        /// The first cause.
        failure: Failure,
    },
    /// A listener, or a request that never became a link, failed.
    ListenerFailed {
        /// The listener's address.
        local: IpAddr,
        /// The peer that asked, if any.
        remote: Option<IpAddr>,
        /// The cause.
        failure: Failure,
    },
    /// A device came, went or changed.
    Device {
        /// Its name.
        name: String,
        /// What happened, such as `removed` or `port 1 down`.
        change: String,
    },
}

/// Why an address cannot be served.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListenError {
    /// The address or its device is not there now; asking again later may work.
    #[error("{0}")]
    Absent(String),
    /// Waiting will not help: the port is taken, or the libraries are missing.
    #[error("{0}")]
    Fatal(String),
}

/// What `rds-info -T` and `-I` show of a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkInfo {
    /// A TCP connection.
    Tcp {
        /// This end.
        local: SocketAddr,
        /// The other end.
        remote: SocketAddr,
    },
    /// A queue pair.
    Rdma(RdmaInfo),
}

/// The verbs side of a link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RdmaInfo {
    /// The local device's name.
    pub device: String,
    /// The service level.
    pub service_level: u8,
    /// The local GID, written as an IPv6 address.
    pub local_gid: String,
    /// The peer's GID.
    pub remote_gid: String,
    /// The local queue pair number.
    pub local_qp: u32,
    /// The peer's queue pair number.
    pub remote_qp: u32,
    /// Send work requests.
    pub send_depth: u32,
    /// Receive work requests.
    pub recv_depth: u32,
    /// Payload bytes in a fragment.
    pub fragment_size: u32,
    /// Whether credits are in use.
    pub credits: bool,
    /// The protocol version, such as `4.1`.
    pub version: String,
    /// The limit that made the queues smaller than configured, if one did.
    pub limited_by: Option<String>,
}

/// What a transport can do beyond the basics. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// [`Transport::lend`] saves a copy.
    pub zero_copy: bool,
    /// [`Transport::read`] finds new bytes even if [`Transport::poll`] has not been called.
    pub busy_poll: bool,
}

/// Memory that a kernel reads and writes in place of an application's, which the daemon cannot
/// reach. The kernel may change it at any moment.
pub trait BounceRegion {
    /// Its length.
    fn size(&self) -> usize;

    /// A copy of all of it.
    fn load(&self) -> Vec<u8>;

    /// Copies bytes to a position in it.
    fn store(&self, at: usize, bytes: &[u8]);
}

/// Carries streams of frames: a header, its whole payload, the next header.
///
/// Reads and writes may stop at any byte. Nothing blocks. Fragments, checksums and credits are
/// added and removed beneath this interface. Calls that name a closed link do nothing.
///
/// The driver calls [`poll`](Self::poll) in a loop. When there is no work it calls
/// [`prepare_to_sleep`](Self::prepare_to_sleep), and waits for
/// [`descriptor`](Self::descriptor) to be readable or the deadline to pass.
pub trait Transport {
    /// What it can do. The same for the transport's whole life.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Starts taking links on `local`, and goes on doing so if its device leaves and returns.
    fn listen(&mut self, local: IpAddr) -> Result<(), ListenError>;

    /// Stops taking links on `local`.
    fn unlisten(&mut self, local: IpAddr);

    /// Dials. [`Event::Established`] or [`Event::Failed`] follows, unless the attempt hangs.
    fn connect(&mut self, key: ConnKey) -> Result<LinkId, Failure>;

    /// Like [`connect`](Self::connect), from a port that gives a kernel the number of the path.
    fn connect_path(&mut self, key: ConnKey, _path: u8) -> Result<LinkId, Failure> {
        self.connect(key)
    }

    /// The path that an incoming link's port names, if it is from a kernel that numbers them.
    fn path_of(&self, _link: LinkId) -> u8 {
        0
    }

    /// Takes an incoming link. [`Event::Established`] or [`Event::Failed`] follows. On TCP, taking
    /// it again does nothing.
    fn accept(&mut self, link: LinkId) -> Result<(), Failure>;

    /// Takes as many bytes as there is room for. After a short count comes [`Event::Writable`].
    fn write(&mut self, link: LinkId, bytes: &[IoSlice<'_>]) -> Result<usize, Failure>;

    /// A zero-copy send: like [`write`](Self::write), but the link may keep the pages instead of a
    /// copy. The peer then reads whatever they hold by that time, even after the link is closed.
    fn lend(&mut self, link: LinkId, bytes: &[IoSlice<'_>]) -> Result<usize, Failure> {
        self.write(link, bytes)
    }

    /// Gives as many bytes as have arrived. After a short count comes [`Event::Readable`].
    /// A link's failure is returned only once everything before it has been read.
    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Failure>;

    /// Bytes written that the peer's TCP has not acknowledged. `None` where that means nothing.
    fn in_flight(&self, _link: LinkId) -> Option<usize> {
        None
    }

    /// What TCP knows of an established link, also once that has failed. `None` without TCP.
    fn tcp_stats(&self, _link: LinkId) -> Option<TcpStats> {
        None
    }

    /// The next operation that it has finished on a kernel's memory. [`Event::Readable`] announces
    /// each, and it can still be had after the link has failed.
    fn take_performed(&mut self, _link: LinkId) -> Option<Performed> {
        None
    }

    /// Makes a zeroed [`BounceRegion`] on a link's device, whose first byte has the address `offset`.
    /// Gives its key, or the cause in words.
    fn expose(&mut self, _link: LinkId, _offset: u32, _len: usize) -> Result<u32, String> {
        Err("this transport has no device".to_owned())
    }

    /// The region with this key, unless it was withdrawn or its device has gone.
    fn bounce_region(&self, _key: u32) -> Option<&dyn BounceRegion> {
        None
    }

    /// Ends a [`BounceRegion`]. Its key is dead when this returns.
    fn withdraw(&mut self, _key: u32) {}

    /// Marks the packets of an accepted link with its lane, where that was not known before.
    fn set_tos(&mut self, _link: LinkId, _tos: u8) {}

    /// Tells the peer that nothing more will be written, and goes on reading.
    fn half_close(&mut self, _link: LinkId) {}

    /// Stops taking, and so acknowledging, new bytes. What has arrived can still be read.
    fn seal(&mut self, _link: LinkId) {}

    /// Releases a link in any state, rejecting it if it was never accepted.
    fn close(&mut self, link: LinkId);

    /// Describes an established link.
    fn info(&self, link: LinkId) -> Option<LinkInfo>;

    /// Appends what has happened. The work done in one call is bounded.
    fn poll(&mut self, now: Time, events: &mut Vec<Event>);

    /// Arranges for [`descriptor`](Self::descriptor) to signal the next event. Returns `false`
    /// if there is work already, so that the caller must poll instead of sleeping.
    fn prepare_to_sleep(&mut self) -> bool;

    /// When [`poll`](Self::poll) must be called even if the descriptor stays quiet.
    fn deadline(&self) -> Option<Time> {
        None
    }

    /// Readable when [`poll`](Self::poll) has work. The same for the transport's whole life.
    fn descriptor(&self) -> BorrowedFd<'_>;
}
