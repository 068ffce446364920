//! Options that the first release of the daemon does not have. A daemon lists those that it does
//! have in [`DaemonPage::features`].

use std::io;
use std::time::Duration;

use super::Endpoint;
use crate::shm::DaemonPage;
use crate::shm::atomic::Ordering::{Acquire, Relaxed, SeqCst};

/// The most that the `int` of `RDSD_EXPIRY` holds.
const MAX_EXPIRY_MS: u128 = i32::MAX as u128;

/// Why an option was not set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OptionError {
    /// The daemon is too old for the feature of this name.
    #[error("the running rdsd does not support {0}; upgrade it")]
    Unsupported(&'static str),
    /// The expiry is zero, or longer than about 24 days.
    #[error("an expiry must be more than zero and at most {MAX_EXPIRY_MS} ms, not {0:?}")]
    ExpiryOutOfRange(Duration),
}

impl OptionError {
    /// What `setsockopt` gives.
    pub fn errno(self) -> i32 {
        match self {
            Self::Unsupported(_) => libc::ENOPROTOOPT,
            Self::ExpiryOutOfRange(_) => libc::EINVAL,
        }
    }
}

impl From<OptionError> for io::Error {
    fn from(error: OptionError) -> Self {
        let kind = match error {
            OptionError::Unsupported(_) => io::ErrorKind::Unsupported,
            OptionError::ExpiryOutOfRange(_) => io::ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

impl Endpoint {
    /// Has each message that is sent from now on discarded, unless it is written to its peer within
    /// this time, rounded up to a millisecond. `None` is for ever.
    pub fn set_expiry(&self, expiry: Option<Duration>) -> Result<(), OptionError> {
        // An older daemon would take a record with a deadline for damage, and cut the socket off.
        self.require(DaemonPage::EXPIRY, "expiry")?;
        let millis = expiry.map_or(Ok(0), |time| match time.as_nanos().div_ceil(1_000_000) {
            millis @ 1..=MAX_EXPIRY_MS => Ok(millis as u32),
            _ => Err(OptionError::ExpiryOutOfRange(time)),
        })?;
        self.client.expiry.store(millis, SeqCst);
        Ok(())
    }

    /// The time that [`Endpoint::set_expiry`] has set.
    pub fn expiry(&self) -> Option<Duration> {
        let millis = self.client.expiry.load(Relaxed);
        (millis != 0).then(|| Duration::from_millis(millis.into()))
    }

    /// Asks for a [`Notice::Peer`](crate::Notice::Peer) about each peer that the socket has sent
    /// to, or receives from after this call.
    pub fn set_peer_notices(&self, wanted: bool) -> Result<(), OptionError> {
        self.require(DaemonPage::PEER_NOTICES, "peer notices")?;
        self.client.watch_peers.store(wanted.into(), SeqCst);
        Ok(())
    }

    /// Whether the socket has asked for peer notices.
    pub fn peer_notices(&self) -> bool {
        self.client.watch_peers.load(Relaxed) != 0
    }

    pub(super) fn supports(&self, feature: u64) -> bool {
        self.daemon.features().load(Acquire) & feature != 0
    }

    fn require(&self, feature: u64, name: &'static str) -> Result<(), OptionError> {
        self.supports(feature).then_some(()).ok_or(OptionError::Unsupported(name))
    }
}
