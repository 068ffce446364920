//! What each call on an RDS socket does. Arguments are checked in Linux's order, so that a call
//! with two faults gets the same errno.

pub mod address;
pub mod ancillary;
mod attachments;
pub mod completion;
mod dialect;
mod generic_options;
mod info;
pub mod ioctl;
pub mod names;
mod notices;
pub mod open;
mod operations;
pub mod options;
mod rds_options;
pub mod receive;
mod regions;
pub mod send;
mod state;
mod zero_copy;

use std::os::fd::AsFd;

use libc::c_int;
use rds_client::control::{DetailedReport, Reply, Request};
use rds_client::ipc::Blocking;
use rustix::io::Errno;

use crate::Result;
use crate::abi::UIO_MAXIOV;
use crate::cause::because;
use crate::errno::errno_of;
use crate::registry::Socket;
use crate::user::{Buffer, User};

fn ask(socket: Socket<'_>, request: &Request) -> Result<Reply> {
    socket.endpoint.call(socket.as_fd(), request).map_err(|error| errno_of(&error))
}

fn report(socket: Socket<'_>, queues: bool) -> Result<DetailedReport> {
    socket.endpoint.detailed_report(queues).map_err(|error| errno_of(&error))
}

#[inline]
fn blocking(flags: c_int) -> Blocking {
    if flags & libc::MSG_DONTWAIT == 0 { Blocking::AsDescriptor } else { Blocking::No }
}

/// An I/O vector. `too_long` is the error for one with too many entries.
#[inline]
fn vector<'call>(parts: User<Buffer>, count: usize, too_long: Errno) -> Result<&'call [Buffer]> {
    if count > UIO_MAXIOV {
        return Err(too_long);
    }
    let parts = parts.slice(count)?;
    if parts.iter().any(|part| part.len > isize::MAX as usize) {
        Err(Errno::INVAL)
    } else {
        Ok(parts)
    }
}

#[inline]
fn total_len(parts: &[Buffer]) -> usize {
    parts.iter().fold(0, |sum, part| part.len.saturating_add(sum))
}

/// An option's value, which may have more bytes after it.
fn int_value(value: Buffer) -> Result<c_int> {
    if value.len < size_of::<c_int>() {
        return Err(because(Errno::INVAL, "the option's value is shorter than an int"));
    }
    value.start.cast().read()
}
