//! The stages of an RDMA operation. Its frames travel as messages do, and these are its two ends.
//!
//! ```text
//! initiator                                  owner
//! admit --> started::begin      request ->   arrival --> jobs --> the process's thread
//! the thread <-- jobs <-- started::end   <- answer   verdicts <------/
//! ```
//!
//! With a kernel there are no such frames. The transport reads and writes its memory, and it works
//! on a [`bounce`] region here.

pub(crate) mod arrival;
pub(crate) mod bounce;
mod jobs;
pub(crate) mod started;
pub(crate) mod verdicts;

pub(crate) use jobs::Data;
