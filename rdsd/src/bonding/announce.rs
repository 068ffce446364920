//! Tells the neighbours which port has an address.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV6};
use std::os::fd::AsRawFd;

use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

use super::host::Link;

/// Keeps its packet socket, because closing one takes the kernel some 10 ms and other addresses
/// wait behind this one. The socket names no protocol, so it receives nothing.
#[derive(Default)]
pub(super) struct Announcer(Option<Socket>);

impl Announcer {
    pub fn send(&mut self, address: IpAddr, link: &Link) -> io::Result<()> {
        match address {
            // A link without hardware addresses has no neighbours to tell.
            _ if link.address.is_empty() => Ok(()),
            IpAddr::V4(address) => {
                let socket = match &mut self.0 {
                    Some(socket) => socket,
                    none => {
                        none.insert(Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?)
                    }
                };
                broadcast_arp(socket, &gratuitous_arp(address, link.hardware, &link.address), link)
            }
            IpAddr::V6(address) => advertise(address, link),
        }
    }
}

/// A request for one's own address (RFC 5227, section 2.3).
fn gratuitous_arp(address: Ipv4Addr, hardware: u16, own: &[u8]) -> Vec<u8> {
    let [kind, protocol, request] =
        [hardware, libc::ETH_P_IP as u16, libc::ARPOP_REQUEST].map(u16::to_be_bytes);
    let (address, nobody) = (address.octets(), vec![0; own.len()]);
    [&kind[..], &protocol, &[own.len() as u8, 4], &request, own, &address, &nobody, &address]
        .concat()
}

#[allow(unsafe_code)]
fn broadcast_arp(socket: &Socket, packet: &[u8], link: &Link) -> io::Result<()> {
    // This is a `sockaddr_ll`, which has room for 8 of the 20 bytes of an InfiniBand address.
    let mut to = [
        &(libc::AF_PACKET as u16).to_ne_bytes()[..],
        &(libc::ETH_P_ARP as u16).to_be_bytes(),
        &link.index.to_ne_bytes(),
        &[0, 0, 0, link.broadcast.len() as u8],
        &link.broadcast,
    ]
    .concat();
    to.resize(to.len().max(size_of::<libc::sockaddr_ll>()), 0);
    let (descriptor, length) = (socket.as_raw_fd(), to.len() as libc::socklen_t);
    // SAFETY: both buffers have the lengths given, and the kernel only copies them.
    let sent = unsafe {
        libc::sendto(
            descriptor,
            packet.as_ptr().cast(),
            packet.len(),
            0,
            to.as_ptr().cast(),
            length,
        )
    };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// An unsolicited neighbour advertisement (RFC 4861, section 7.2.6). Linux adds the checksum.
fn advertisement(address: Ipv6Addr, hardware: u16, own: &[u8]) -> Vec<u8> {
    const ADVERTISEMENT: u8 = 136;
    const OVERRIDE: u8 = 0x20;
    const TARGET_ADDRESS: u8 = 2;
    // RFC 4391, section 9.3, puts the padding first.
    let padding: &[u8] = if hardware == libc::ARPHRD_INFINIBAND { &[0, 0] } else { &[] };
    let units = (2 + padding.len() + own.len()).div_ceil(8);
    let header = [ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
    let mut packet =
        [&header[..], &address.octets(), &[TARGET_ADDRESS, units as u8], padding, own].concat();
    packet.resize(packet.len().next_multiple_of(8), 0);
    packet
}

fn advertise(address: Ipv6Addr, link: &Link) -> io::Result<()> {
    let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
    socket.set_multicast_hops_v6(255)?;
    socket.set_multicast_loop_v6(false)?;
    socket.bind(&SocketAddrV6::new(address, 0, 0, 0).into())?;
    let packet = advertisement(address, link.hardware, &link.address);
    socket.send_to(&packet, &SocketAddrV6::new(all_nodes, 0, 0, link.index).into()).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ethernet's forms are tested against Linux; no test has an InfiniBand interface.
    #[test]
    fn an_infiniband_address_fits_both_announcements() {
        let arp = gratuitous_arp(Ipv4Addr::new(10, 0, 0, 1), libc::ARPHRD_INFINIBAND, &[7; 20]);
        let header = [0, 32, 8, 0, 20, 4, 0, 1];
        assert_eq!(arp, [&header[..], &[7; 20], &[10, 0, 0, 1], &[0; 20], &[10, 0, 0, 1]].concat());
        let packet = advertisement(Ipv6Addr::LOCALHOST, libc::ARPHRD_INFINIBAND, &[7; 20]);
        assert_eq!(packet[24..], [&[2, 3, 0, 0][..], &[7; 20]].concat());
    }
}
