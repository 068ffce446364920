//! The requests that a socket in plain mode takes.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::{Endpoint, OptionError};
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub(super) enum Command {
    Flush,
    WatchFlush,
    Close,
    Route {
        to: IpAddr,
    },
    Read {
        items: u64,
    },
    Cancel {
        to: Option<SocketAddr>,
    },
    SetBuffers {
        send: Option<u32>,
        receive: Option<u32>,
    },
    SetOptions(Options),
    #[serde(other)]
    Other,
}

/// An unknown option is refused, so that no client relies on one that this daemon does not have.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Options {
    expiry_ms: Option<i64>,
    peer_notices: Option<bool>,
    report_undelivered: Option<bool>,
    tos: Option<u8>,
}

impl Options {
    /// Sets those that are given. A refused request changes nothing.
    pub(super) fn apply(&self, endpoint: &Endpoint) -> Result<(), Refusal> {
        let refuse = |error: OptionError| RefusalCode::Invalid.because(error);
        let tos = self.tos.map(u32::from).filter(|&tos| tos != endpoint.options().tos.load(SeqCst));
        if tos.is_some() && endpoint.has_sent() {
            let why = "the type of service cannot change once the socket has sent";
            return Err(RefusalCode::Invalid.because(why));
        }
        if let Some(millis) = self.expiry_ms {
            let millis = u64::try_from(millis).map_err(|_| {
                RefusalCode::Invalid.because(format_args!("expiry_ms is negative: {millis}"))
            })?;
            endpoint
                .set_expiry((millis != 0).then(|| Duration::from_millis(millis)))
                .map_err(refuse)?;
        }
        if let Some(wanted) = self.peer_notices {
            endpoint.set_peer_notices(wanted).map_err(refuse)?;
        }
        if let Some(wanted) = self.report_undelivered {
            endpoint.options().report_undelivered.store(wanted.into(), SeqCst);
        }
        tos.inspect(|&tos| endpoint.options().tos.store(tos, SeqCst));
        Ok(())
    }
}
