//! Oracle's asynchronous sends: a token goes in with a message, and comes back with its outcome.

use libc::c_int;
use rds_client::ipc::rdma::Status;
use rds_client::{Completion, Outcome};
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

use super::ancillary::{self, Writer};
use crate::Result;
use crate::abi::*;

/// What a send's control messages ask for. If there are several such, the last one counts.
pub fn requested(control: &[u8]) -> Result<Option<Completion>> {
    let mut asked = None;
    for message in ancillary::parse(control).flatten() {
        if (message.level, message.kind) == (SOL_RDS, RDS_CMSG_ASYNC_SEND) {
            // `struct rds_asend_args`.
            let ([token, flags], _) =
                <[u64; 2]>::read_from_prefix(message.data).map_err(|_| Errno::INVAL)?;
            asked = Some(match flags & RDS_SEND_NOTIFY_ME {
                0 => Completion::on_failure(token),
                _ => Completion::always(token),
            });
        }
    }
    Ok(asked)
}

/// The status that stands for the outcome of such a send.
pub fn status_of(outcome: Outcome) -> Status {
    match outcome {
        Outcome::Acknowledged => Status::Success,
        Outcome::Cancelled => Status::Cancelled,
        _ => Status::Dropped,
    }
}

/// Writes a `struct rds_rdma_notify`: the token, the status, and four bytes of padding.
pub fn write(token: u64, status: Status, control: &mut Writer) -> Result<()> {
    let mut data = [0; 16];
    data[..8].copy_from_slice(token.as_bytes());
    data[8..12].copy_from_slice((status as c_int).as_bytes());
    control.put(SOL_RDS, RDS_CMSG_RDMA_STATUS, &data)
}
