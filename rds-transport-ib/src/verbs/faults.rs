//! Faults that software devices cannot be made to show, injected where the libraries are called.
//!
//! A build without debug assertions has none of this: [`Fault::fires`] is constant `false`.

use std::path::PathBuf;
use std::sync::LazyLock;

use strum::{Display, IntoStaticStr};

use super::{Error, Result};

/// Names a folder. A file there that is named after a [`Fault`] makes it happen once, and is
/// removed when it does. Release builds ignore it.
pub const FAULTS_VARIABLE: &str = "RDSD_RDMA_FAULTS";

/// A fault for tests. Its name is its `Display` form, such as `create_qp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Fault {
    /// Setting the type of service fails.
    SetTos,
    /// `rdma_resolve_route` fails.
    ResolveRoute,
    /// `rdma_create_qp` fails.
    CreateQp,
    /// `rdma_connect` fails.
    Connect,
    /// `rdma_accept` fails.
    Accept,
    /// `ibv_post_recv` fails.
    PostRecv,
    /// `ibv_post_send` fails for more than a header.
    PostSend,
    /// `ibv_post_send` fails for a lone header.
    PostAck,
    /// `ROUTE_RESOLVED` becomes `ROUTE_ERROR`.
    RouteError,
    /// `ROUTE_RESOLVED` is lost, so that the attempt hangs.
    RouteHangs,
    /// `ROUTE_RESOLVED` becomes `UNREACHABLE`.
    Unreachable,
    /// The queue pair is flushed just before `ESTABLISHED` is seen.
    EarlyFlush,
    /// `DISCONNECTED` becomes `ADDR_CHANGE`.
    AddrChange,
    /// `DISCONNECTED` becomes `TIMEWAIT_EXIT`.
    TimewaitExit,
    /// `DISCONNECTED` becomes a second `ESTABLISHED`.
    EstablishedAgain,
    /// `DISCONNECTED` becomes a second `ROUTE_RESOLVED`.
    RouteAgain,
    /// A request on InfiniBand or RoCE has no path record.
    NoPath,
    /// A request is on no device that the library knows.
    NoDevice,
    /// A completion is followed by a fatal event on its queue pair.
    QpFatal,
    /// A send completes with an error.
    SendError,
    /// A receive completes with an error.
    RecvError,
    /// A SEND is cut to less than a header.
    CutHeader,
    /// A SEND loses the last byte of its payload.
    CutPayload,
    /// A SEND has a bit of its header flipped.
    FlipHeader,
}

impl Fault {
    /// Whether to inject this fault now.
    #[inline]
    pub(crate) fn fires(self) -> bool {
        static FOLDER: LazyLock<Option<PathBuf>> =
            LazyLock::new(|| std::env::var_os(FAULTS_VARIABLE).map(PathBuf::from));
        let take = |folder: &PathBuf| std::fs::remove_file(folder.join(<&str>::from(self))).is_ok();
        cfg!(debug_assertions) && FOLDER.as_ref().is_some_and(take)
    }

    /// Fails in place of `call` if this fault fires.
    #[inline]
    pub(super) fn before(self, call: &'static str) -> Result<()> {
        if self.fires() { Err(Error::new(call, libc::EIO)) } else { Ok(()) }
    }
}
