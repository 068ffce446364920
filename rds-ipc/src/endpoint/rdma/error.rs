//! Why a region or an operation was refused.

use std::io;

use rds_proto::operation::MAX_TRANSFER;

use crate::control::ControlError;
use crate::shm::service::{MAX_REGION, MAX_REGIONS};

/// Why a region or an operation was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RdmaError {
    /// The daemon is too old.
    #[error("the running rdsd does not support RDMA operations; upgrade it")]
    Unsupported,
    /// Bind first.
    #[error("the socket is not bound")]
    NotBound,
    /// It has no bytes.
    #[error("a region or an operation must have at least one byte")]
    Empty,
    /// A region has this many bytes from the start of its first page.
    #[error("a region that spans {0} bytes is over the limit of {MAX_REGION}")]
    RegionTooLarge(usize),
    /// An operation has this many bytes.
    #[error("an operation of {0} bytes is over the limit of {MAX_TRANSFER}")]
    TransferTooLarge(usize),
    /// The memory is not mapped, or does not allow that access.
    #[error("the memory is unmapped or read-only")]
    Fault,
    /// This process has no such region on the socket.
    #[error("the socket has no region with that key")]
    UnknownKey,
    /// Free some first.
    #[error("the socket has reached its limit of {MAX_REGIONS} regions")]
    TooManyRegions,
    /// The thread could not be started.
    #[error("cannot start the thread for RDMA operations: {0}")]
    Thread(io::Error),
    /// The daemon refused, or could not be asked.
    #[error(transparent)]
    Control(#[from] ControlError),
}

impl RdmaError {
    /// What Linux's RDS would give, or the nearest to that.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Unsupported => libc::EOPNOTSUPP,
            Self::NotBound => libc::ENOTCONN,
            Self::Empty | Self::UnknownKey => libc::EINVAL,
            Self::RegionTooLarge(_) | Self::TransferTooLarge(_) => libc::EMSGSIZE,
            Self::Fault => libc::EFAULT,
            Self::TooManyRegions | Self::Thread(_) => libc::ENOMEM,
            Self::Control(error) => error.errno(),
        }
    }
}

impl From<RdmaError> for io::Error {
    fn from(error: RdmaError) -> Self {
        let kind = match error.errno() {
            libc::EMSGSIZE => io::ErrorKind::InvalidInput,
            libc::EOPNOTSUPP => io::ErrorKind::Unsupported,
            errno => Self::from_raw_os_error(errno).kind(),
        };
        Self::new(kind, error)
    }
}
