//! Why a connection dropped.
//!
//! [`Reason`] lists every cause. [`DropReason`] has those of the first release, and cannot grow, as
//! programs may match it exhaustively. In a [`Failure`], a later reason is the nearest of those,
//! with its own name at the start of the detail.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, FromRepr, IntoStaticStr};

/// The part of the system that a [`DropReason`] comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ReasonGroup {
    /// Any transport.
    Core,
    /// Setting up an InfiniBand or RoCE link.
    IbConnect,
    /// Events of the RDMA connection manager.
    IbEvent,
    /// Sending and receiving on InfiniBand or RoCE.
    IbData,
    /// Devices and bonding.
    IbDevice,
    /// iWARP.
    Iwarp,
    /// TCP.
    Tcp,
}

macro_rules! reasons {
    (
        $($code:literal $name:ident $group:ident $text:literal $advice:literal)*
        [$($new_code:literal $new:ident $nearest:ident $new_text:literal $new_advice:literal)*]
    ) => {
        /// The cause of a drop, as the first release knew them. Codes 0 to 56 and their names are
        /// those of Oracle's kernel. [`Reason`] has the later ones too.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Display, EnumIter, EnumString, FromRepr, IntoStaticStr)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        #[repr(u8)]
        pub enum DropReason {
            $(#[doc = $text] $name = $code,)*
        }

        impl DropReason {
            /// Where it comes from.
            pub fn group(self) -> ReasonGroup {
                match self { $(Self::$name => ReasonGroup::$group,)* }
            }
        }

        /// The cause of a drop, as reports and events name it. New reasons are only ever appended.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Display, EnumIter, EnumString, FromRepr, IntoStaticStr)]
        #[strum(serialize_all = "snake_case")]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $text] $name = $code,)*
            $(#[doc = $new_text] $new = $new_code,)*
        }

        impl Reason {
            /// Itself if the first release had it, and otherwise the reason that it is treated like.
            pub fn nearest(self) -> DropReason {
                match self {
                    $(Self::$name => DropReason::$name,)*
                    $(Self::$new => DropReason::$nearest,)*
                }
            }

            /// A few words for a log line.
            pub fn text(self) -> &'static str {
                match self { $(Self::$name => $text,)* $(Self::$new => $new_text,)* }
            }

            /// What to check.
            pub fn advice(self) -> &'static str {
                match self { $(Self::$name => $advice,)* $(Self::$new => $new_advice,)* }
            }
        }

        impl From<DropReason> for Reason {
            fn from(reason: DropReason) -> Self {
                match reason { $(DropReason::$name => Self::$name,)* }
            }
        }
    };
}

reasons! {
    0 Default Core "unknown reason (default_state)"
        "No cause was recorded. rdsd never reports this; it exists for the kernel's numbering."
    1 UserReset Core "user reset"
        "Someone ran rds-ctl reset or set RDS_CONN_RESET; the detail names the user and process."
    2 InvConnState Core "invalid connection state"
        "A transport reported an event that the connection's state rules out. Report it with the detail."
    3 DownTransitionFail Core "failure to move to DOWN state"
        "The kernel's teardown raced with another state change. Report it with the log."
    4 ConnDestroy Core "connection destroy"
        "The connection was removed on purpose, because its address is no longer served or allowed."
    5 ZeroLaneDown Core "zero lane went down"
        "Lane 0 to this peer dropped while this lane was connecting. Look at lane 0's reason."
    6 ConnConnectFail Core "conn_connect failure"
        "Check that the peer runs rdsd or kernel RDS, and that routes and firewalls let its port through."
    7 HbTimeout Core "hb timeout"
        "The peer fell silent. Check that its host is up, its daemon is not stopped, and the path passes packets."
    8 ReconnectTimeout Core "reconnect timeout"
        "An attempt got no answer in time. Check for a firewall that drops packets, or a stopped peer."
    9 IbConnDropRace IbConnect "race between ESTABLISHED event and drop"
        "The link was dropped just as it was established. Look at the drop before this one."
    10 IbNotConnectingState IbConnect "conn is not in CONNECTING state"
        "A link was established that nobody was waiting for. Harmless unless it repeats."
    11 IbQpEvent IbConnect "qp event"
        "The adapter reported a fatal queue pair event. Check dmesg and the adapter's firmware."
    12 IbBaseConnDown IbConnect "base conn down"
        "The peer asked for this lane while lane 0 was down. Look at lane 0's reason."
    13 IbReqWhileConnUp IbConnect "incoming REQ in CONN_UP state"
        "The peer lost the connection first and asked for a new one. Its own log has the cause."
    14 IbReqWhileConnecting IbConnect "incoming REQ in CONNECTING state"
        "Both sides connected at once and this side yielded. Harmless unless it repeats."
    15 IbPasSetupQpFail IbConnect "passive setup_qp failure"
        "No queue pair could be made for the peer's request. Check the locked-memory limit and rdma.* depths."
    16 IbRdmaAcceptFail IbConnect "rdma_accept failure"
        "The peer's request could not be accepted; it may have given up. Check the errno and the peer's log."
    17 IbActSetupQpFail IbConnect "active setup_qp failure"
        "No queue pair could be made to connect with. Check the locked-memory limit and rdma.* depths."
    18 IbRdmaConnectFail IbConnect "rdma_connect failure"
        "The connect request could not be sent. Check the errno and the port's state with ibv_devinfo."
    19 IbSetIbPathFail IbEvent "rdma_set_ib_paths failure"
        "The path or type of service could not be set. Check the subnet manager's QoS settings."
    20 IbResolveRouteFail IbEvent "resolve_route failure"
        "Route resolution could not start. Check the port's state and the subnet manager."
    21 IbRdmaCmIdMismatch IbEvent "detected rdma_cm_id mismatch"
        "An event arrived for a link that had been replaced. Harmless unless it repeats."
    22 IbRouteErr IbEvent "ROUTE_ERROR event"
        "No path to the peer was found. Check the subnet manager, and compare the subnet with rds-fabric."
    23 IbAddrErr IbEvent "ADDR_ERROR event"
        "The peer's address did not resolve. Check that it is up, answers ARP and is on an RDMA interface."
    24 IbConnectErr IbEvent "CONNECT_ERROR or UNREACHABLE or DEVICE_REMOVE event"
        "The peer was unreachable or the device went away. Check cables and ports; rds-fabric shows what changed."
    25 IbConsumerDefinedRej IbEvent "CONSUMER_DEFINED reject"
        "The peer's RDS refused: a connect race, a protocol version or its list of allowed peers. See its log."
    26 IbRejectedEvent IbEvent "REJECTED event"
        "The peer's host refused, usually because no RDS listens there. Check rdsd or rds_rdma on it."
    27 IbAddrChange IbEvent "ADDR_CHANGE event"
        "The local address moved or was removed. Check bonding, and whatever manages the interface."
    28 IbDisconnectedEvent IbEvent "DISCONNECTED event"
        "The peer closed the connection. Its own log has the cause."
    29 IbTimewaitExit IbEvent "TIMEWAIT_EXIT event"
        "The link ended without a disconnect being seen. Check the peer's log."
    30 IbPostRecvFail IbData "post_recv failure"
        "A receive buffer could not be posted. Check the errno and dmesg for adapter faults."
    31 IbSendAckFail IbData "send_ack failure"
        "An acknowledgement could not be posted. Check the errno and dmesg for adapter faults."
    32 IbHeaderMissing IbData "no header in incoming msg"
        "The peer sent less than a header. Check what software it runs."
    33 IbHeaderCorrupted IbData "corrupted header in incoming msg"
        "A header failed its checksum or makes no sense. Check the memory and adapters of both hosts."
    34 IbFragHeaderMismatch IbData "fragment header mismatch"
        "A fragment did not belong to its message or had the wrong size. Check what software the peer runs."
    35 IbRecvCompErr IbData "recv completion error"
        "A receive failed; the detail has the status. Check port error counters and the peer's log."
    36 IbSendCompErr IbData "send completion error"
        "A send failed; retries exceeded means that the path or peer is gone. rds-fabric shows what changed."
    37 IbPostSendFail IbData "post_send failure"
        "A send could not be posted. Check the errno and dmesg for adapter faults."
    38 IbUmmod IbDevice "rds_rdma module unload"
        "The RDMA device or its driver was removed. The connection resumes when it returns."
    39 IbActiveBondFailover IbDevice "active bonding failover"
        "A port failed and its address moved to another. Check its cable and switch port; rds-fabric shows what changed."
    40 IbLoopbackConnDrop IbDevice "corresponding loopback conn drop"
        "The other half of a same-host connection was dropped by a failover. Look at that half's reason."
    41 IbActiveBondFailback IbDevice "active bonding failback"
        "An address returned to its home port. Nothing is wrong."
    42 IwQpEvent Iwarp "qp_event"
        "The adapter reported a fatal queue pair event. Check dmesg and the TCP path beneath iWARP."
    43 IwReqWhileConnecting Iwarp "incoming REQ in connecting state"
        "Both sides connected at once and this side yielded. Harmless unless it repeats."
    44 IwPasSetupQpFail Iwarp "passive setup_qp failure"
        "No queue pair could be made for the peer's request. Check the locked-memory limit and rdma.* depths."
    45 IwRdmaAcceptFail Iwarp "rdma_accept failure"
        "The peer's request could not be accepted; it may have given up. Check the errno and the peer's log."
    46 IwActSetupQpFail Iwarp "active setup_qp failure"
        "No queue pair could be made to connect with. Check the locked-memory limit and rdma.* depths."
    47 IwRdmaConnectFail Iwarp "rdma_connect failure"
        "The connect request could not be sent. Check the errno and the port's state with ibv_devinfo."
    48 IwPostRecvFail Iwarp "post_recv failure"
        "A receive buffer could not be posted. Check the errno and dmesg for adapter faults."
    49 IwSendAckFail Iwarp "send_ack failure"
        "An acknowledgement could not be posted. Check the errno and dmesg for adapter faults."
    50 IwHeaderMissing Iwarp "no header in incoming msg"
        "The peer sent less than a header. Check what software it runs."
    51 IwHeaderCorrupted Iwarp "corrupted header in incoming msg"
        "A header failed its checksum or makes no sense. Check the memory and adapters of both hosts."
    52 IwFragHeaderMismatch Iwarp "fragment header mismatch"
        "A fragment did not belong to its message or had the wrong size. Check what software the peer runs."
    53 IwRecvCompErr Iwarp "recv completion error"
        "A receive failed; the detail has the status. Check port error counters and the peer's log."
    54 IwSendCompErr Iwarp "send completion error"
        "A send failed; the detail has the status. Check the peer and the TCP path beneath iWARP."
    55 TcpStateClose Tcp "sk_state to TCP_CLOSE"
        "The peer or something on the path closed the TCP connection. The peer's log has the cause."
    56 TcpSendFail Tcp "tcp_send failure"
        "Writing to the TCP connection failed; the detail has the errno. Check the peer's log and the path."
    57 TcpBadFrame Tcp "malformed frame on TCP"
        "The peer sent something that is not RDS; the detail shows the header. Check what connects to the port."
    58 TcpReplaced Tcp "peer opened a new TCP connection"
        "The peer lost the connection first and made a new one. Its own log has the cause."
    59 PeerRefused Core "peer is not allowed"
        "The peer's address is outside peers.allow. Add it there if it belongs."
    60 PeerRestart Core "peer lost its state"
        "The peer came back without its state, after a reboot or with a new state folder. Messages it held are gone."
    61 DaemonRestart Core "this daemon stopped"
        "rdsd was stopped, upgraded or killed, and took over its state again. If nobody meant that, check the journal."
    62 Reconfigured Core "configuration changed"
        "A live change needed a new link. Nothing is wrong."
    63 LocalAddrLost Core "local address removed or moved"
        "Something other than rdsd removed or moved the local address. Check what manages the interface."
    [
        64 TlsExpired PeerRefused "certificate has expired"
            "The detail says whose. Renew it and run rds-ctl reload on that host; if it is current, check both clocks."
        65 TlsNotYetValid PeerRefused "certificate is not valid yet"
            "The detail says whose. Check the clocks of both hosts, and of the one that made the certificate."
        66 TlsUnknownIssuer PeerRefused "certificate is from an unknown CA"
            "The refusing host needs that CA in tls.ca, and the other any intermediate CAs in tls.certificate."
        67 TlsWrongAddress PeerRefused "certificate is for another address"
            "A certificate needs an IP subjectAltName for each address that peers see its host at. Make one that has it."
        68 TlsRevoked PeerRefused "certificate is revoked"
            "It is in the refusing host's tls.crl. If its host belongs, give that a new key and certificate."
        69 TlsPlainRefused PeerRefused "peer without TLS was refused"
            "Give the peer a certificate, or add it to tls.plaintext_peers, as kernels and RDMA peers must be."
        70 TlsRequired TcpBadFrame "peer requires TLS"
            "This host has no certificate. Set up [tls] here, or add this host to the peer's tls.plaintext_peers."
        71 TlsBadCertificate PeerRefused "certificate is missing or unusable"
            "The detail on the refusing host says what is wrong with it. rds-ctl certs makes one that works."
        72 TlsHandshake ConnConnectFail "TLS handshake failed"
            "The other end stalled, or does not speak TLS 1.3. Check what connects to the port, and the path's MTU."
        73 TlsBadRecord TcpBadFrame "TLS record was damaged"
            "Bytes were changed on the way, and none of them was delivered. Check the path, and both hosts' memory."
        74 DialBackFailed ConnConnectFail "peer could not be dialled back"
            "The peer connected, but takes no connection. A kernel or an older rdsd needs its port open, and no NAT."
        75 NoDialBack ReconnectTimeout "peer did not dial back"
            "The peer's log has the cause. A kernel or an older rdsd needs this host's port open, and no NAT."
        76 TcpMtuBlackHole HbTimeout "path drops large packets"
            "Lower the MTU on both hosts to the path's (ping -M do -s SIZE finds it), let ICMP through, or set net.ipv4.tcp_mtu_probing=1."
    ]
}

impl Reason {
    /// Its number.
    pub fn code(self) -> u8 {
        self as u8
    }

    /// Its stable name, such as `tls_expired`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The name of the part of the system that it comes from: a [`ReasonGroup`]'s, or `tls`.
    pub fn group(self) -> &'static str {
        match self.name().split_once('_') {
            Some((group @ ("tls" | "tcp"), _)) => group,
            _ => self.nearest().group().into(),
        }
    }

    /// Adds what else is known. [`Failure::cause`] gives both back.
    pub fn with(self, detail: impl fmt::Display) -> Failure {
        match self.nearest() {
            same if Self::from(same) == self => same.with(detail),
            nearest => nearest.with(format_args!("{self}: {detail}")),
        }
    }
}

impl DropReason {
    /// A few words for a log line.
    pub fn text(self) -> &'static str {
        Reason::from(self).text()
    }

    /// What to check.
    pub fn advice(self) -> &'static str {
        Reason::from(self).advice()
    }

    /// Its number.
    pub fn code(self) -> u8 {
        self as u8
    }

    /// Its stable name, such as `hb_timeout`.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Why rdsd can never report it, if that is so.
    pub fn why_unreachable(self) -> Option<&'static str> {
        Some(match self {
            Self::Default => "Going down takes a cause as an argument, so there is always one.",
            Self::DownTransitionFail => {
                "One thread owns every connection, so no change of state can race with another."
            }
            Self::IbRdmaCmIdMismatch => {
                "A link keeps one CM id for life, and releasing that discards its pending events."
            }
            _ => return None,
        })
    }

    /// Adds what else is known.
    pub fn with(self, detail: impl fmt::Display) -> Failure {
        Failure { reason: self, detail: detail.to_string() }
    }
}

/// A reason, and everything else known about one failure: the errno, status or offending header.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct Failure {
    /// The cause.
    pub reason: DropReason,
    /// Free text for a person.
    pub detail: String,
}

impl Failure {
    /// The exact reason, and the detail that goes with it.
    pub fn cause(&self) -> (Reason, &str) {
        let own = Reason::from(self.reason);
        let named =
            self.detail.split_once(": ").and_then(|(name, rest)| Some((name.parse().ok()?, rest)));
        let is_finer =
            |&(reason, _): &(Reason, _)| reason != own && reason.nearest() == self.reason;
        named.filter(is_finer).unwrap_or((own, &self.detail))
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn every_reason_comes_back_from_its_failure_with_the_detail_as_it_was() {
        for reason in Reason::iter() {
            for detail in ["", "plain", "hb_timeout: nested", &format!("{reason}: twice")] {
                assert_eq!(reason.with(detail).cause(), (reason, detail));
            }
        }
        assert_eq!(Reason::TlsExpired.with("x"), DropReason::PeerRefused.with("tls_expired: x"));
    }
}
