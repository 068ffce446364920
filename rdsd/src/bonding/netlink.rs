//! A blocking netlink socket, for routing and RDMA requests.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use netlink_packet_core::{
    DoneBuffer, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkHeader, NlasIterator, parse_u32,
};
use nix::libc;
use nix::sys::socket::{NetlinkAddr, bind};
use socket2::{Socket, Type};

/// The kernel puts at most 32 KiB in one datagram of a dump.
const DATAGRAM: usize = 64 << 10;

/// A message's attributes, decoded only on request. `netlink-packet-route` rejects a whole message
/// for one attribute that it cannot decode, such as a name or an alias that is not UTF-8.
#[derive(Clone, Copy)]
pub(super) struct Attributes<'a>(pub &'a [u8]);

impl Attributes<'_> {
    pub fn get(self, kind: u16) -> Option<Vec<u8>> {
        Some(NlasIterator::new(self.0).flatten().find(|nla| nla.kind() == kind)?.value().to_vec())
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        parse_u32(&self.get(kind)?).ok()
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(&self.get(kind)?).trim_end_matches('\0').to_owned())
    }
}

fn messages(mut rest: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(rest).ok()?;
        rest = rest.get(message.length().next_multiple_of(4) as usize..).unwrap_or_default();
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

    /// Reads the waiting notifications, up to a limit, so that a flood cannot hold up the caller.
    pub fn drain(&mut self, mut each: impl FnMut(NetlinkBuffer<&[u8]>)) {
        for _ in 0..1024 {
            match (&self.socket).read(&mut self.buffer) {
                Ok(length) => messages(&self.buffer[..length]).for_each(&mut each),
                // Some were lost. That does no harm, as the caller reads the whole state next.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {}
                Err(_) => return,
            }
        }
    }

    /// Makes a change, and waits for the kernel's reply.
    pub fn change(&mut self, kind: u16, flags: u16, body: &impl Emitable) -> io::Result<()> {
        self.request(kind, flags | NLM_F_ACK, body, |_| {})
    }

    /// Lists a kind of object. A list that changed while it was read is an `Interrupted` error.
    pub fn dump<T>(
        &mut self,
        kind: u16,
        body: &impl Emitable,
        mut parse: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut all = Vec::new();
        self.request(kind, NLM_F_DUMP, body, |body| all.extend(parse(body)))?;
        Ok(all)
    }

    fn request(
        &mut self,
        kind: u16,
        flags: u16,
        body: &impl Emitable,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut header = NetlinkHeader::default();
        let mut request = vec![0; header.buffer_len() + body.buffer_len()];
        (header.length, header.message_type) = (request.len() as u32, kind);
        (header.flags, header.sequence_number) = (flags | NLM_F_REQUEST, self.sequence);
        header.emit(&mut request);
        body.emit(&mut request[header.buffer_len()..]);
        self.socket.send(&request)?;
        let mut inconsistent = false;
        loop {
            let length = match (&self.socket).read(&mut self.buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            };
            let replies = messages(&self.buffer[..length]);
            for reply in replies.filter(|reply| reply.sequence_number() == self.sequence) {
                inconsistent |= reply.flags() & NLM_F_DUMP_INTR != 0;
                if !matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    each(reply.payload());
                    continue;
                }
                // Both kinds of final message start with 0 or a negated `errno`.
                return match DoneBuffer::new_checked(reply.payload()).map_or(0, |end| end.code()) {
                    code @ ..0 => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    _ if inconsistent => Err(io::ErrorKind::Interrupted.into()),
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
