//! What an application and the daemon share.
//!
//! [`control`] is the protocol of the daemon's Unix socket, [`shm`] the memory that messages travel
//! through, and [`Endpoint`] the application's half of one RDS socket.

pub mod control;
mod endpoint;
mod notice;
pub mod path;
pub mod shm;
mod spin;

pub use endpoint::rdma;
#[cfg(feature = "tokio")]
pub use endpoint::{AsyncEndpoint, watch};
pub use endpoint::{
    Blocked, Blocking, Endpoint, FutexWait, Item, Message, MonotonicClock, OptionError, Proxy,
    Received, RecvError, SendError, Sleep,
};
pub use notice::{Completion, Notice, Outcome, PeerChange, UndeliveredCause};
pub use spin::{Backoff, Spinner};
