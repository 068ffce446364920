//! What the two hosts send each other, and between which addresses.

use std::net::{IpAddr, Ipv4Addr};

pub const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 10)), IpAddr::V4(Ipv4Addr::new(192, 0, 2, 20))];
pub const PORT: u16 = 2;
/// What follows the number in every payload.
const FILLING: u8 = 0xa5;

/// Whether there is a stretch of a payload in `bytes`.
pub fn shows_a_payload(bytes: &[u8]) -> bool {
    bytes.as_chunks().0.contains(&[FILLING; 16])
}

pub fn payload(number: usize, len: usize) -> Vec<u8> {
    [&number.to_be_bytes(), &vec![FILLING; len][..]].concat()
}
