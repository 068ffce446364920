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
    /// Making a queue pair fails.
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
    /// On InfiniBand or RoCE, the queue pair is flushed as a request is accepted.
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

/// A way in which a device may behave, injected like a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Quirk {
    /// A queue pair is granted a quarter of the inline size that it asks for.
    LessInline,
    /// `ibv_destroy_qp` waits for [`Quirk::DestroyEnds`].
    SlowDestroy,
    /// A call that [`Quirk::SlowDestroy`] holds up goes on.
    DestroyEnds,
}

/// Removes the file that asks for a fault, and says whether there was one.
#[inline]
fn take(name: &str) -> bool {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os(FAULTS_VARIABLE).map(PathBuf::from));
    let remove = |folder: &PathBuf| std::fs::remove_file(folder.join(name)).is_ok();
    cfg!(debug_assertions) && FOLDER.as_ref().is_some_and(remove)
}

impl Quirk {
    pub(super) fn fires(self) -> bool {
        take(self.into())
    }
}

impl Fault {
    /// Whether to inject this fault now.
    #[inline]
    pub(crate) fn fires(self) -> bool {
        take(self.into())
    }

    /// Fails in place of `call` if this fault fires.
    #[inline]
    pub(super) fn before(self, call: &'static str) -> Result<()> {
        if self.fires() { Err(Error::new(call, libc::EIO)) } else { Ok(()) }
    }
}
