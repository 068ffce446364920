//! A client's blocking connection to the daemon.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{DetailedReport, ExtendedReply, ExtendedRequest, Frame, Refusal, Reply, Request};
use crate::path;

/// The most descriptors that one frame carries.
const MAX_DESCRIPTORS: usize = 4;
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// A daemon that takes longer than this over a request is stopped or stuck.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 1 << 30;

/// Why a request got no good answer.
#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    /// No daemon could be reached.
    #[error("cannot reach rdsd: tried {}. Start it with `rdsd` or `systemctl start rdsd`, or set {} to its socket", list(.0), path::ENV)]
    NoDaemon(Vec<(PathBuf, io::Error)>),
    /// The daemon said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The exchange broke off.
    #[error("the exchange with rdsd failed: {0}")]
    Io(#[from] io::Error),
    /// The answer made no sense.
    #[error("rdsd's answer was not understood: {0}")]
    Protocol(String),
}

fn list(tried: &[(PathBuf, io::Error)]) -> String {
    let each = tried.iter().map(|(path, error)| format!("{}: {error}", path.display()));
    each.collect::<Vec<_>>().join("; ")
}

impl ControlError {
    /// The nearest errno.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoDaemon(_) => libc::ENETDOWN,
            Self::Refused(refusal) => refusal.code.errno(),
            Self::Io(error) if error.kind() == io::ErrorKind::OutOfMemory => libc::ENOMEM,
            Self::Io(error) => error.raw_os_error().unwrap_or(libc::EIO),
            Self::Protocol(_) => libc::EPROTO,
        }
    }

    /// For a reply of the wrong kind.
    pub fn unexpected(reply: &Reply) -> Self {
        Self::Protocol(format!("unexpected reply {reply:?}"))
    }

    /// Whether the daemon is absent or died, so that a new one might answer.
    pub fn is_outage(&self) -> bool {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
        let gone = |error: &io::Error| {
            matches!(error.kind(), BrokenPipe | ConnectionRefused | ConnectionReset | NotFound)
        };
        match self {
            Self::NoDaemon(tried) => tried.iter().all(|(_, error)| gone(error)),
            Self::Io(error) => gone(error),
            Self::Refused(_) | Self::Protocol(_) => false,
        }
    }
}

impl From<ControlError> for io::Error {
    fn from(error: ControlError) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

/// One `sendmsg` with up to four descriptors attached.
pub fn send_with_descriptors(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let parts = [IoSlice::new(bytes)];
    Ok(retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL))?)
}

/// One `recvmsg` that appends to `descriptors`. `EMFILE` if there was no room for them all.
pub fn receive_with_descriptors(
    socket: BorrowedFd<'_>,
    into: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut parts = [IoSliceMut::new(into)];
    let got =
        retry_on_intr(|| net::recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    if got.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    Ok(got.bytes)
}

/// A connection to the daemon's socket.
#[derive(Debug)]
pub struct Channel {
    socket: OwnedFd,
    path: PathBuf,
    unread: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Channel {
    /// Connects to the first of [`path::candidates`] that answers.
    pub fn find() -> Result<Self, ControlError> {
        let mut tried = Vec::new();
        for path in path::candidates() {
            // Anyone can make the per-user socket's folder in /tmp.
            let shared = path == path::per_user() && path::from_env().is_none();
            match Self::dial(&path, REPLY_TIMEOUT)
                .and_then(|c| if shared { c.only_if_ours() } else { Ok(c) })
            {
                Ok(channel) => return Ok(channel),
                Err(error) => tried.push((path, error)),
            }
        }
        Err(ControlError::NoDaemon(tried))
    }

    /// Connects to the daemon at `path`.
    pub fn connect(path: &Path) -> Result<Self, ControlError> {
        Self::connect_with_timeout(path, REPLY_TIMEOUT)
    }

    /// The same, with this limit on connecting, and on each write and read.
    pub(crate) fn connect_with_timeout(
        path: &Path,
        timeout: Duration,
    ) -> Result<Self, ControlError> {
        Self::dial(path, timeout)
            .map_err(|error| ControlError::NoDaemon(vec![(path.into(), error)]))
    }

    fn dial(path: &Path, timeout: Duration) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(timeout))?;
        let address = SocketAddrUnix::new(path)?;
        retry_on_intr(|| net::connect(&socket, &address)).map_err(|e| name_timeout(e.into()))?;
        // The application may change its folder later.
        let path = std::path::absolute(path).ok().filter(|full| SocketAddrUnix::new(full).is_ok());
        let path = path.unwrap_or_else(|| Self::path_of(&address));
        Ok(Self { socket, path, unread: Vec::new(), descriptors: Vec::new() })
    }

    fn path_of(address: &SocketAddrUnix) -> PathBuf {
        use std::os::unix::ffi::OsStrExt;
        std::ffi::OsStr::from_bytes(address.path_bytes().unwrap_or_default()).into()
    }

    fn only_if_ours(self) -> io::Result<Self> {
        let owner = sockopt::socket_peercred(&self.socket)?.uid;
        if owner.is_root() || owner == rustix::process::geteuid() {
            return Ok(self);
        }
        let complaint = format!("it belongs to user {}", owner.as_raw());
        Err(io::Error::new(io::ErrorKind::PermissionDenied, complaint))
    }

    /// The socket that answered.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Sends a request, with a socket's descriptor if it is about one, and reads the reply.
    /// [`Reply::Refused`] comes back as an error.
    pub fn call(
        &mut self,
        request: &Request,
        about: Option<BorrowedFd<'_>>,
    ) -> Result<Reply, ControlError> {
        self.exchange(request, about)
    }

    /// The same, for a request of any release.
    pub(crate) fn exchange(
        &mut self,
        request: &impl Serialize,
        about: Option<BorrowedFd<'_>>,
    ) -> Result<Reply, ControlError> {
        self.write(request, about)?;
        match self.read()? {
            Reply::Refused(refusal) => Err(refusal.into()),
            reply => Ok(reply),
        }
    }

    /// As [`Channel::call`], for a newer request that is about no socket.
    pub fn call_extended(&mut self, request: &ExtendedRequest) -> Result<Reply, ControlError> {
        self.exchange(request, None)
    }

    /// Reads the next JSON frame, or gives `None` if `timeout` passes first.
    pub fn read_within<T: DeserializeOwned>(
        &mut self,
        timeout: Option<Duration>,
    ) -> Result<Option<T>, ControlError> {
        self.set_timeout(timeout)?;
        match self.read() {
            Err(ControlError::Io(error)) if error.kind() == io::ErrorKind::TimedOut => Ok(None),
            result => result.map(Some),
        }
    }

    /// Sends [`Request::Info`], and reads the reply with its details.
    pub fn detailed_report(&mut self, queues: bool) -> Result<DetailedReport, ControlError> {
        self.write(&Request::Info { queues }, None)?;
        match self.read()? {
            ExtendedReply::Info(report) => Ok(*report),
            ExtendedReply::Refused(refusal) => Err(refusal.into()),
            other => Err(ControlError::Protocol(format!("unexpected reply {other:?}"))),
        }
    }

    fn write(&self, request: &impl Serialize, about: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut bytes = Vec::new();
        Frame::encode_json(request, &mut bytes);
        let (mut rest, mut attached) = (&bytes[..], about.as_slice());
        while !rest.is_empty() {
            match send_with_descriptors(self.socket.as_fd(), rest, attached) {
                Ok(sent) => (rest, attached) = (&rest[sent..], &[]),
                // A daemon that turns a client away says why first.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                Err(error) => return Err(name_timeout(error)),
            }
        }
        Ok(())
    }

    /// The descriptors that came with the replies so far.
    pub fn take_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.descriptors)
    }

    /// How long [`Channel::read`] waits for bytes before `ETIMEDOUT`; `None` is for ever.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.map(|timeout| timeout.max(Duration::from_micros(1)));
        Ok(sockopt::set_socket_timeout(&self.socket, Timeout::Recv, timeout)?)
    }

    /// Reads the next JSON frame. A timeout loses nothing.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, ControlError> {
        let protocol = |error: &dyn std::error::Error| ControlError::Protocol(error.to_string());
        loop {
            match Frame::parse(&self.unread, MAX_REPLY).map_err(|error| protocol(&error))? {
                Some((Frame::Json(body), size)) => {
                    let value = serde_json::from_slice(body).map_err(|error| protocol(&error));
                    self.unread.drain(..size);
                    return value;
                }
                Some(_) => return Err(ControlError::Protocol("unexpected datagram".into())),
                None => self.fill().map_err(name_timeout)?,
            }
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        let had = self.unread.len();
        let more = had.clamp(4096, 1 << 18);
        self.unread.try_reserve(more)?;
        self.unread.resize(had + more, 0);
        let space = &mut self.unread[had..];
        let got = receive_with_descriptors(self.socket.as_fd(), space, &mut self.descriptors);
        self.unread.truncate(had + got.as_ref().unwrap_or(&0));
        match got? {
            0 => Err(io::Error::from_raw_os_error(libc::ECONNRESET)),
            _ => Ok(()),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The socket blocks, so `EAGAIN` can only mean that its timeout passed.
fn name_timeout(error: io::Error) -> io::Error {
    match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::from_raw_os_error(libc::ETIMEDOUT),
        _ => error,
    }
}
