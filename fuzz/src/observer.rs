//! Payloads that can be checked wherever they come out, and a tally of what came out.

use std::sync::LazyLock;

use rds_proto::wire::{MAX_OPERATION_PAYLOAD, MAX_PAYLOAD, MAX_RECEIVED_PAYLOAD};

use crate::Counters;

/// The bytes of every message of this length. They do not repeat, so a part that has moved shows.
pub fn payload(len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; MAX_OPERATION_PAYLOAD + 512];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        noise
    });
    &NOISE[len % 251..][..len]
}

#[derive(Default)]
pub struct Observer {
    /// The script has made up bytes that may rightly be taken for a payload.
    pub garbled: bool,
    /// What the daemon has no counter for.
    pub seen: Counters,
}

impl Observer {
    pub fn note(&mut self, event: &str) {
        *self.seen.entry(event.into()).or_default() += 1;
    }

    /// Checks bytes that the daemon has passed on, from `offset` in a payload of `len`.
    pub fn check_part(&self, bytes: &[u8], offset: usize, len: usize) {
        let intact = || *bytes == payload(len)[offset..][..bytes.len()];
        assert!(self.garbled || intact(), "a payload of {len} bytes was changed after {offset}");
    }

    /// Checks a whole payload that the daemon has given to `receiver`.
    pub fn check(&mut self, receiver: &str, bytes: &[u8]) {
        self.check_part(bytes, 0, bytes.len());
        self.note_length(receiver, bytes.len());
    }

    pub fn note_length(&mut self, receiver: &str, len: usize) {
        match len {
            MAX_PAYLOAD => self.note(&format!("{receiver}_got_1_mib")),
            MAX_RECEIVED_PAYLOAD => self.note(&format!("{receiver}_got_1_mib_and_a_page")),
            _ => {}
        }
    }
}
