//! One TLS connection, on one link of the inner transport.
//!
//! The inner transport signals only after a read or a write has come up short, so each call here
//! goes on until it has all that it was asked for, or has met such a short count.

use std::io::{self, IoSlice, Read, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use rds_proto::transport::{LinkId, Transport};
use rds_proto::{DropReason, Failure, Reason};
use rustls::Connection;

use crate::certificate::{Certificate, date};
use crate::trust::Vouched;
use crate::verifier::Verifier;
use crate::{Credentials, reasons, record};

/// The most that is encrypted ahead of one write, and so the most that a blocked link holds.
const WRITE_BATCH: usize = 128 << 10;
/// The size of the buffer that all links read through.
pub(crate) const READ_BATCH: usize = 128 << 10;
/// The most that a peer may send before it is authenticated. A chain of five large RSA certificates
/// takes a third of it.
const MAX_HANDSHAKE: usize = 32 << 10;

/// What protects a link.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SessionInfo {
    /// The cipher suite, by its standard name.
    pub cipher: String,
    /// The peer's certificate.
    pub peer: Certificate,
}

/// The inner link that a session runs on.
pub(crate) struct Wire<'a, T: ?Sized> {
    pub(crate) transport: &'a mut T,
    pub(crate) link: LinkId,
    /// [`READ_BATCH`] bytes, for the length of one call.
    pub(crate) buffer: &'a mut [u8],
}

impl<T: Transport + ?Sized> Write for Wire<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.transport.write(self.link, slices).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Session {
    tls: Connection,
    verifier: Arc<Verifier>,
    /// Bytes that were read from the link, and whose plaintext there was no room for.
    undeciphered: Vec<u8>,
    /// rustls may have plaintext that has not been read.
    has_plaintext: bool,
    /// Encrypted bytes that the link has not taken yet.
    pub(crate) unsent: usize,
    /// Bytes taken during the handshake.
    heard: usize,
    /// The peer has closed, or sent something wrong. What came before can still be read.
    ended: Option<Failure>,
    /// `close_notify` is queued, and the link is half closed once that is written.
    closing: bool,
}

impl Session {
    pub(crate) fn client(
        credentials: Arc<Credentials>,
        peer: IpAddr,
    ) -> Result<Box<Self>, Failure> {
        let verifier = Verifier::new(credentials, peer);
        Self::new(verifier.client(), verifier, Vec::new())
    }

    /// For a link from which the first byte of a hello has been read.
    pub(crate) fn server(
        credentials: Arc<Credentials>,
        peer: IpAddr,
    ) -> Result<Box<Self>, Failure> {
        let verifier = Verifier::new(credentials, peer);
        Self::new(verifier.server(), verifier, vec![record::HANDSHAKE])
    }

    fn new(
        tls: Result<Connection, rustls::Error>,
        verifier: Arc<Verifier>,
        undeciphered: Vec<u8>,
    ) -> Result<Box<Self>, Failure> {
        let mut tls = tls.map_err(|error| reasons::of_handshake(&error, &verifier))?;
        tls.set_buffer_limit(Some(WRITE_BATCH));
        Ok(Box::new(Self {
            tls,
            verifier,
            undeciphered,
            has_plaintext: false,
            unsent: 0,
            heard: 0,
            ended: None,
            closing: false,
        }))
    }

    /// Goes on with the handshake. Returns whether each end has accepted the other.
    pub(crate) fn shake_hands<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
    ) -> Result<bool, Failure> {
        let result = self.read_handshake(wire);
        // This also sends the alert after an error. If it fails, so will the next read.
        let _ = self.flush(wire);
        result
    }

    fn read_handshake<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
    ) -> Result<bool, Failure> {
        let (peer, mut drained) = (self.verifier.peer, false);
        loop {
            let input = std::mem::take(&mut self.undeciphered);
            if self.heard == 0 && input.first().is_some_and(|&byte| !record::starts_like_tls(byte))
            {
                return Err(
                    Reason::TlsPlainRefused.with(format_args!("{peer} answered without TLS"))
                );
            }
            let mut rest = &input[..];
            while !rest.is_empty() && !self.is_accepted() {
                let before = rest.len();
                self.feed(&mut rest)
                    .map_err(|error| reasons::of_handshake(&error, &self.verifier))?;
                self.heard += before - rest.len();
                if self.heard > MAX_HANDSHAKE {
                    let detail =
                        format_args!("{peer} sent a handshake of over {} KiB", MAX_HANDSHAKE >> 10);
                    return Err(Reason::TlsHandshake.with(detail));
                }
                if self.ended.is_some() && !self.is_accepted() {
                    return Err(Reason::TlsHandshake.with(format_args!("{peer} gave up")));
                }
            }
            if self.is_accepted() || drained {
                self.undeciphered = rest.to_vec();
                return Ok(self.is_accepted());
            }
            let space = &mut wire.buffer[..record::MAX_LEN];
            let count = wire.transport.read(wire.link, space).map_err(|failure| {
                failure
                    .reason
                    .with(format_args!("in the TLS handshake with {peer}: {}", failure.detail))
            })?;
            (self.undeciphered, drained) = (space[..count].to_vec(), count < space.len());
        }
    }

    /// A server that accepts a client sends a ticket or data, and one that does not, an alert.
    fn is_accepted(&self) -> bool {
        !self.tls.is_handshaking()
            && match &self.tls {
                Connection::Server(_) => true,
                Connection::Client(client) => {
                    client.tls13_tickets_received() > 0 || self.has_plaintext
                }
            }
    }

    /// Gives rustls some of `input`, which is not empty.
    fn feed(&mut self, input: &mut &[u8]) -> Result<(), rustls::Error> {
        self.tls.read_tls(input).map_err(|error| rustls::Error::General(error.to_string()))?;
        let state = self.tls.process_new_packets()?;
        self.has_plaintext = state.plaintext_bytes_to_read() > 0;
        if state.peer_has_closed() {
            self.ended = Some(DropReason::TcpStateClose.with("the peer closed the connection"));
        }
        Ok(())
    }

    /// Returns the count, and the failure that lies behind those bytes if it has been reached.
    pub(crate) fn read<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
        into: &mut [u8],
    ) -> (usize, Option<Failure>) {
        let mut filled = 0;
        let held = std::mem::take(&mut self.undeciphered);
        self.decipher(&held, into, &mut filled);
        let mut drained = false;
        while filled < into.len() && self.ended.is_none() && !drained {
            // With room for the whole of the last record, one read is enough.
            let space = wire.buffer.len().min(into.len() - filled + record::MAX_LEN);
            match wire.transport.read(wire.link, &mut wire.buffer[..space]) {
                Ok(count) => {
                    self.decipher(&wire.buffer[..count], into, &mut filled);
                    drained = count < space;
                }
                Err(failure) => self.ended = Some(failure),
            }
        }
        // A request to update keys is answered, and so is a bad record.
        let _ = self.flush(wire);
        (filled, self.ended.as_ref().filter(|_| filled < into.len()).cloned())
    }

    /// Moves plaintext to `into` until that is full, and keeps the rest of `input`.
    fn decipher(&mut self, mut input: &[u8], into: &mut [u8], filled: &mut usize) {
        loop {
            if self.has_plaintext || self.ended.is_some() {
                *filled += self.tls.reader().read(&mut into[*filled..]).unwrap_or(0);
                self.has_plaintext = *filled == into.len();
            }
            if input.is_empty() || self.ended.is_some() {
                return;
            }
            if *filled == into.len() {
                return self.undeciphered.extend(input);
            }
            if let Err(error) = self.feed(&mut input) {
                self.ended = Some(Reason::TlsBadRecord.with(error));
            }
        }
    }

    /// Takes as much as the link has room for, and at most one batch more.
    pub(crate) fn write<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
        slices: &[IoSlice<'_>],
    ) -> Result<usize, Failure> {
        if self.closing || !self.flush(wire)? {
            return Ok(0);
        }
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let mut last = self.encrypt(slices)?;
        let mut taken = last;
        // Most writes fit in one batch, and need no list of what remains.
        let mut copy = if taken < total { slices.to_vec() } else { Vec::new() };
        let mut rest = &mut copy[..];
        while self.flush(wire)? && taken < total {
            IoSlice::advance_slices(&mut rest, last);
            last = self.encrypt(rest)?;
            taken += last;
        }
        Ok(taken)
    }

    fn encrypt(&mut self, slices: &[IoSlice<'_>]) -> Result<usize, Failure> {
        match self.tls.writer().write_vectored(slices) {
            Ok(0) if slices.iter().any(|slice| !slice.is_empty()) => {
                Err(DropReason::TcpSendFail.with("TLS takes no more"))
            }
            result => result.map_err(|error| DropReason::TcpSendFail.with(error)),
        }
    }

    /// Writes what has been encrypted. Returns whether all of it went.
    pub(crate) fn flush<T: Transport + ?Sized>(
        &mut self,
        wire: &mut Wire<'_, T>,
    ) -> Result<bool, Failure> {
        let had_output = self.tls.wants_write();
        while self.tls.wants_write() {
            match self.tls.write_tls(wire) {
                Ok(0) => {
                    let state = self.tls.process_new_packets();
                    self.unsent = state.map_or(0, |state| state.tls_bytes_to_write());
                    return Ok(false);
                }
                Ok(_) => {}
                Err(error) => {
                    return Err(error
                        .downcast()
                        .unwrap_or_else(|error| DropReason::TcpSendFail.with(error)));
                }
            }
        }
        self.unsent = 0;
        if self.closing && had_output {
            wire.transport.half_close(wire.link);
        }
        Ok(true)
    }

    /// Tells the peer that nothing more will be written.
    pub(crate) fn half_close<T: Transport + ?Sized>(&mut self, wire: &mut Wire<'_, T>) {
        self.tls.send_close_notify();
        self.closing = true;
        // A link that cannot be written to is announced as failed by the inner transport.
        let _ = self.flush(wire);
    }

    fn vouched(&self) -> Option<&Vouched> {
        self.verifier.verdict.get()?.as_ref().ok()
    }

    pub(crate) fn info(&self) -> Option<SessionInfo> {
        let cipher = self.tls.negotiated_cipher_suite()?.suite().as_str()?.replace("TLS13", "TLS");
        Some(SessionInfo { cipher, peer: self.vouched()?.certificate.clone() })
    }

    /// Fails once the peer's certificate, or a CA above it, has expired.
    pub(crate) fn check_expiry(&self, now: SystemTime) -> Result<(), Failure> {
        let Some(Vouched { certificate, until }) = self.vouched().filter(|peer| peer.until < now)
        else {
            return Ok(());
        };
        let (peer, until) = (self.verifier.peer, date(*until));
        Err(Reason::TlsExpired.with(format_args!("{peer}'s {certificate} was valid until {until}")))
    }

    /// Judges the peer again, by other CAs or revocation lists.
    pub(crate) fn judge_again(&mut self, credentials: &Arc<Credentials>) -> Result<(), Failure> {
        let peer = self.verifier.peer;
        let Some([leaf, intermediates @ ..]) = self.tls.peer_certificates() else {
            return Err(
                Reason::TlsBadCertificate.with(format_args!("{peer} showed no certificate"))
            );
        };
        let verdict = credentials.trust.judge(leaf, intermediates, peer, SystemTime::now());
        let vouched = verdict.map_err(|verdict| reasons::of_peer(peer, &verdict))?;
        self.verifier = Verifier::new(credentials.clone(), peer);
        self.verifier.verdict.get_or_init(|| Ok(vouched));
        Ok(())
    }
}
