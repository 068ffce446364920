//! Messages that will not be sent after all. Each is counted, and its sender gets the credit back.

use std::net::SocketAddr;

use rds_ipc::control::{Refusal, RefusalCode};

use super::{Counters, Engine, SocketNumber};
use crate::state::Origin;

#[derive(Clone, Copy, Debug)]
pub(super) enum Why {
    Cancelled,
    Linger,
    Unreachable,
}

impl Why {
    pub(super) fn counter(self, counters: &mut Counters) -> &mut u64 {
        match self {
            Self::Cancelled => &mut counters.send_cancelled,
            Self::Linger => &mut counters.send_drop_linger,
            Self::Unreachable => &mut counters.send_drop_unreachable,
        }
    }
}

/// Which of a socket's messages to discard.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    to: Option<SocketAddr>,
    pub(super) why: Why,
}

impl Filter {
    pub(super) fn matches(&self, destination: SocketAddr) -> bool {
        self.to.is_none_or(|to| to == destination)
    }
}

impl Engine {
    /// Discards what a socket has queued, for one destination or all.
    pub fn cancel(&mut self, number: SocketNumber, to: Option<SocketAddr>) -> Result<(), Refusal> {
        let index = self.open_index(number)?;
        if self.sockets[index].address.is_none() {
            return Err(RefusalCode::NotBound.because("the socket is not bound"));
        }
        let to = to.map(|to| SocketAddr::new(to.ip().to_canonical(), to.port()));
        self.discard_sent(index, to, Why::Cancelled);
        // The caller may poll as soon as it has the reply.
        self.read_doorbell(index);
        Ok(())
    }

    /// Counts a message that a plain-mode client wrote before it left, and that never found room.
    pub fn note_abandoned_send(&mut self, bound: SocketAddr) {
        self.counters.send_drop_linger += 1;
        if let Some(suppressed) = self.throttle.admit(self.now) {
            tracing::warn!(%bound, suppressed, "socket.linger ran out: discarded a message of a closed socket");
        }
    }

    pub(super) fn discard_sent(&mut self, index: usize, to: Option<SocketAddr>, why: Why) {
        let filter = Filter { to, why };
        let socket = &self.sockets[index];
        let (number, local) = (socket.number, socket.address.map(|bound| bound.ip()));
        let involved = self.conns.iter().filter(|(_, conn)| {
            let key = conn.protocol.key();
            conn.log.queued() > 0
                && Some(key.local) == local
                && to.is_none_or(|to| to.ip() == key.remote)
        });
        for (conn, remote) in
            involved.map(|(i, conn)| (i, conn.protocol.key().remote)).collect::<Vec<_>>()
        {
            self.discard_runs(conn, why, |origin| {
                origin.socket == number && filter.matches((remote, origin.port).into())
            });
        }
        // Last, as the room just made may be what the rest of the ring was waiting for.
        self.drain(index, Some(filter));
    }

    /// Leaves tombstones on a connection's runs. One that is partly written is still finished.
    pub(super) fn discard_runs(&mut self, index: usize, why: Why, doomed: impl Fn(Origin) -> bool) {
        self.commit();
        let (log, remote) = (&self.conns[index].log, self.conns[index].protocol.key().remote);
        let live =
            log.runs().filter_map(|(at, run)| Some((at, run.origin()?, run.count(), run.charge())));
        for (at, origin, count, charge) in live.filter(|run| doomed(run.1)).collect::<Vec<_>>() {
            self.conns[index].log.cancel(at);
            self.batch.conns.add(index);
            self.batch.extra_words += 1;
            if let Some(&socket) = self.by_number.get(&origin.socket) {
                *why.counter(&mut self.counters) += count;
                self.credit(socket, origin.slot, charge);
                if matches!(why, Why::Unreachable) {
                    (0..count).for_each(|_| {
                        self.notify_undelivered(socket, (remote, origin.port).into())
                    });
                }
            }
            self.commit_if_full();
        }
        self.commit();
        self.release(index);
        self.commit();
        let conn = &mut self.conns[index];
        if conn.protocol.primary().is_none() && conn.log.is_mostly_dead() {
            conn.log.compact();
            conn.writer.rewind(conn.log.start());
            self.batch.conns.add(index);
            self.commit();
        }
    }

    /// Stages the return of a charge to a socket.
    #[inline]
    pub(super) fn credit(&mut self, index: usize, slot: u16, charge: u64) {
        let socket = &mut self.sockets[index];
        self.batch.extra_words += usize::from(socket.credit(slot, charge));
        self.batch.sockets.add(index);
        let uid = socket.uid;
        if !socket.is_open() && socket.outstanding() == 0 {
            self.sweep.look_soon(self.now);
        }
        self.account(uid, charge, 0);
    }
}
