//! `librdsd`: RDS sockets for C programs. `bindings/c/rdsd.h` declares and documents each function.
//!
//! [`rds_posix`] does the work, and its rules for signal handlers, `vfork` and cancellation hold
//! here too. Unlike the preload library, this one does not see what libc does to descriptors, so it
//! looks into one that it does not know when it is first used.

#![allow(unsafe_code)]

mod arrival;
mod call;
mod exports;
mod lane;
mod last_error;
