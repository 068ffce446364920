//! What the parts of a proxy share.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Poll, Waker};

use rds_ipc::Proxy;
use serde::Serialize;
use tokio::sync::Mutex;

use super::super::stream::Stream;
use crate::engine::{Handle, SocketNumber};

pub(super) struct Session {
    pub(super) proxy: RefCell<Proxy>,
    pub(super) number: SocketNumber,
    pub(super) address: SocketAddr,
    pub(super) is_resumable: bool,
    pub(super) engine: Handle,
    /// How many of the client's frames have been dealt with, and answered if they need that.
    pub(super) frames_done: Cell<u64>,
    /// Of the proxy's task. The engine has it too.
    waker: Waker,
    /// Keeps one part's frames from cutting into another's.
    writing: Mutex<()>,
}

impl Session {
    pub(super) fn new(
        proxy: Proxy,
        number: SocketNumber,
        address: SocketAddr,
        is_resumable: bool,
        engine: &Handle,
        waker: Waker,
    ) -> Self {
        Self {
            proxy: RefCell::new(proxy),
            number,
            address,
            is_resumable,
            engine: engine.clone(),
            frames_done: Cell::new(0),
            waker,
            writing: Mutex::new(()),
        }
    }

    /// Waits until `attempt` gives something. It runs whenever the task does, which the engine sees
    /// to after each change to the socket.
    pub(super) async fn until<T>(&self, mut attempt: impl FnMut(&mut Proxy) -> Option<T>) -> T {
        poll_fn(|_| attempt(&mut self.proxy.borrow_mut()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Has the other parts look again at what they wait for.
    pub(super) fn wake(&self) {
        self.waker.wake_by_ref();
    }

    /// Makes sure that the engine sees a change to the socket's queues.
    pub(super) fn announce(&self, proxy: &Proxy) {
        proxy.announce(|| self.engine.with(|engine| engine.watch_for_proxy(self.number)));
    }

    pub(super) async fn write(&self, stream: &Stream, frames: &[u8]) -> io::Result<()> {
        let _writing = self.writing.lock().await;
        stream.write(frames, &[]).await
    }

    /// Errors are ignored: a client that has stopped reading may still have sent frames to handle.
    pub(super) async fn reply(&self, stream: &Stream, reply: &impl Serialize) {
        let _writing = self.writing.lock().await;
        let _ = stream.reply(reply, &[]).await;
    }
}
