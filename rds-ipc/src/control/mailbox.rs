//! The requests that can go through a socket's [mailbox](crate::shm::mailbox), and their answers.
//!
//! That way needs no path, permission or free descriptor, so a process keeps the use of its sockets
//! whatever it gives up after opening them.
//!
//! ```text
//! request:  kind, 8 bits | detail, 8 bits | port, 16 bits     an address, or two sizes
//! outcome:  0 for done, or a refusal's code | 8 bits unused | the length of its text
//! ```

use std::net::{IpAddr, SocketAddr};

use rds_proto::TransportKind;

use super::{Refusal, RefusalCode, Request};
use crate::shm::atomic::Ordering::Relaxed;
use crate::shm::mailbox::{Explanation, Words};
use crate::shm::{DaemonPage, ReadOnly, address};

const BIND: u8 = 1;
const SET_BUFFERS: u8 = 2;
const CANCEL: u8 = 3;
const ROUTE: u8 = 4;
const EXPOSE: u8 = 5;
const FLUSH_KEYS: u8 = 6;

/// A bind's detail is a place in this list.
const TRANSPORTS: [Option<TransportKind>; 5] = {
    use TransportKind::{Ib, Iwarp, Loop, Tcp};
    [None, Some(Tcp), Some(Ib), Some(Iwarp), Some(Loop)]
};

/// A refusal's code is its place in this list, plus one.
const CODES: [RefusalCode; 11] = [
    RefusalCode::Other,
    RefusalCode::Invalid,
    RefusalCode::UnknownSocket,
    RefusalCode::NotBound,
    RefusalCode::AddressInUse,
    RefusalCode::AddressNotServed,
    RefusalCode::Unreachable,
    RefusalCode::NotPermitted,
    RefusalCode::Limit,
    RefusalCode::Resources,
    RefusalCode::WouldBlock,
];

/// What a [service socket](crate::shm::service) can ask, and only this way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServiceRequest {
    /// Makes a bounce region if a kernel will use the memory. [`DaemonPage::exposed_key`] then has
    /// its key.
    Expose {
        /// Who will use it. If that is not known, any kernel that is connected may.
        peer: Option<IpAddr>,
        /// The position of its first byte in its page.
        offset: u16,
        /// Its size.
        len: u32,
    },
    /// Ends the bounce regions whose keys have been freed.
    FlushKeys,
}

impl ServiceRequest {
    pub(crate) fn encode(self) -> Words {
        let Self::Expose { peer, offset, len } = self else { return [FLUSH_KEYS.into(), 0, 0] };
        let head = u64::from(EXPOSE) | u64::from(offset) << 16 | u64::from(len) << 32;
        let bits = peer.map_or(0, address::to_bits);
        [head, bits as u64, (bits >> 64) as u64]
    }

    /// Daemon: the request that was posted, if it is one of these.
    pub fn decode([head, low, high]: Words) -> Option<Self> {
        let bits = u128::from(low) | u128::from(high) << 64;
        let peer = (bits != 0).then(|| address::from_bytes(bits.to_ne_bytes()));
        match head as u8 {
            EXPOSE => {
                Some(Self::Expose { peer, offset: (head >> 16) as u16, len: (head >> 32) as u32 })
            }
            FLUSH_KEYS => Some(Self::FlushKeys),
            _ => None,
        }
    }
}

/// `None` for a request that needs the daemon's socket.
pub(crate) fn encode(request: &Request) -> Option<Words> {
    let with_address = |kind: u8, detail: usize, ip: IpAddr, port: u16| {
        let bits = address::to_bits(ip);
        let head = u64::from(kind) | (detail as u64) << 8 | u64::from(port) << 16;
        [head, bits as u64, (bits >> 64) as u64]
    };
    let size = |size: Option<u32>| size.map_or(0, |size| u64::from(size) + 1);
    Some(match *request {
        Request::Bind { address, transport } => {
            let detail = TRANSPORTS.iter().position(|&known| known == transport)?;
            with_address(BIND, detail, address.ip(), address.port())
        }
        Request::SetBuffers { send, receive } => [SET_BUFFERS.into(), size(send), size(receive)],
        Request::Cancel { to: None } => [CANCEL.into(), 0, 0],
        Request::Cancel { to: Some(to) } => with_address(CANCEL, 1, to.ip(), to.port()),
        Request::Route { to } => with_address(ROUTE, 0, to, 0),
        _ => return None,
    })
}

/// Daemon: the request that a client has posted, unless it is of an unknown kind.
pub fn decode([head, low, high]: Words) -> Option<Request> {
    let ip = address::from_bytes((u128::from(low) | u128::from(high) << 64).to_ne_bytes());
    let (detail, address) = ((head >> 8) as u8, SocketAddr::new(ip, (head >> 16) as u16));
    let size = |word: u64| word.checked_sub(1).map(|size| size as u32);
    Some(match head as u8 {
        BIND => Request::Bind { address, transport: *TRANSPORTS.get(usize::from(detail))? },
        SET_BUFFERS => Request::SetBuffers { send: size(low), receive: size(high) },
        CANCEL => Request::Cancel { to: (detail != 0).then_some(address) },
        ROUTE => Request::Route { to: ip },
        _ => return None,
    })
}

/// Daemon: answers a request. For a refusal it calls `reserve`, which gives
/// [`DaemonPage::explanation`] its page or returns `false`.
pub fn answer(
    page: &DaemonPage,
    ticket: u64,
    outcome: Result<(), Refusal>,
    reserve: impl FnOnce() -> bool,
) {
    let Err(Refusal { code, message }) = outcome else {
        return page.answer.publish(ticket, 0, || ());
    };
    let code = CODES.iter().position(|&known| known == code).unwrap_or(0) + 1;
    let len = if reserve() { message.len().min(size_of::<Explanation>()) } else { 0 };
    page.answer.publish(ticket, (code | len << 16) as u32, || {
        for (word, text) in page.explanation.iter().zip(message.as_bytes()[..len].chunks(8)) {
            let mut bytes = [0; 8];
            bytes[..text.len()].copy_from_slice(text);
            word.store(u64::from_ne_bytes(bytes), Relaxed);
        }
    });
}

/// Client: the answer to a request, once it is there.
pub(crate) fn read_answer(page: &ReadOnly<DaemonPage>, ticket: u64) -> Option<Result<(), Refusal>> {
    page.answer().read(ticket, |outcome| {
        let Some(place) = usize::from(outcome as u8).checked_sub(1) else { return Ok(()) };
        let code = CODES.get(place).copied().unwrap_or(RefusalCode::Other);
        let words = (0..).map_while(|index| page.explanation().get(index));
        let bytes = words.flat_map(|word| word.load(Relaxed).to_ne_bytes());
        let text: Vec<u8> = bytes.take(outcome as usize >> 16).collect();
        Err(match text[..] {
            [] => code.because(format_args!("rdsd refused ({code:?}), and had no room to say why")),
            _ => code.because(String::from_utf8_lossy(&text)),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_comes_out_as_it_went_in() {
        let [v4, v6] = ["10.1.2.3:65535", "[fd00::1:2]:0"].map(|text| text.parse().unwrap());
        let requests = [
            Request::Bind { address: v4, transport: None },
            Request::Bind { address: v6, transport: Some(TransportKind::Iwarp) },
            Request::SetBuffers { send: Some(0), receive: None },
            Request::SetBuffers { send: None, receive: Some(u32::MAX) },
            Request::Cancel { to: None },
            Request::Cancel { to: Some(v4) },
            Request::Route { to: v6.ip() },
        ];
        for request in requests {
            assert_eq!(encode(&request).and_then(decode), Some(request));
        }
        assert_eq!(encode(&Request::Reload), None);
        assert_eq!(decode([9, 0, 0]), None);
        assert_eq!(decode([u64::from(BIND) | 5 << 8, 0, 0]), None);
    }
}
