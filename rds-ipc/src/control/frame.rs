//! Framing: a little-endian `u32` that counts the bytes after it, a version, a kind and a body.

use std::net::SocketAddr;

use rds_proto::wire::MAX_PAYLOAD;
use serde::Serialize;

use crate::shm::address;

/// The protocol version, which every frame carries.
pub const VERSION: u8 = 1;
/// The longest frame that the daemon takes, after the length.
pub const MAX_REQUEST: usize = 2 + ADDRESS_LEN + MAX_PAYLOAD;

/// An IPv6 or IPv4-mapped address, then a big-endian port.
const ADDRESS_LEN: usize = 18;
const JSON: u8 = 1;
const DATAGRAM: u8 = 2;
const TRY_DATAGRAM: u8 = 3;

/// One frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A request, reply or event.
    Json(&'a [u8]),
    /// A message, in plain mode.
    Datagram {
        /// Where it goes, or where it came from.
        peer: SocketAddr,
        /// Whether a full buffer or congested port holds the stream up, rather than refusing.
        wait: bool,
        /// The message.
        payload: &'a [u8],
    },
}

/// Why bytes are not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    /// The length is above the limit.
    #[error("a frame of {len} bytes is over the limit of {limit}")]
    TooLong {
        /// The length given.
        len: usize,
        /// The limit.
        limit: usize,
    },
    /// The length leaves no room for the fixed fields.
    #[error("a frame of {0} bytes is too short")]
    TooShort(usize),
    /// The other side speaks another version.
    #[error("protocol version {0} is not supported; this side speaks {VERSION}")]
    Version(u8),
    /// The kind is unknown.
    #[error("frame kind {0} is unknown")]
    Kind(u8),
}

impl<'a> Frame<'a> {
    /// The frame at the start of `bytes` and its size, or `None` until all of it is there.
    pub fn parse(bytes: &'a [u8], limit: usize) -> Result<Option<(Self, usize)>, FrameError> {
        let Some((len, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*len) as usize;
        if len > limit {
            return Err(FrameError::TooLong { len, limit });
        }
        let frame = match rest.get(..len) {
            None => return Ok(None),
            Some([] | [_]) => return Err(FrameError::TooShort(len)),
            Some([VERSION, JSON, body @ ..]) => Self::Json(body),
            Some([VERSION, kind @ (DATAGRAM | TRY_DATAGRAM), body @ ..]) => {
                let (&[ip @ .., high, low], payload) =
                    body.split_first_chunk::<ADDRESS_LEN>().ok_or(FrameError::TooShort(len))?;
                let peer = (address::from_bytes(ip), u16::from_be_bytes([high, low])).into();
                Self::Datagram { peer, wait: *kind == DATAGRAM, payload }
            }
            Some([VERSION, kind, ..]) => return Err(FrameError::Kind(*kind)),
            Some([version, ..]) => return Err(FrameError::Version(*version)),
        };
        Ok(Some((frame, 4 + len)))
    }

    /// Appends the frame to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend([0, 0, 0, 0, VERSION]);
        match *self {
            Self::Json(body) => {
                out.push(JSON);
                out.extend(body);
            }
            Self::Datagram { peer, wait, payload } => {
                out.push(if wait { DATAGRAM } else { TRY_DATAGRAM });
                out.extend(address::to_bytes(peer.ip()));
                out.extend(peer.port().to_be_bytes());
                out.extend(payload);
            }
        }
        let len = (out.len() - start - 4) as u32;
        out[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Appends a JSON frame for one of this module's types to `out`.
    pub fn encode_json(value: &impl Serialize, out: &mut Vec<u8>) {
        let body = serde_json::to_vec(value).expect("the protocol's types have only text keys");
        Frame::Json(&body).encode(out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_has_the_documented_bytes() {
        let frame =
            Frame::Datagram { peer: "10.0.0.1:258".parse().unwrap(), wait: true, payload: b"hi" };
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        assert_eq!(bytes, b"\x16\0\0\0\x01\x02\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x01\x01\x02hi");
        assert_eq!(Frame::parse(&bytes, 100), Ok(Some((frame, bytes.len()))));
        assert!((0..bytes.len()).all(|end| Frame::parse(&bytes[..end], 100) == Ok(None)));
    }

    #[test]
    fn bad_frames_name_their_fault() {
        let fault = |bytes| Frame::parse(bytes, 100).unwrap_err();
        assert_eq!(fault(b"\x65\0\0\0"), FrameError::TooLong { len: 101, limit: 100 });
        assert_eq!(fault(b"\0\0\0\0"), FrameError::TooShort(0));
        assert_eq!(fault(b"\x03\0\0\0\x01\x02x"), FrameError::TooShort(3));
        assert_eq!(fault(b"\x02\0\0\0\x09\x01"), FrameError::Version(9));
        assert_eq!(fault(b"\x02\0\0\0\x01\x09"), FrameError::Kind(9));
    }
}
