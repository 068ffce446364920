//! Following descriptors as they are copied and closed.

use libc::{FILE, c_int, c_long, c_uint};
use rds_posix::descriptors::{self, duplicate, duplicate_onto};
use rds_posix::errno::{self, finish};
use rds_posix::registry;

use super::interpose;

#[inline]
fn closing(fd: c_int) {
    if let Some(descriptor) = registry::find(fd) {
        descriptor.closing();
    }
}

#[inline]
fn control(fd: c_int, command: c_int, next: impl FnOnce() -> c_int) -> c_int {
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, next),
        _ => next(),
    }
}

fn close_between(
    first: c_uint,
    last: c_uint,
    flags: c_uint,
    next: impl FnOnce() -> c_int,
) -> c_int {
    let any = flags & libc::CLOSE_RANGE_CLOEXEC == 0 && registry::closing(first..=last);
    let result = next();
    if result < 0 && any {
        registry::find_sockets();
    }
    result
}

/// `next` returns a descriptor from another process.
fn import(next: impl FnOnce() -> c_int) -> c_int {
    let fd = next();
    registry::examine(fd);
    fd
}

fn descriptor_of(stream: *mut FILE) -> c_int {
    let errno = errno::get();
    // SAFETY: the program is about to hand this stream to libc.
    let fd = if stream.is_null() { -1 } else { unsafe { libc::fileno(stream) } };
    errno::set(errno);
    fd
}

interpose! {
    fn close(fd: c_int) -> c_int = |next| match registry::find(fd) {
        None => next(),
        Some(descriptor) => finish(descriptors::close(descriptor, next)),
    };
    fn fclose(stream: *mut FILE) -> c_int = |next| {
        closing(descriptor_of(stream));
        next()
    };
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int =
        |next| close_between(first, last, flags, next);
    fn closefrom(first: c_int) -> () = |next| {
        registry::closing(first.max(0) as c_uint..=c_uint::MAX);
        next();
    };

    fn dup(fd: c_int) -> c_int = |next| duplicate(fd, next);
    fn dup2(fd: c_int, target: c_int) -> c_int = |next| duplicate_onto(fd, target, next);
    fn dup3(fd: c_int, target: c_int, flags: c_int) -> c_int = |next| duplicate_onto(fd, target, next);
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int = |next| control(fd, command, next);
    fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int = |next| control(fd, command, next);
    fn pidfd_getfd(process: c_int, fd: c_int, flags: c_uint) -> c_int = |next| import(next);

    // libuv closes this way, as does whatever predates libc's `close_range`.
    fn syscall(
        number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long
    ) -> c_long = |next| {
        let narrow = || next() as c_int;
        match number {
            libc::SYS_close => {
                closing(a as c_int);
                next()
            }
            libc::SYS_close_range => close_between(a as c_uint, b as c_uint, c as c_uint, narrow).into(),
            libc::SYS_dup => duplicate(a as c_int, narrow).into(),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_dup2 => duplicate_onto(a as c_int, b as c_int, narrow).into(),
            libc::SYS_dup3 => duplicate_onto(a as c_int, b as c_int, narrow).into(),
            libc::SYS_pidfd_getfd => import(narrow).into(),
            _ => next(),
        }
    };
}
