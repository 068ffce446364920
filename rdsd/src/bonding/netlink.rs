//! Netlink requests and attributes: the little that watching and moving addresses takes.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Socket, Type};

const HEADER: usize = 16;
/// The kernel puts at most 32 KiB in one datagram of a dump.
const DATAGRAM: usize = 64 << 10;

/// The `N` bytes at `at`, with zeros for any that are missing.
pub(super) fn bytes<const N: usize>(from: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| from.get(at + i).copied().unwrap_or(0))
}

pub(super) fn number(from: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(bytes(from, at))
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut encoded = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    encoded.resize(length.next_multiple_of(4), 0);
    encoded
}

/// A run of attributes.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        let mut rest = self.0;
        loop {
            let length = usize::from(u16::from_ne_bytes(bytes(rest, 0)));
            let value = rest.get(4..length)?;
            if u16::from_ne_bytes(bytes(rest, 2)) & libc::NLA_TYPE_MASK as u16 == kind {
                return Some(value);
            }
            rest = rest.get(length.next_multiple_of(4)..)?;
        }
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.get(kind).map(|value| number(value, 0))
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.get(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }
}

pub(super) struct Message<'a> {
    pub kind: u16,
    flags: u16,
    sequence: u32,
    pub body: &'a [u8],
}

fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let length = number(rest, 0) as usize;
        let [kind, flags] = [4, 6].map(|at| u16::from_ne_bytes(bytes(rest, at)));
        let message =
            Message { kind, flags, sequence: number(rest, 8), body: rest.get(HEADER..length)? };
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub(super) struct Netlink {
    socket: Socket,
    sequence: u32,
    buffer: Vec<u8>,
}

impl Netlink {
    /// A socket for requests.
    pub fn open(protocol: i32) -> io::Result<Self> {
        let socket = Socket::new(libc::AF_NETLINK.into(), Type::RAW, Some(protocol.into()))?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        Ok(Self { socket, sequence: 0, buffer: vec![0; DATAGRAM] })
    }

    /// A socket for the routing notifications in `groups`.
    pub fn subscribe(groups: i32) -> io::Result<Self> {
        let this = Self::open(libc::NETLINK_ROUTE)?;
        bind(this.socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        this.socket.set_nonblocking(true)?;
        Ok(this)
    }

    /// Hands over a bounded number of the notifications that are waiting.
    pub fn drain(&mut self, mut each: impl FnMut(Message<'_>)) {
        for _ in 0..1024 {
            match (&self.socket).read(&mut self.buffer) {
                Ok(length) => messages(&self.buffer[..length]).for_each(&mut each),
                // Some were lost, which the next look at the whole state makes up for.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) => return,
            }
        }
    }

    /// Makes a change, and waits for the verdict.
    pub fn change(&mut self, kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
        self.request(kind, flags | libc::NLM_F_ACK, body, |_| {})
    }

    /// Lists a kind of object. A list that changed while it was read is an `Interrupted` error.
    pub fn dump<T>(
        &mut self,
        kind: u16,
        body: &[u8],
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut all = Vec::new();
        self.request(kind, libc::NLM_F_DUMP, body, |body| all.extend(parse(body)))?;
        Ok(all)
    }

    fn request(
        &mut self,
        kind: u16,
        flags: i32,
        body: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let length = ((HEADER + body.len()) as u32).to_ne_bytes();
        let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
        let sequence = self.sequence.to_ne_bytes();
        self.socket
            .send(&[&length[..], &kind.to_ne_bytes(), &flags, &sequence, &[0; 4], body].concat())?;
        let mut torn = false;
        loop {
            let length = match (&self.socket).read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            for message in messages(&self.buffer[..length]).filter(|m| m.sequence == self.sequence)
            {
                torn |= i32::from(message.flags) & libc::NLM_F_DUMP_INTR != 0;
                if !matches!(message.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    each(message.body);
                    continue;
                }
                return match i32::from_ne_bytes(bytes(message.body, 0)) {
                    code @ ..0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    _ if torn => Err(io::ErrorKind::Interrupted.into()),
                    _ => Ok(()),
                };
            }
        }
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
