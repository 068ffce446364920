//! `librds_preload.so`: libc's socket calls for `AF_RDS`, served by rdsd.
//!
//! [`exports`] holds the functions that replace libc's. They leave a call on an RDS socket to
//! [`rds_posix`], whose rules for signal handlers, `vfork` and cancellation hold here too.

#![allow(unsafe_code)]

mod exports;

/// Finds the sockets that came through `exec`. Doing that before `main` spares every later call on
/// another descriptor a system call, which a seccomp filter might not allow by then.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        rds_posix::registry::ensure_started();
    }
    on_load
};
