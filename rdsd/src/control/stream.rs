//! Frames and descriptors on one client's connection.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rds_ipc::control::{self, Frame, FrameError, Refusal, RefusalCode, Reply};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::net::UnixStream;

use crate::engine::Fingerprint;

/// Outside plain mode, no request comes near this.
pub(super) const MAX_JSON: usize = 256 << 10;
const READ_SIZE: usize = 2048;

pub(super) struct Stream {
    pub(super) socket: UnixStream,
}

/// What has been read from a [`Stream`].
#[derive(Default)]
pub(super) struct Input {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// Identifies the last descriptor received. That is closed at once, because it could be the
    /// client's end of this connection, and holding it would hide the client's hang-up.
    pub(super) descriptor: Option<Fingerprint>,
}

impl Input {
    /// The next frame, if all of it has been read.
    pub(super) fn next(&mut self, limit: usize) -> Result<Option<Frame<'_>>, FrameError> {
        let found = Frame::parse(&self.bytes[self.start..self.end], limit)?;
        Ok(found.map(|(frame, size)| {
            self.start += size;
            frame
        }))
    }
}

pub(super) fn parse_request<T: DeserializeOwned>(body: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(body)
        .map_err(|error| RefusalCode::Invalid.because(format_args!("bad request: {error}")))
}

pub(super) fn refuse_frame(error: FrameError) -> Refusal {
    match error {
        FrameError::Version(_) => RefusalCode::Version.because(error),
        FrameError::TooLong { .. } => RefusalCode::TooLarge.because(error),
        FrameError::TooShort(_) | FrameError::Kind(_) => RefusalCode::Invalid.because(error),
    }
}

impl Stream {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket }
    }

    /// Reads more. Returns `false` at the end. The buffer grows only as bytes arrive.
    pub(super) async fn fill(&self, input: &mut Input) -> io::Result<bool> {
        let filled = input.end == input.bytes.len();
        input.bytes.copy_within(input.start..input.end, 0);
        (input.start, input.end) = (0, input.end - input.start);
        if filled && (input.end == input.bytes.len() || input.bytes.len() < MAX_JSON) {
            input.bytes.resize((2 * input.bytes.len()).max(READ_SIZE), 0);
        }
        let mut descriptors = Vec::new();
        let read = || {
            control::receive_with_descriptors(
                self.socket.as_fd(),
                &mut input.bytes[input.end..],
                &mut descriptors,
            )
        };
        let count = self.socket.async_io(Interest::READABLE, read).await?;
        input.end += count;
        input.descriptor =
            descriptors.last().map(|fd| Fingerprint::of(fd.as_fd())).or(input.descriptor);
        Ok(count > 0)
    }

    pub(super) async fn write(
        &self,
        mut bytes: &[u8],
        mut descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = || control::send_with_descriptors(self.socket.as_fd(), bytes, descriptors);
            let sent = self.socket.async_io(Interest::WRITABLE, send).await?;
            (bytes, descriptors) = (&bytes[sent..], &[]);
        }
        Ok(())
    }

    pub(super) async fn reply(
        &self,
        reply: &impl Serialize,
        descriptors: &[OwnedFd],
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        Frame::encode_json(reply, &mut bytes);
        self.write(&bytes, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await
    }

    /// Sends one reply and closes. A new client's buffer is empty, so this need not wait.
    pub(super) fn reject(self, reply: &Reply) {
        let mut bytes = Vec::new();
        Frame::encode_json(reply, &mut bytes);
        let _ = control::send_with_descriptors(self.socket.as_fd(), &bytes, &[]);
    }
}
