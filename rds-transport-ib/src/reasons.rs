//! Which drop reason a failure has.

use std::fmt::Display;
use std::io;

use rds_proto::DropReason::{self, *};
use rds_proto::cm::Reject;
use rds_proto::{Failure, TransportKind};

use crate::framing::BadFragment;
use crate::verbs::cm::{CmEvent, CmEventKind};

/// InfiniBand's reject reason for "the application said no".
const CONSUMER_REJECT: i32 = 28;

/// Gives a failure iWARP's own reason, where it has one. The rest of the crate uses InfiniBand's.
pub fn for_transport(kind: TransportKind, mut failure: Failure) -> Failure {
    if kind == TransportKind::Iwarp {
        failure.reason = match failure.reason {
            IbQpEvent => IwQpEvent,
            IbPasSetupQpFail => IwPasSetupQpFail,
            IbRdmaAcceptFail => IwRdmaAcceptFail,
            IbActSetupQpFail => IwActSetupQpFail,
            IbRdmaConnectFail => IwRdmaConnectFail,
            IbPostRecvFail => IwPostRecvFail,
            IbSendAckFail => IwSendAckFail,
            IbHeaderMissing => IwHeaderMissing,
            IbHeaderCorrupted => IwHeaderCorrupted,
            IbFragHeaderMismatch => IwFragHeaderMismatch,
            IbRecvCompErr => IwRecvCompErr,
            IbSendCompErr => IwSendCompErr,
            shared => shared,
        };
    }
    failure
}

/// For `map_err`.
pub fn because<E: Display>(reason: DropReason) -> impl Fn(E) -> Failure {
    move |error| reason.with(error)
}

pub fn of_fragment(bad: BadFragment) -> Failure {
    match bad {
        BadFragment::NoHeader(_) => IbHeaderMissing,
        BadFragment::Checksum(_) | BadFragment::Header(..) => IbHeaderCorrupted,
        BadFragment::Stranger { .. } | BadFragment::Length { .. } => IbFragHeaderMismatch,
    }
    .with(bad)
}

/// Whether the peer's RDS itself rejected. The reason does not tell, as iWARP has none and the CM
/// gives the consumer's when it has the port but not the address. Only RDS sends data, though.
pub fn is_consumer_reject(event: &CmEvent) -> bool {
    event.kind == CmEventKind::Rejected
        && (event.status == CONSUMER_REJECT || event.status < 0)
        && event.private_data.iter().any(|&byte| byte != 0)
}

/// Whether this may be from a kernel that speaks only version 3.1. The CM says the same when it has
/// the port but not the address.
pub fn is_reject_without_data(event: &CmEvent) -> bool {
    event.kind == CmEventKind::Rejected
        && event.status == CONSUMER_REJECT
        && !is_consumer_reject(event)
}

/// Everything that an event which ends a link has to tell.
pub fn of_cm_event(event: &CmEvent, doing: impl Display) -> Failure {
    let reason = match event.kind {
        CmEventKind::AddrError => IbAddrErr,
        CmEventKind::RouteError => IbRouteErr,
        CmEventKind::ConnectError => IbConnectErr,
        CmEventKind::Rejected if is_consumer_reject(event) => IbConsumerDefinedRej,
        CmEventKind::Rejected => IbRejectedEvent,
        CmEventKind::Response | CmEventKind::Established => IbNotConnectingState,
        CmEventKind::Disconnected => IbDisconnectedEvent,
        CmEventKind::DeviceRemoval => IbUmmod,
        CmEventKind::AddrChange => IbAddrChange,
        CmEventKind::TimewaitExit => IbTimewaitExit,
        CmEventKind::AddrResolved | CmEventKind::RouteResolved | CmEventKind::Other => InvConnState,
    };
    let status = match event.status {
        0 => String::new(),
        errno @ ..0 => format!(", status {}", io::Error::from_raw_os_error(errno.saturating_neg())),
        code if event.kind == CmEventKind::Rejected => {
            format!(", reject reason {code} ({})", reject_reason(code))
        }
        code => format!(", status {code}"),
    };
    let data = match event.kind {
        CmEventKind::Rejected => format!(", reject data: {}", Reject::parse(&event.private_data)),
        _ => String::new(),
    };
    reason.with(format!("CM event {} while {doing}{status}{data}", event.name))
}

/// The reasons of the InfiniBand specification's REJ message that are met in practice.
fn reject_reason(code: i32) -> &'static str {
    match code {
        1 => "the peer has no queue pair to spare",
        3 => "the peer is out of resources",
        4 => "the peer gave up",
        6 => "the peer knows no such connection",
        8 => "nothing listens on the port",
        10 => "stale connection",
        12 => "invalid GID",
        13 => "invalid LID",
        14 => "invalid service level",
        15 => "invalid traffic class",
        26 => "invalid MTU",
        CONSUMER_REJECT => "consumer defined",
        _ => "see the InfiniBand specification",
    }
}
