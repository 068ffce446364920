//! Between two rdsd: one header for a run of short messages with the same ports.
//!
//! ```text
//! header, with extension 0x55 | u16 length | message | u16 length | message | ...
//! ```
//!
//! The header has the first message's sequence, and the others follow on. A bundle exists only on
//! the wire: each message is still numbered, acknowledged and charged for as if it had its own header.

use super::list::BUNDLE;
use super::{HEADER_LEN, Header, PING_PORT, PROBE_PORT, flag};

const PREFIX: usize = size_of::<u16>();
/// The most payload in a bundle. That bounds the work of presenting one again.
pub const MAX_BUNDLE: usize = 64 << 10;

impl Header {
    /// Whether the payload is a bundle, if the peer is one that sends them.
    #[inline]
    pub fn is_bundle(&self) -> bool {
        self.extensions[0] == BUNDLE
    }

    /// Whether it is that of an ordinary message between two sockets, on its first link.
    #[inline]
    fn is_plain(&self) -> bool {
        self.flags & !(flag::REPORT | flag::ACK_REQUIRED) == 0
            && self.has_no_extensions()
            && self.destination.get() > PROBE_PORT
            && self.source != PING_PORT
    }
}

/// Copies whole `frames` to `packed`, with bundles in place of those that can be in one. Returns how
/// many bytes that took.
///
/// # Panics
/// If `packed` is shorter than `frames`.
pub fn pack(mut frames: &[u8], packed: &mut [u8]) -> usize {
    let mut end = 0;
    while let Some((first, payload)) = Header::take_frame(&mut frames) {
        let (start, mut header) = (end, *first);
        end += HEADER_LEN;
        let mut next = first.sequence.get().wrapping_add(1);
        let follows = |header: &Header, next: u64, end: usize| {
            header.sequence == next
                && (header.source, header.destination) == (first.source, first.destination)
                && (header.flags ^ first.flags) & !flag::ACK_REQUIRED == 0
                && header.has_no_extensions()
                && end + PREFIX + header.len.get() as usize <= start + HEADER_LEN + MAX_BUNDLE
        };
        let after_first = end + PREFIX + payload.len();
        if Header::peek(frames).is_some_and(|second| follows(second, next, after_first))
            && first.is_plain()
        {
            end = append(packed, end, payload);
            while Header::peek(frames).is_some_and(|later| follows(later, next, end))
                && let Some((later, payload)) = Header::take_frame(&mut frames)
            {
                (end, next) = (append(packed, end, payload), next.wrapping_add(1));
                if later.ack != 0 || later.flags != first.flags {
                    header.ack = header.ack.get().max(later.ack.get()).into();
                    header.flags |= later.flags;
                }
            }
            (header.len, header.extensions[0]) =
                (((end - start - HEADER_LEN) as u32).into(), BUNDLE);
        } else {
            packed[end..][..payload.len()].copy_from_slice(payload);
            end += payload.len();
        }
        packed[start..][..HEADER_LEN].copy_from_slice(header.bytes());
    }
    end
}

#[inline(always)]
fn append(packed: &mut [u8], at: usize, payload: &[u8]) -> usize {
    let (prefix, rest) = packed[at..][..PREFIX + payload.len()].split_at_mut(PREFIX);
    prefix.copy_from_slice(&(payload.len() as u16).to_be_bytes());
    match payload.len() {
        // Two moves that overlap cost less than a call.
        len @ 32..=64 => {
            rest[..32].copy_from_slice(&payload[..32]);
            rest[len - 32..].copy_from_slice(&payload[len - 32..]);
        }
        _ => rest.copy_from_slice(payload),
    }
    at + PREFIX + payload.len()
}

/// What is left of a bundle that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Bundle<'a> {
    frame: &'a Header,
    /// How many messages have been taken.
    taken: u64,
    rest: &'a [u8],
}

impl<'a> Bundle<'a> {
    /// `None` if the frame cannot be a bundle.
    #[inline]
    pub fn new(frame: &'a Header, payload: &'a [u8]) -> Option<Self> {
        let bundle = Self { frame, taken: 0, rest: payload };
        (bundle.last_header().is_plain() && frame.sequence != 0 && payload.len() <= MAX_BUNDLE)
            .then_some(bundle)
    }

    /// Whether every byte has been taken. If not, and there is no next message, it is malformed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    /// The header that the message taken last would have had, but for its length.
    #[inline]
    pub fn last_header(&self) -> Header {
        let sequence = self.frame.sequence.get().wrapping_add(self.taken).wrapping_sub(1).into();
        Header { sequence, extensions: [0; _], ..*self.frame }
    }
}

impl<'a> Iterator for Bundle<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (&len, rest) = self.rest.split_first_chunk()?;
        let (payload, rest) = rest.split_at_checked(u16::from_be_bytes(len).into())?;
        (self.rest, self.taken) = (rest, self.taken + 1);
        Some(payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ports, sequence, flags other than the request for an ack, extensions and payload.
    type Seen = (u16, u16, u64, u8, [u8; 16], Vec<u8>);

    /// What a receiver finds, with the last ack and whether one was asked for.
    fn read(mut frames: &[u8]) -> (Vec<Seen>, u64, bool) {
        let (mut seen, mut ack, mut asked) = (Vec::new(), 0, false);
        let mut note = |h: &Header, payload: &[u8]| {
            (ack, asked) = (ack.max(h.ack.get()), asked || h.has(flag::ACK_REQUIRED));
            let (ports, flags) =
                ((h.source.get(), h.destination.get()), h.flags & !flag::ACK_REQUIRED);
            seen.push((ports.0, ports.1, h.sequence.get(), flags, h.extensions, payload.to_vec()));
        };
        while let Some((header, payload)) = Header::take_frame(&mut frames) {
            if !header.is_bundle() {
                note(header, payload);
                continue;
            }
            let mut bundle = Bundle::new(header, payload).unwrap();
            while let Some(payload) = bundle.next() {
                note(&bundle.last_header(), payload);
            }
            assert!(bundle.is_empty());
        }
        assert!(frames.is_empty());
        (seen, ack, asked)
    }

    #[test]
    fn any_frames_come_out_as_they_went_in_and_are_never_longer() {
        let mut saved = 0;
        for seed in 0..300 {
            let (mut random, mut frames, mut sequence) =
                (fastrand::Rng::with_seed(seed), vec![], 2);
            for _ in 0..random.usize(..60) {
                let len =
                    if random.u8(..) < 4 { 65_400 + random.u32(..150) } else { random.u32(..99) };
                let mut header = Header { sequence: sequence.into(), ..Header::new(7, 9, len) };
                match random.u8(..40) {
                    0 => header.flags = 1 << random.u8(..8),
                    1 => header.flags = flag::ACK_REQUIRED,
                    2 => header.ack = random.u64(..1000).into(),
                    3 => header.source = random.u16(..3).into(),
                    4 => header.destination = random.u16(..3).into(),
                    5 => header.set_cookie(1, 2),
                    6 => sequence += 1,
                    _ => {}
                }
                frames.extend(header.bytes());
                frames.extend(std::iter::repeat_n(random.u8(..), len as usize));
                sequence += 1;
            }
            let mut packed = vec![0; frames.len()];
            let len = pack(&frames, &mut packed);
            assert_eq!(read(&packed[..len]), read(&frames), "seed {seed}");
            saved += frames.len() - len;
        }
        assert!(saved > 200_000, "{saved}");
    }

    #[test]
    fn a_bundle_that_is_cut_short_too_long_or_for_no_socket_is_told_apart() {
        let header = Header { sequence: 5.into(), ..Header::new(7, 9, 0) };
        for payload in [&[0, 1, 8, 0][..], &[0, 1, 8, 0, 2, 8]] {
            let mut bundle = Bundle::new(&header, payload).unwrap();
            assert_eq!((bundle.by_ref().count(), bundle.is_empty()), (1, false));
        }
        assert!(Bundle::new(&header, &[0; MAX_BUNDLE + 2]).is_none());
        assert!(Bundle::new(&Header { destination: 0.into(), ..header }, &[]).is_none());
        assert!(Bundle::new(&Header { flags: flag::OPERATION, ..header }, &[]).is_none());
    }
}
