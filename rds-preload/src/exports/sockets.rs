//! Making, naming and configuring sockets.

use libc::{c_int, c_ulong, socklen_t};
use rds_posix::abi::AF_RDS;
use rds_posix::errno::finish;
use rds_posix::registry::{self, Descriptor, Socket};
use rds_posix::socket::{ioctl, names, open, options};
use rds_posix::user::User;
use rds_posix::{Result, cancel};
use rustix::io::Errno;

use super::interpose;

/// Runs `call` on an RDS socket, and `next` on anything else.
#[inline]
fn route(
    fd: c_int,
    next: impl FnOnce() -> c_int,
    call: impl FnOnce(Socket<'_>) -> Result<c_int>,
) -> c_int {
    let on_socket =
        |descriptor: Descriptor| cancel::uncancellable(|| descriptor.verified()?.with(call));
    registry::find(fd).and_then(on_socket).map_or_else(next, finish)
}

interpose! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| match domain {
        AF_RDS => finish(cancel::uncancellable(|| open::socket(kind, protocol, Errno::AFNOSUPPORT))),
        _ => next(),
    };
    fn socketpair(domain: c_int, kind: c_int, protocol: c_int, pair: User<c_int>) -> c_int =
        |next| match domain {
            AF_RDS => finish(open::check_kind(kind, protocol).and(Err(Errno::OPNOTSUPP))),
            _ => next(),
        };
    fn bind(fd: c_int, name: User<u8>, len: socklen_t) -> c_int = |next| {
        route(fd, next, |socket| names::bind(socket, name, len).map(|()| 0))
    };
    fn connect(fd: c_int, name: User<u8>, len: socklen_t) -> c_int = |next| {
        route(fd, next, |socket| names::connect(socket, name, len).map(|()| 0))
    };
    fn getsockname(fd: c_int, name: User<u8>, len: User<socklen_t>) -> c_int = |next| {
        route(fd, next, |socket| names::local(socket).write_to(name, len).map(|()| 0))
    };
    fn getpeername(fd: c_int, name: User<u8>, len: User<socklen_t>) -> c_int = |next| {
        route(fd, next, |socket| names::peer(socket)?.write_to(name, len).map(|()| 0))
    };
    // The descriptor itself refuses `listen` and `accept` in the same way.
    fn shutdown(fd: c_int, how: c_int) -> c_int = |next| route(fd, next, |_| Err(Errno::OPNOTSUPP));

    fn setsockopt(fd: c_int, level: c_int, option: c_int, start: User<u8>, len: socklen_t) -> c_int = |next| {
        route(fd, next, |socket| options::set(socket, level, option, start, len).map(|()| 0))
    };
    fn getsockopt(
        fd: c_int, level: c_int, option: c_int, value: User<u8>, len: User<socklen_t>
    ) -> c_int = |next| {
        route(fd, next, |socket| options::get(socket, level, option, value, len))
    };
    fn ioctl(fd: c_int, request: c_ulong, argument: User<u8>) -> c_int = |next| {
        // The kernel ignores the high half.
        match ioctl::handler(request as u32) {
            Some(handler) => route(fd, next, |socket| handler(socket, argument).map(|()| 0)),
            None => next(),
        }
    };
}
