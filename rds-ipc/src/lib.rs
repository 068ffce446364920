//! What an application and the daemon share.
//!
//! [`control`] is the protocol of the daemon's Unix socket, [`shm`] the memory that messages travel
//! through, and [`Endpoint`] the application's half of one RDS socket.

pub mod control;
mod endpoint;
pub mod path;
pub mod shm;
mod spin;

#[cfg(feature = "tokio")]
pub use endpoint::{AsyncEndpoint, watch};
pub use endpoint::{
    Blocking, Endpoint, FutexWait, Message, MonotonicClock, Received, RecvError, SendError, Sleep,
};
pub use spin::Spinner;
