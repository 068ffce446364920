//! What TCP knows of a link, and what that says of the path beneath it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Failure, Reason};

/// Every path in use carries packets with this much payload, so only longer ones can show that a
/// path drops large packets. It is IPv6's least MTU, less the headers.
const SMALL_PAYLOAD: u64 = 1200;
/// One retransmission timeout can be chance.
const REPEATED_TIMEOUTS: u8 = 2;

/// The part of Linux's `TCP_INFO` that helps to tell why a link is slow or silent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TcpStats {
    /// Segments sent again, in the link's whole life.
    pub retransmissions: u32,
    /// Retransmission timeouts in a row: zero once the peer acknowledges anything new.
    pub timeouts: u8,
    /// The smoothed round trip.
    pub round_trip_us: u32,
    /// The maximum segment size for sending.
    pub mss: u32,
    /// The MTU that this host believes the path to have.
    pub path_mtu: u32,
    /// Bytes that the peer's TCP has acknowledged.
    pub acknowledged_bytes: u64,
    /// Bytes written that it has not.
    pub unacknowledged_bytes: u64,
    /// Bytes that have arrived in order.
    pub received_bytes: u64,
    /// Packets that arrived ahead of a missing one. Zero before Linux 5.4.
    pub out_of_order_packets: u32,
}

impl TcpStats {
    /// Whether TCP keeps timing out on large segments from the first `offset` bytes of the stream.
    ///
    /// If those were written just as small packets were seen to pass, as in a handshake, the path
    /// is an MTU black hole. For later bytes it could as well have stopped passing anything.
    pub fn is_stuck_before(&self, offset: u64) -> bool {
        let stuck = offset.saturating_sub(self.acknowledged_bytes).min(self.unacknowledged_bytes);
        self.timeouts >= REPEATED_TIMEOUTS && stuck.min(self.mss.into()) > SMALL_PAYLOAD
    }

    /// For a link that was given up before it came up: the signs of a black hole, if it has them.
    /// All its bytes have followed TCP's handshake at once. With TLS, each end's first are long.
    pub fn black_hole_in_handshake(&self) -> Option<BlackHole> {
        let lacks_start = self.out_of_order_packets > 0 && self.received_bytes < SMALL_PAYLOAD;
        let outbound = self.is_stuck_before(u64::MAX).then_some(BlackHole::Outbound);
        outbound.or(lacks_start.then_some(BlackHole::Inbound))
    }
}

/// The direction in which a path drops large packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlackHole {
    /// From this host.
    Outbound,
    /// To it.
    Inbound,
}

impl BlackHole {
    /// The failure that takes the place of one with this `detail`.
    pub fn failure(self, detail: &str, stats: &TcpStats) -> Failure {
        let sign = match self {
            Self::Outbound => "small packets reach the peer, and large ones do not",
            Self::Inbound => "small packets come from the peer, and large ones do not",
        };
        Reason::TcpMtuBlackHole.with(format_args!("{sign}; {detail}; {stats}"))
    }
}

/// The form that ends a drop's detail.
impl fmt::Display for TcpStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "TCP: retransmissions {}, round trip {:.3} ms, MSS {}, unacknowledged bytes {}",
            self.retransmissions,
            f64::from(self.round_trip_us) / 1e3,
            self.mss,
            self.unacknowledged_bytes,
        )
    }
}
