//! Making staged changes real, and telling the applications.

use super::{Context, Tables, backpressure};
use crate::state::{Committed, Txn};

/// Stores whatever is staged, and then wakes the readers and senders that it concerns. With nothing
/// staged it costs two comparisons, so call it wherever a [`Committed`] is needed.
#[inline(always)]
pub(crate) fn commit<'t>(tables: &mut Tables, txn: &'t mut Txn, cx: &mut Context) -> Committed<'t> {
    let staged = !txn.is_empty();
    let committed = txn.commit(&mut tables.sockets, &mut tables.peers);
    if staged {
        announce(&committed, tables, cx);
    }
    committed
}

#[inline]
pub(crate) fn commit_if_full(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    if txn.is_full() {
        commit(tables, txn, cx);
    }
}

#[inline(never)]
fn announce(committed: &Committed<'_>, tables: &mut Tables, cx: &mut Context) {
    while let Some(news) = tables.sockets.next_news() {
        if news.arrived {
            if tables.sockets[news.socket].service.is_none() {
                backpressure::review_port(committed, tables, cx, news.socket);
            }
            tables.sockets.wake_readers(committed, news.socket, cx.now);
        }
        if news.made_room {
            tables.sockets.wake_senders(committed, news.socket, cx.now);
        }
    }
    tables.sockets.announce_cleared(committed, cx.now);
}
