//! The little of TLS's record format (RFC 8446, 5.1) that tells it from plain RDS.
//!
//! An RDS frame starts with the top byte of a 64-bit sequence number, which is 0 in practice.

const ALERT: u8 = 21;
pub(crate) const HANDSHAKE: u8 = 22;

/// The longest record, with its header.
pub(crate) const MAX_LEN: usize = 5 + (16 << 10) + 256;

/// The fatal alert `certificate_required`, which tells a plain peer why it is turned away. It is
/// shorter than an RDS header, so a kernel makes nothing of it.
pub(crate) const TLS_REQUIRED: [u8; 7] = [ALERT, 3, 3, 0, 2, 2, 116];

/// Whether a link that starts with this byte is from a peer that speaks TLS.
pub fn starts_like_tls(first: u8) -> bool {
    matches!(first, ALERT | HANDSHAKE)
}
