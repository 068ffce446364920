//! The host's interfaces, addresses and RDMA ports.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use nix::libc;

use super::netlink::{Attributes, Netlink, attribute, bytes, number};

/// The sizes of `ifinfomsg` and `ifaddrmsg`.
const LINK_HEADER: usize = 16;
const ADDRESS_HEADER: usize = 8;

/// From `linux/if_link.h` and `linux/ip.h`.
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_PROMOTE_SECONDARIES: u16 = 20;

/// From `rdma/rdma_netlink.h`.
mod nldev {
    pub const GET: u16 = 5 << 10 | 1;
    pub const PORT_GET: u16 = 5 << 10 | 5;
    pub const DEV_INDEX: u16 = 1;
    pub const DEV_NAME: u16 = 2;
    pub const PORT_INDEX: u16 = 3;
    pub const PORT_STATE: u16 = 12;
    pub const NDEV_INDEX: u16 = 50;
    pub const PORT_ACTIVE: u8 = 4;
}

/// A network interface.
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    /// Up, with a carrier.
    pub live: bool,
    /// An `ARPHRD_` number.
    pub hardware: u16,
    pub address: Vec<u8>,
    pub broadcast: Vec<u8>,
    /// The interface beneath a VLAN or macvlan, whose RDMA port it can use.
    parent: Option<u32>,
}

impl Link {
    fn parse(body: &[u8]) -> Option<Self> {
        const LIVE: u32 = (libc::IFF_UP | libc::IFF_RUNNING | libc::IFF_LOWER_UP) as u32;
        let attributes = Attributes(body.get(LINK_HEADER..)?);
        let info = Attributes(attributes.get(libc::IFLA_LINKINFO).unwrap_or_default());
        let stacked =
            matches!(info.text(libc::IFLA_INFO_KIND).as_deref(), Some("vlan" | "macvlan"))
                && attributes.get(libc::IFLA_LINK_NETNSID).is_none();
        Some(Self {
            index: number(body, 4),
            name: attributes.text(libc::IFLA_IFNAME)?,
            live: number(body, 8) & LIVE == LIVE,
            hardware: u16::from_ne_bytes(bytes(body, 2)),
            address: attributes.get(libc::IFLA_ADDRESS).unwrap_or_default().to_vec(),
            broadcast: attributes.get(libc::IFLA_BROADCAST).unwrap_or_default().to_vec(),
            parent: attributes.number(libc::IFLA_LINK).filter(|_| stacked),
        })
    }
}

/// An address on an interface.
#[derive(Clone, Copy)]
pub(super) struct Assigned {
    pub index: u32,
    pub network: IpNet,
    /// Whether a socket can be bound to it, which IPv6 refuses during duplicate detection.
    pub usable: bool,
    secondary: bool,
}

impl Assigned {
    fn parse(body: &[u8]) -> Option<Self> {
        let attributes = Attributes(body.get(ADDRESS_HEADER..)?);
        let raw = attributes.get(libc::IFA_LOCAL).or(attributes.get(libc::IFA_ADDRESS))?;
        let [family, prefix, flags] = bytes(body, 0);
        let address = match family.into() {
            libc::AF_INET => IpAddr::from(bytes::<4>(raw, 0)),
            libc::AF_INET6 => IpAddr::from(bytes::<16>(raw, 0)),
            _ => return None,
        };
        Some(Self {
            index: number(body, 4),
            network: IpNet::new(address, prefix).ok()?,
            usable: u32::from(flags) & libc::IFA_F_TENTATIVE == 0,
            secondary: address.is_ipv4() && u32::from(flags) & libc::IFA_F_SECONDARY != 0,
        })
    }
}

pub(super) struct RdmaPort {
    /// As `rdma link` writes it, such as `mlx5_0/1`.
    pub name: String,
    pub active: bool,
    interface: u32,
}

/// The host at one moment.
#[derive(Default)]
pub(super) struct View {
    pub links: Vec<Link>,
    pub addresses: Vec<Assigned>,
    rdma: Vec<RdmaPort>,
}

impl View {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn name(&self, index: u32) -> Option<&str> {
        self.links.iter().find(|link| link.index == index).map(|link| link.name.as_str())
    }

    pub fn rdma_port(&self, link: &Link) -> Option<&RdmaPort> {
        let on = |index| self.rdma.iter().find(|port| port.interface == index);
        on(link.index).or_else(|| on(link.parent?))
    }

    pub fn copies(&self, address: IpAddr) -> impl Iterator<Item = &Assigned> {
        self.addresses.iter().filter(move |assigned| assigned.network.addr() == address)
    }
}

/// The way to ask the kernel about the network, and to change it.
pub(super) struct Host {
    news: Netlink,
    route: Netlink,
    rdma: Option<Netlink>,
}

impl Host {
    pub fn open() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        Ok(Self {
            news: Netlink::subscribe(groups)?,
            route: Netlink::open(libc::NETLINK_ROUTE)?,
            rdma: None,
        })
    }

    /// Readable when an interface or address has changed.
    pub fn news(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }

    /// Takes the news, and gives the interfaces that were down in it. They may be up again by now.
    pub fn take_outages(&mut self) -> Vec<String> {
        let mut names = Vec::new();
        self.news.drain(|message| {
            let link = (message.kind == libc::RTM_NEWLINK).then(|| Link::parse(message.body));
            names.extend(link.flatten().filter(|link| !link.live).map(|link| link.name));
        });
        names
    }

    pub fn look(&mut self, with_rdma: bool) -> io::Result<View> {
        // Addresses come first, so that one that left with its link is seen with the link down.
        let addresses =
            self.route.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], Assigned::parse)?;
        let links = self.route.dump(libc::RTM_GETLINK, &[0; LINK_HEADER], Link::parse)?;
        let rdma = if with_rdma { self.rdma_ports()? } else { Vec::new() };
        Ok(View { links, addresses, rdma })
    }

    fn rdma_ports(&mut self) -> io::Result<Vec<RdmaPort>> {
        if self.rdma.is_none() {
            self.rdma = Netlink::open(libc::NETLINK_RDMA).ok();
        }
        let Some(netlink) = &mut self.rdma else { return Ok(Vec::new()) };
        let mut ports = Vec::new();
        for device in
            netlink.dump(nldev::GET, &[], |body| Attributes(body).number(nldev::DEV_INDEX))?
        {
            let request = attribute(nldev::DEV_INDEX, &device.to_ne_bytes());
            let found = netlink.dump(nldev::PORT_GET, &request, |body| {
                let port = Attributes(body);
                Some(RdmaPort {
                    name: format!(
                        "{}/{}",
                        port.text(nldev::DEV_NAME)?,
                        port.number(nldev::PORT_INDEX)?
                    ),
                    active: port.get(nldev::PORT_STATE)? == [nldev::PORT_ACTIVE],
                    interface: port.number(nldev::NDEV_INDEX)?,
                })
            });
            // A device that cannot list its ports has just gone, or is broken.
            ports.extend(found.unwrap_or_default());
        }
        Ok(ports)
    }

    pub fn add(&mut self, network: IpNet, index: u32) -> io::Result<()> {
        // Duplicate detection would find the copy that is being replaced, and takes a second.
        let flags = if network.addr().is_ipv6() { libc::IFA_F_NODAD as u8 } else { 0 };
        let mut request = address_request(network, index, flags);
        if let IpNet::V4(network) = network
            && network.prefix_len() < 31
        {
            request.extend(attribute(libc::IFA_BROADCAST, &network.broadcast().octets()));
        }
        let added =
            self.route.change(libc::RTM_NEWADDR, libc::NLM_F_CREATE | libc::NLM_F_EXCL, &request);
        unless(added, &[libc::EEXIST])
    }

    pub fn remove(&mut self, copy: &Assigned, view: &View) -> io::Result<()> {
        let depends = |other: &Assigned| {
            other.secondary
                && other.index == copy.index
                && other.network.trunc() == copy.network.trunc()
        };
        if !copy.secondary && view.addresses.iter().any(depends) {
            unless(self.promote_secondaries(copy.index), &[libc::ENODEV])?;
        }
        let removed =
            self.route.change(libc::RTM_DELADDR, 0, &address_request(copy.network, copy.index, 0));
        unless(removed, &[libc::EADDRNOTAVAIL, libc::ENODEV])
    }

    /// Without this, Linux removes every address of a subnet along with the first.
    fn promote_secondaries(&mut self, index: u32) -> io::Result<()> {
        let setting = attribute(IPV4_DEVCONF_PROMOTE_SECONDARIES, &1u32.to_ne_bytes());
        let nesting = [IFLA_INET_CONF, libc::AF_INET as u16, libc::IFLA_AF_SPEC];
        let nested = nesting.into_iter().fold(setting, |inner, kind| attribute(kind, &inner));
        let request = [&[0; 4][..], &index.to_ne_bytes(), &[0; 8], &nested].concat();
        self.route.change(libc::RTM_SETLINK, 0, &request)
    }
}

fn address_request(network: IpNet, index: u32, flags: u8) -> Vec<u8> {
    let (family, raw) = match network.addr() {
        IpAddr::V4(address) => (libc::AF_INET, address.octets().to_vec()),
        IpAddr::V6(address) => (libc::AF_INET6, address.octets().to_vec()),
    };
    let header = [family as u8, network.prefix_len(), flags, libc::RT_SCOPE_UNIVERSE];
    [&header[..], &index.to_ne_bytes(), &attribute(libc::IFA_LOCAL, &raw)].concat()
}

/// Passes over the errors that mean that the work is already done.
fn unless(result: io::Result<()>, done: &[i32]) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error().is_some_and(|code| done.contains(&code)) => Ok(()),
        result => result,
    }
}

/// The capabilities that bonding needs, by their numbers in `linux/capability.h`.
#[derive(Clone, Copy)]
pub(super) enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
}

impl Capability {
    /// Where `/proc` cannot tell, trying will.
    pub fn is_lacking(self) -> bool {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        mask.is_some_and(|mask| mask >> self as u8 & 1 == 0)
    }
}
