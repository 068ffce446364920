//! From the socket's receive ring to the client. Messages and notices are both **items**.
//!
//! In a resumable socket an item stays in the ring until the client says that it has read it.

use std::cell::Cell;
use std::convert::Infallible;

use rds_ipc::control::{ExtendedReply, Frame, Refusal, RefusalCode};
use rds_ipc::{Item, Proxy};

use super::super::stream::Stream;
use super::session::Session;

/// Items are coalesced into writes of about this size.
const WRITE_SIZE: usize = 64 << 10;
/// No more is written while the client has this much that it has not read.
const WINDOW: usize = 256 << 10;

pub(super) struct Delivery<'a> {
    session: &'a Session,
    stream: &'a Stream,
    /// How many items the client has said that it has read.
    items_read: Cell<u64>,
}

impl<'a> Delivery<'a> {
    pub(super) fn new(session: &'a Session, stream: &'a Stream, items_read: u64) -> Self {
        Self { session, stream, items_read: items_read.into() }
    }

    /// Goes on for as long as the client can be written to, and then waits for ever.
    pub(super) async fn forward(&self) -> Infallible {
        let mut bytes = Vec::new();
        loop {
            self.session.until(|proxy| self.gather(proxy, &mut bytes)).await;
            if self.session.write(self.stream, &bytes).await.is_err() {
                return std::future::pending().await;
            }
            bytes.clear();
        }
    }

    fn gather(&self, proxy: &mut Proxy, bytes: &mut Vec<u8>) -> Option<()> {
        if !proxy.endpoint().is_readable() {
            bytes.shrink_to(4096);
            return None;
        }
        while bytes.len() < WRITE_SIZE
            && proxy.unconsumed_bytes() < WINDOW
            && proxy.show_next(|item| encode(item, bytes))
        {}
        if !self.session.is_resumable {
            proxy.consume(proxy.unconsumed());
        }
        self.after_reading(proxy);
        (!bytes.is_empty()).then_some(())
    }

    /// Takes the client's word that it has read this many items in all.
    pub(super) fn acknowledge(&self, items: u64) -> Result<(), Refusal> {
        let proxy = &mut *self.session.proxy.borrow_mut();
        let count = items.checked_sub(self.items_read.replace(items));
        let count = count.filter(|&count| count <= proxy.unconsumed() as u64);
        proxy.consume(count.ok_or_else(|| miscounted(items))? as usize);
        self.after_reading(proxy);
        self.session.wake();
        Ok(())
    }

    fn after_reading(&self, proxy: &Proxy) {
        if proxy.is_relieved() {
            self.session.announce(proxy);
        }
    }
}

/// Removes the items that a client has read, and had not told the last proxy of.
pub(super) fn catch_up(proxy: &mut Proxy, items_read: u64) -> Result<(), Refusal> {
    let count = (items_read as u32).wrapping_sub(proxy.consumed()) as usize;
    while proxy.unconsumed() < count {
        if proxy.unconsumed_bytes() >= WINDOW || !proxy.show_next(|_| ()) {
            return Err(miscounted(items_read));
        }
    }
    proxy.consume(count);
    Ok(())
}

fn miscounted(items: u64) -> Refusal {
    RefusalCode::Invalid.because(format_args!(
        "{items} items are more than the client was given, or fewer than it had read before"
    ))
}

fn encode(item: Item<'_>, out: &mut Vec<u8>) {
    match item {
        Item::Message(message) => {
            Frame::Datagram { peer: message.source(), wait: true, payload: message.payload }
                .encode(out)
        }
        Item::Notice(notice) => Frame::encode_json(&ExtendedReply::from(notice), out),
        _ => {}
    }
}
