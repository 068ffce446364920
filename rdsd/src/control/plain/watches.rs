//! Telling a client which sends must wait, and when a flush is complete, with no frame held up.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::sync::atomic::Ordering::Acquire;

use rds_ipc::shm::MAX_DESTINATIONS;
use rds_ipc::{Blocked, Proxy};
use rustc_hash::FxHashSet;

use super::super::stream::Stream;
use super::reply::News;
use super::session::Session;

pub(super) struct Watches<'a> {
    session: &'a Session,
    stream: &'a Stream,
    /// What the client has been told is blocked. It changes only once the news is written, so that
    /// no `blocked` can overtake an `unblocked`.
    blocked: RefCell<FxHashSet<Blocked>>,
    /// The socket's progress count when all of those last held.
    checked_at: Cell<Option<u32>>,
    /// The frame that has asked to hear of the next flush.
    awaits_flush: Cell<Option<u64>>,
}

impl<'a> Watches<'a> {
    pub(super) fn new(session: &'a Session, stream: &'a Stream, awaits_flush: bool) -> Self {
        let (blocked, checked_at) = Default::default();
        Self {
            session,
            stream,
            blocked,
            checked_at,
            awaits_flush: awaits_flush.then_some(0).into(),
        }
    }

    /// Tells the client, unless it knows.
    pub(super) async fn block(&self, blocked: Blocked) {
        // Past this many ports, the limits for hosts are enough.
        let is_crowded =
            matches!(blocked, Blocked::Port(_)) && self.blocked.borrow().len() >= MAX_DESTINATIONS;
        if is_crowded || self.blocked.borrow().contains(&blocked) {
            return;
        }
        self.session.reply(self.stream, &News::Blocked(blocked.into())).await;
        self.blocked.borrow_mut().insert(blocked);
        self.checked_at.set(None);
        self.session.wake();
    }

    pub(super) fn await_flush(&self, frame: u64) {
        self.awaits_flush.set(Some(frame));
        self.session.wake();
    }

    pub(super) async fn report(&self) -> Infallible {
        loop {
            let (ended, flushed) = self
                .session
                .until(|proxy| {
                    let (ended, flushed) = (self.ended(proxy), self.flushed(proxy));
                    (!ended.is_empty() || flushed.is_some()).then_some((ended, flushed))
                })
                .await;
            for blocked in ended {
                self.session.reply(self.stream, &News::Unblocked(blocked.into())).await;
                self.blocked.borrow_mut().remove(&blocked);
            }
            if let Some(frame) = flushed {
                self.session.reply(self.stream, &News::Flushed { frame }).await;
            }
        }
    }

    fn ended(&self, proxy: &Proxy) -> Vec<Blocked> {
        let progress = Some(proxy.endpoint().daemon_page().send_progress().load(Acquire));
        let blocked = self.blocked.borrow();
        if blocked.is_empty() || self.checked_at.replace(progress) == progress {
            return Vec::new();
        }
        let ended = blocked.iter().copied().filter(|&blocked| !proxy.holds(blocked)).collect();
        self.session.announce(proxy);
        ended
    }

    fn flushed(&self, proxy: &Proxy) -> Option<u64> {
        let asking = self.awaits_flush.get().filter(|_| proxy.endpoint().is_flushed())?;
        self.awaits_flush.set(None);
        // The frame that asked does not count as done while its reply is being written.
        Some(asking.max(self.session.frames_done.get()))
    }
}
