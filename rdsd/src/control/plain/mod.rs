//! Plain mode, for clients without shared memory. They exchange frames over the Unix socket, and
//! a task in the daemon, the **proxy**, works the socket's queues for them.
//!
//! A **resumable** socket outlives its connection and the daemon. Its client holds the socket's
//! descriptor, keeps each frame until that is confirmed, and says how many items it has read.
//! `docs/plain-mode.md` has the rules.

mod backlog;
mod command;
mod delivery;
mod frames;
mod opening;
mod reply;
mod session;
mod watches;

pub(super) use opening::Opening;
