//! The daemon's Unix socket.

mod groups;
mod keeper;
mod listener;
mod plain;
mod privileged;
mod requests;
mod stream;
mod trace;

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

pub(crate) use keeper::Keeper;
pub use listener::{Listener, default_path, prepare_folder};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rds_ipc::control::{Refusal, RefusalCode, Reply};
use stream::Stream;
use tokio::net::{UnixListener, UnixStream};

use crate::engine::{Credentials, Handle};
use crate::events::Hub;
use crate::live::Live;

/// What a client's requests act on.
#[derive(Clone)]
pub struct Services {
    /// The sockets and connections.
    pub engine: Handle,
    /// The events.
    pub hub: Hub,
    /// The configuration.
    pub live: Rc<Live>,
}

/// How many control connections each user has.
type ClientCounts = Rc<RefCell<HashMap<u32, u32>>>;

/// One connection, counted against its user's limit until this is dropped.
struct ClientPermit {
    counts: ClientCounts,
    uid: u32,
}

impl ClientPermit {
    fn acquire(counts: &ClientCounts, uid: u32, limit: u32) -> Result<Self, Refusal> {
        let mut users = counts.borrow_mut();
        let count = users.entry(uid).or_default();
        if *count >= limit {
            return Err(RefusalCode::Limit.because(format_args!(
                "user {uid} has reached limits.clients_per_user ({limit})"
            )));
        }
        *count += 1;
        Ok(Self { counts: counts.clone(), uid })
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        let mut users = self.counts.borrow_mut();
        users.entry(self.uid).and_modify(|count| *count -= 1);
        users.retain(|_, count| *count > 0);
    }
}

/// Serves clients for as long as it is polled, each in a local task.
pub async fn serve(listener: UnixListener, services: Services) -> std::convert::Infallible {
    accept_clients(listener, services, ClientCounts::default()).await
}

async fn accept_clients(
    listener: UnixListener,
    services: Services,
    counts: ClientCounts,
) -> std::convert::Infallible {
    // Closed when descriptors run out, which frees one to accept a client and tell it why it is
    // refused. Otherwise the client would wait in the backlog.
    let placeholder = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok();
    let mut reserve = placeholder();
    loop {
        let (accepted, shortage) = match listener.accept().await {
            Ok((stream, _)) => (Some(stream), None),
            Err(error) => {
                drop(reserve.take());
                // Without waiting, or a link could take the descriptor meanwhile.
                let retry = poll_fn(|context| Poll::Ready(listener.poll_accept(context))).await;
                match retry {
                    Poll::Ready(Ok((stream, _))) => (Some(stream), Some(error)),
                    _ => (None, Some(error)),
                }
            }
        };
        let idle =
            accepted.map(|stream| admit(stream, shortage.as_ref(), &counts, &services)).is_none();
        reserve = reserve.or_else(placeholder);
        if idle {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

fn admit(
    stream: UnixStream,
    shortage: Option<&std::io::Error>,
    counts: &ClientCounts,
    services: &Services,
) {
    let Ok(peer) = stream.peer_cred() else { return };
    let client = Credentials { uid: peer.uid(), pid: peer.pid().unwrap_or(0) as u32 };
    let stream = Stream::new(stream);
    let permit = match shortage {
        Some(error) => {
            Err(RefusalCode::Resources.because(format_args!("rdsd cannot take a client: {error}")))
        }
        None => ClientPermit::acquire(
            counts,
            client.uid,
            services.engine.with(|engine| engine.config().limits.clients_per_user),
        ),
    };
    match permit {
        Ok(permit) => {
            let services = services.clone();
            tokio::task::spawn_local(async move {
                let _permit = permit;
                if let Err(error) = requests::serve(stream, client, services).await {
                    tracing::debug!(pid = client.pid, %error, "a client's connection ended");
                }
            });
        }
        Err(refusal) => {
            services.engine.with(|engine| engine.note_refusal(&refusal));
            stream.reject(&Reply::Refused(refusal));
        }
    }
}
