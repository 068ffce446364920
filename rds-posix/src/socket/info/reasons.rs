//! Drop reasons, by the numbers that rds-tools 2.3.11 has names for. Oracle renumbers them from
//! one release to the next, so these are not rdsd's codes.

use rds_client::DropReason::{self, *};

/// Added to the code of a reason that has no number there. `rds-info` prints the sum.
const UNNAMED: u32 = 1000;

/// Each at the index of its number. `None` is a reason that rdsd does not have.
const NUMBERED: [Option<DropReason>; 42] = [
    Some(Default),
    Some(UserReset),
    Some(InvConnState),
    Some(DownTransitionFail),
    Some(ConnDestroy),
    Some(ConnConnectFail),
    Some(HbTimeout),
    Some(ReconnectTimeout),
    None,
    Some(IbConnDropRace),
    Some(IbNotConnectingState),
    Some(IbQpEvent),
    Some(IbReqWhileConnUp),
    Some(IbReqWhileConnecting),
    Some(IbPasSetupQpFail),
    Some(IbRdmaAcceptFail),
    Some(IbActSetupQpFail),
    Some(IbRdmaConnectFail),
    Some(IbResolveRouteFail),
    Some(IbRdmaCmIdMismatch),
    Some(IbRouteErr),
    Some(IbAddrErr),
    Some(IbConnectErr),
    Some(IbConsumerDefinedRej),
    Some(IbRejectedEvent),
    Some(IbAddrChange),
    Some(IbDisconnectedEvent),
    Some(IbTimewaitExit),
    Some(IbPostRecvFail),
    Some(IbSendAckFail),
    Some(IbHeaderMissing),
    Some(IbHeaderCorrupted),
    Some(IbFragHeaderMismatch),
    Some(IbRecvCompErr),
    Some(IbSendCompErr),
    Some(IbPostSendFail),
    Some(IbUmmod),
    Some(IbActiveBondFailover),
    Some(IbLoopbackConnDrop),
    Some(IbActiveBondFailback),
    Some(TcpStateClose),
    Some(TcpSendFail),
];

/// The number for the reason that has this code in rdsd.
pub fn oracle_number(code: u8) -> u32 {
    let index = NUMBERED.iter().position(|reason| reason.map(DropReason::code) == Some(code));
    index.map_or(UNNAMED + u32::from(code), |index| index as u32)
}
