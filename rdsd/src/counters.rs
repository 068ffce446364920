//! Totals since the daemon started. The names are part of `rds-info --json`, and at most 31 bytes
//! long so that they fit Linux's `RDS_INFO_COUNTERS`.

macro_rules! counters {
    ($($(#[doc = $doc:literal])* $name:ident,)*) => {
        #[derive(Debug, Default)]
        pub(crate) struct Counters {
            $($(#[doc = $doc])* pub(crate) $name: u64,)*
        }

        impl Counters {
            pub(crate) fn all(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Messages taken from sockets.
    send_messages,
    /// Their payload.
    send_bytes,
    /// Messages that were sorted by destination on their way from a socket.
    send_sorted,
    /// Messages that peers have acknowledged.
    send_acknowledged,
    /// Messages written again after a drop.
    send_retransmitted,
    /// Messages that waited in a backlog for room at their port.
    send_backlogged,
    /// Messages whose deadline passed before they could be written.
    send_expired,
    /// Messages that their sender cancelled.
    send_cancelled,
    /// Messages of closed sockets that were still queued when the linger time ran out.
    send_drop_linger,
    /// Messages for a peer that is not allowed, or from an address that is not served.
    send_drop_unreachable,
    /// Operations, and their messages, that a peer could not take or a kernel's link did not finish.
    send_drop_operation,
    /// Messages that a peer reported as having found no socket.
    send_undelivered,
    /// Times that a socket's messages had to wait for memory, state space or a connection.
    send_stalls,
    /// Messages given to sockets.
    recv_messages,
    /// Their payload.
    recv_bytes,
    /// Messages that direct placement read from a link straight into a receive ring.
    recv_landed,
    /// Pings answered.
    recv_ping,
    /// Retransmissions that had arrived before.
    recv_duplicates,
    /// Messages for a port with no socket.
    recv_drop_no_sock,
    /// Messages that a socket had not read when it closed.
    recv_drop_unread,
    /// Messages from a kernel's dying link, answers and notices, for which there was no room.
    recv_drop_no_room,
    /// Times that a request for room at a local port had to wait.
    recv_grant_waits,
    /// Times that a connection was paused: a peer that takes no grants had filled a port to its
    /// hard cap, or the state folder was full.
    recv_pauses,
    /// Reads that sockets here have started.
    rdma_reads,
    /// Writes.
    rdma_writes,
    /// Atomics.
    rdma_atomics,
    /// Those operations that have succeeded.
    rdma_succeeded,
    /// Those that have ended in any other way.
    rdma_failed,
    /// Operations of peers that were carried out on memory here.
    rdma_served,
    /// Those that were not, or may not have been.
    rdma_refused,
    /// Times that a process left such operations waiting for too long.
    rdma_timeouts,
    /// Times that a local port became congested.
    cong_ports_marked,
    /// Congestion maps sent.
    cong_update_queued,
    /// Congestion maps received.
    cong_update_received,
    /// Times that a connection came up.
    conn_up,
    /// Times that one dropped.
    conn_reset,
    /// Attempts that failed.
    conn_attempts_failed,
    /// Connections that were forgotten, as nothing needed them.
    conn_forgotten,
    /// Incoming links turned away by `peers.allow` or a limit.
    conn_refused,
    /// Reads from links that returned bytes.
    link_reads,
    /// Those of them that brought 16 KiB or more.
    link_long_reads,
    /// Those of them that brought one short message by itself, as in a conversation.
    link_lone_reads,
    /// Writes to links.
    link_writes,
    /// Those of them that were long, as in a stream.
    link_long_writes,
    /// Those of them that were zero-copy sends.
    link_loans,
    /// Those of them that had short messages packed into bundles.
    link_bundled_writes,
    /// Sockets made.
    sockets_opened,
    /// Sockets taken over from an earlier daemon.
    sockets_recovered,
    /// Sockets whose client damaged its shared memory.
    sockets_cut_off,
    /// Requests refused by a limit, or for want of descriptors or state space.
    limit_refusals,
    /// Binds that `ports.rules` did not allow.
    bind_denied,
    /// Files of an earlier daemon that could not be used.
    state_set_aside,
    /// Times that the daemon went to sleep.
    sleeps,
}

impl Counters {
    #[inline]
    pub(crate) fn count_sent(&mut self, messages: u64, bytes: u64) {
        self.send_messages += messages;
        self.send_bytes += bytes;
    }

    #[inline]
    pub(crate) fn count_received(&mut self, messages: u64, bytes: u64) {
        self.recv_messages += messages;
        self.recv_bytes += bytes;
    }

    /// Bytes of frames that sockets have sent and received.
    #[inline]
    pub(crate) fn volume(&self) -> u64 {
        let headers =
            (self.send_messages + self.recv_messages) * rds_proto::wire::HEADER_LEN as u64;
        headers + self.send_bytes + self.recv_bytes
    }

    /// Changes whenever a message moves.
    #[inline]
    pub(crate) fn movements(&self) -> u64 {
        self.send_messages
            + self.recv_messages
            + self.recv_ping
            + self.rdma_succeeded
            + self.rdma_served
            + self.send_acknowledged
            + self.link_long_reads
            + self.link_long_writes
    }
}
