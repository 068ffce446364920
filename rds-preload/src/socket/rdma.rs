//! RDMA operations and zero-copy sends. None is supported: each gets the errno that Linux gives
//! over TCP, where a malformed request is told from a valid one.

use libc::c_int;
use rds_client::MAX_MESSAGE;
use rustix::io::Errno;
use zerocopy::FromBytes;

use super::ancillary::{self, Control};
use crate::Result;
use crate::abi::{
    RDS_CMSG_ASYNC_SEND, RDS_CMSG_ATOMIC_FADD, RDS_CMSG_MASKED_ATOMIC_CSWP, RDS_CMSG_RDMA_ARGS,
    RDS_CMSG_RDMA_DEST, RDS_CMSG_RDMA_MAP, RDS_CMSG_ZCOPY_COOKIE, RDS_FREE_MR, RDS_GET_MR, SOL_RDS,
    UIO_MAXIOV,
};
use crate::registry::Socket;
use crate::user::{Buffer, User};

const GET_MR_LEN: usize = 32;
const GET_MR_FOR_DEST_LEN: usize = 160;
const FREE_MR_LEN: usize = 16;
const ATOMIC_LEN: usize = 72;

/// `struct rds_rdma_args`.
#[derive(FromBytes)]
#[repr(C)]
struct Transfer {
    _cookie_and_address: [u64; 2],
    remote_len: usize,
    local_parts: usize,
    local_count: usize,
    _flags_and_token: [u64; 2],
}

impl Transfer {
    fn parse(data: &[u8]) -> Result<Self> {
        Self::read_from_prefix(data).map(|(transfer, _)| transfer).map_err(|_| Errno::INVAL)
    }

    fn check(&self) -> Result<()> {
        match self.local_count {
            0 => return Err(Errno::INVAL),
            1..=UIO_MAXIOV => {}
            _ => return Err(Errno::MSGSIZE),
        }
        // SAFETY: the program passed this number as a pointer.
        let parts =
            unsafe { User::<Buffer>::from_address(self.local_parts) }.slice(self.local_count)?;
        if parts.iter().any(|part| part.len == 0) {
            Err(Errno::INVAL)
        } else if !parts.iter().all(Buffer::is_valid) {
            Err(Errno::FAULT)
        } else if super::total_len(parts) > self.remote_len {
            Err(Errno::INVAL)
        } else {
            Ok(())
        }
    }
}

/// The errno for `RDS_GET_MR`, `RDS_GET_MR_FOR_DEST` or `RDS_FREE_MR`.
pub fn refuse_option(socket: Socket<'_>, option: c_int, value: Buffer) -> Errno {
    let len = match option {
        RDS_GET_MR => GET_MR_LEN,
        RDS_FREE_MR => FREE_MR_LEN,
        _ => GET_MR_FOR_DEST_LEN,
    };
    match option {
        _ if value.len != len => Errno::INVAL,
        _ if !value.is_valid() => Errno::FAULT,
        RDS_FREE_MR => Errno::INVAL,
        _ if socket.endpoint.local_addr().is_none() => Errno::NOTCONN,
        _ => Errno::OPNOTSUPP,
    }
}

fn ours(control: &[u8]) -> impl Iterator<Item = Control<'_>> {
    ancillary::parse(control).flatten().filter(|message| message.level == SOL_RDS)
}

/// What Linux checks of a send's control messages before the size of its payload.
pub fn check_framing(control: &[u8]) -> Result<()> {
    ancillary::parse(control).try_for_each(|message| message.map(drop))?;
    let mut transfers = ours(control).filter(|message| message.kind == RDS_CMSG_RDMA_ARGS);
    let add = |sum: usize, message: Control<'_>| {
        Ok(sum.saturating_add(Transfer::parse(message.data)?.remote_len))
    };
    if transfers.try_fold(0, add)? > MAX_MESSAGE { Err(Errno::MSGSIZE) } else { Ok(()) }
}

/// Refuses a send with any control message for RDS but `RDS_CMSG_ASYNC_SEND`. Those for other
/// levels are ignored.
pub fn refuse_operations(control: &[u8]) -> Result<()> {
    let (mut operates, mut maps) = (false, false);
    let mut verdict = Ok(());
    for Control { kind, data, .. } in ours(control) {
        match kind {
            RDS_CMSG_ASYNC_SEND => continue,
            RDS_CMSG_RDMA_ARGS => Transfer::parse(data)?.check()?,
            RDS_CMSG_ATOMIC_FADD..=RDS_CMSG_MASKED_ATOMIC_CSWP => check_atomic(data)?,
            RDS_CMSG_RDMA_MAP if data.len() >= GET_MR_LEN => maps = true,
            // No region exists for the first to name, and `SO_ZEROCOPY` cannot be on for the second.
            RDS_CMSG_RDMA_DEST | RDS_CMSG_ZCOPY_COOKIE => return Err(Errno::INVAL),
            _ => return Err(Errno::INVAL),
        }
        operates |= kind != RDS_CMSG_RDMA_MAP;
        verdict = Err(if operates && maps { Errno::INVAL } else { Errno::OPNOTSUPP });
    }
    verdict
}

fn check_atomic(data: &[u8]) -> Result<()> {
    let (words, _) = <[u64; ATOMIC_LEN / 8]>::read_from_prefix(data).map_err(|_| Errno::INVAL)?;
    let [_cookie, local_address, ..] = words;
    if local_address == 0 || local_address % 8 != 0 { Err(Errno::FAULT) } else { Ok(()) }
}
