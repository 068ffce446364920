//! The control messages that start reads, writes and atomics.

use std::io::IoSlice;
use std::slice;

use libc::c_int;
use rds_client::ipc::rdma::{Action, Atomic, Cookie, Operation, Report, Results, Span};
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::state::Flag;
use crate::abi::*;
use crate::registry::Socket;
use crate::user::{Buffer, User};
use crate::{Result, cancel};

/// `struct rds_rdma_args`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Transfer {
    cookie: u64,
    remote_address: u64,
    pub remote_len: usize,
    local_parts: usize,
    local_count: usize,
    flags: u64,
    token: u64,
}

/// `struct rds_atomic_args`.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct AtomicArguments {
    cookie: u64,
    local_address: usize,
    remote_address: u64,
    operands: [u64; 4],
    flags: u64,
    token: u64,
}

/// A control message's data, which may have more bytes after it.
pub fn parse<T: FromBytes>(data: &[u8]) -> Result<T> {
    T::read_from_prefix(data).map(|(value, _)| value).map_err(|_| Errno::INVAL)
}

fn operation<'a>(
    socket: Socket<'_>,
    [cookie, position, flags, token]: [u64; 4],
    action: Action<'a>,
    results: &'a [Span],
) -> Operation<'a> {
    let report = match flags & RDS_RDMA_NOTIFY_ME {
        0 if socket.has(Flag::ReceiveErrors) => Report::OnFailure,
        0 => Report::Never,
        _ => Report::Always,
    };
    let (cookie, silent) = (Cookie(cookie), flags & RDS_RDMA_SILENT != 0);
    Operation { cookie, position, action, results: Results::Spans(results), silent, report, token }
}

impl Transfer {
    /// The operation, if its local memory is in order.
    pub fn operation<'call>(self, socket: Socket<'_>) -> Result<Operation<'call>> {
        match self.local_count {
            0 => return Err(Errno::INVAL),
            1..=UIO_MAXIOV => {}
            _ => return Err(Errno::MSGSIZE),
        }
        // SAFETY: the program passed this number as a pointer.
        let parts =
            unsafe { User::<Buffer>::from_address(self.local_parts) }.slice(self.local_count)?;
        // SAFETY: a `Span` is laid out as `iovec`, and the program gives these for the operation.
        let spans = unsafe { slice::from_raw_parts(parts.as_ptr().cast::<Span>(), parts.len()) };
        let (writes, len) = (self.flags & RDS_RDMA_READWRITE != 0, super::total_len(parts));
        let allows = if writes { Span::is_readable } else { Span::is_writable };
        if parts.iter().any(|part| part.len == 0) {
            return Err(Errno::INVAL);
        } else if !parts.iter().all(Buffer::is_valid) {
            return Err(Errno::FAULT);
        } else if len > self.remote_len {
            return Err(Errno::INVAL);
        } else if !cancel::uncancellable(|| spans.iter().copied().all(allows)) {
            return Err(Errno::FAULT);
        }
        let words = [self.cookie, self.remote_address, self.flags, self.token];
        Ok(if writes {
            // SAFETY: so is an `IoSlice`, and each part was just found readable.
            let data =
                unsafe { slice::from_raw_parts(parts.as_ptr().cast::<IoSlice<'_>>(), parts.len()) };
            operation(socket, words, Action::Write(data), &[])
        } else {
            operation(socket, words, Action::Read(len), spans)
        })
    }
}

impl AtomicArguments {
    /// The word for its old value, if that is in order.
    pub fn result(self) -> Result<Span> {
        // SAFETY: the program gives it for the operation.
        let span = unsafe { Span::new(self.local_address, size_of::<u64>()) };
        let is_aligned = self.local_address.is_multiple_of(size_of::<u64>());
        if is_aligned && cancel::uncancellable(|| span.is_writable()) {
            Ok(span)
        } else {
            Err(Errno::FAULT)
        }
    }

    /// The operation for a control message of this kind.
    pub fn operation<'a>(self, socket: Socket<'_>, kind: c_int, result: &'a Span) -> Operation<'a> {
        let [first, second, compare_mask, swap_mask] = self.operands;
        let atomic = match kind {
            RDS_CMSG_ATOMIC_FADD => Atomic::fetch_add(first),
            RDS_CMSG_ATOMIC_CSWP => Atomic::compare_swap(first, second),
            RDS_CMSG_MASKED_ATOMIC_FADD => Atomic::FetchAdd { add: first, no_carry: second },
            _ => Atomic::CompareSwap { compare: first, swap: second, compare_mask, swap_mask },
        };
        let words = [self.cookie, self.remote_address, self.flags, self.token];
        operation(socket, words, Action::Atomic(atomic), slice::from_ref(result))
    }
}
