//! The host's interfaces, addresses and RDMA ports.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use ipnet::IpNet;
use netlink_packet_core::{DefaultNla, Emitable, NLM_F_CREATE, NLM_F_EXCL, parse_ip};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{
    AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage,
};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecUnspec, InetDevConf, LinkAttribute, LinkFlags, LinkHeader, LinkMessage,
};
use nix::libc;

use super::netlink::{Attributes, Netlink};
use crate::config::HostAddresses;

/// From `rdma/rdma_netlink.h`, which the netlink crates do not cover.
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
        let header = LinkHeader::parse(body).ok()?;
        let attributes = Attributes(&body[header.buffer_len()..]);
        let kind = Attributes(&attributes.get(libc::IFLA_LINKINFO).unwrap_or_default())
            .text(libc::IFLA_INFO_KIND);
        let stacked = matches!(kind.as_deref(), Some("vlan" | "macvlan"))
            && attributes.get(libc::IFLA_LINK_NETNSID).is_none();
        Some(Self {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            live: header.flags.contains(LinkFlags::Up | LinkFlags::Running | LinkFlags::LowerUp),
            hardware: header.link_layer_type.into(),
            address: attributes.get(libc::IFLA_ADDRESS).unwrap_or_default(),
            broadcast: attributes.get(libc::IFLA_BROADCAST).unwrap_or_default(),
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
        let header = AddressHeader::parse(body).ok()?;
        if !matches!(header.family, AddressFamily::Inet | AddressFamily::Inet6) {
            return None;
        }
        let attributes = Attributes(&body[header.buffer_len()..]);
        let raw = attributes.get(libc::IFA_LOCAL).or_else(|| attributes.get(libc::IFA_ADDRESS))?;
        let address = parse_ip(&raw).ok()?;
        Some(Self {
            index: header.index,
            network: IpNet::new(address, header.prefix_len).ok()?,
            usable: !header.flags.contains(AddressHeaderFlags::Tentative),
            secondary: address.is_ipv4() && header.flags.contains(AddressHeaderFlags::Secondary),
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
pub(super) struct Snapshot {
    pub links: Vec<Link>,
    pub addresses: Vec<Assigned>,
    rdma: Vec<RdmaPort>,
}

impl Snapshot {
    pub fn link(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn name(&self, index: u32) -> Option<&str> {
        self.links.iter().find(|link| link.index == index).map(|link| link.name.as_str())
    }

    /// A link-local IPv6 address is left out, as it means nothing without its interface.
    pub fn host_addresses(&self) -> HostAddresses {
        let is_servable = |address: &IpAddr| match address {
            IpAddr::V6(v6) if v6.is_unicast_link_local() => false,
            _ => !address.is_multicast(),
        };
        let mut by_index = BTreeMap::<_, Vec<_>>::new();
        for copy in self.addresses.iter().filter(|copy| copy.usable) {
            by_index
                .entry(copy.index)
                .or_default()
                .extend(Some(copy.network.addr()).filter(is_servable));
        }
        let entry =
            |link: &Link| (link.name.clone(), by_index.remove(&link.index).unwrap_or_default());
        self.links.iter().map(entry).collect()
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
    notifications: Netlink,
    route: Netlink,
    rdma: Option<Netlink>,
}

impl Host {
    pub fn open() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        Ok(Self {
            notifications: Netlink::subscribe(groups)?,
            route: Netlink::open(libc::NETLINK_ROUTE)?,
            rdma: None,
        })
    }

    /// Readable when an interface or address has changed.
    pub fn notifications(&self) -> BorrowedFd<'_> {
        self.notifications.as_fd()
    }

    /// Reads the notifications, and names the interfaces that were down. They may be up by now.
    pub fn take_outages(&mut self) -> Vec<String> {
        let mut names = Vec::new();
        self.notifications.drain(|message| {
            let link = (message.message_type() == libc::RTM_NEWLINK)
                .then(|| Link::parse(message.payload()));
            names.extend(link.flatten().filter(|link| !link.live).map(|link| link.name));
        });
        names
    }

    pub fn snapshot(&mut self, with_rdma: bool) -> io::Result<Snapshot> {
        // Addresses come first, so that one that left with its link is seen with the link down.
        let addresses =
            self.route.dump(libc::RTM_GETADDR, &AddressMessage::default(), Assigned::parse)?;
        let links = self.route.dump(libc::RTM_GETLINK, &LinkMessage::default(), Link::parse)?;
        let rdma = if with_rdma { self.rdma_ports()? } else { Vec::new() };
        Ok(Snapshot { links, addresses, rdma })
    }

    fn rdma_ports(&mut self) -> io::Result<Vec<RdmaPort>> {
        if self.rdma.is_none() {
            self.rdma = Netlink::open(libc::NETLINK_RDMA).ok();
        }
        let Some(netlink) = &mut self.rdma else { return Ok(Vec::new()) };
        let mut ports = Vec::new();
        let all: &[DefaultNla] = &[];
        for index in
            netlink.dump(nldev::GET, &all, |body| Attributes(body).get(nldev::DEV_INDEX))?
        {
            let request = DefaultNla::new(nldev::DEV_INDEX, index);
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
        let mut request = address_message(network, index);
        match network {
            // Duplicate detection would find the copy that is being replaced, and takes a second.
            IpNet::V6(_) => request.header.flags = AddressHeaderFlags::Nodad,
            IpNet::V4(network) if network.prefix_len() < 31 => {
                request.attributes.push(AddressAttribute::Broadcast(network.broadcast()));
            }
            IpNet::V4(_) => {}
        }
        let added = self.route.change(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_EXCL, &request);
        ignoring(added, &[libc::EEXIST])
    }

    pub fn remove(&mut self, copy: &Assigned, snapshot: &Snapshot) -> io::Result<()> {
        let depends = |other: &Assigned| {
            other.secondary
                && other.index == copy.index
                && other.network.trunc() == copy.network.trunc()
        };
        if !copy.secondary && snapshot.addresses.iter().any(depends) {
            ignoring(self.promote_secondaries(copy.index), &[libc::ENODEV])?;
        }
        let removed =
            self.route.change(libc::RTM_DELADDR, 0, &address_message(copy.network, copy.index));
        ignoring(removed, &[libc::EADDRNOTAVAIL, libc::ENODEV])
    }

    /// Without this, Linux removes every address of a subnet along with the first.
    fn promote_secondaries(&mut self, index: u32) -> io::Result<()> {
        let mut settings = InetDevConf::default();
        settings.promote_secondaries = 1;
        let inet = AfSpecUnspec::Inet(vec![AfSpecInet::DevConfRequest(settings)]);
        let mut request = LinkMessage::default();
        request.header.index = index;
        request.attributes.push(LinkAttribute::AfSpecUnspec(vec![inet]));
        self.route.change(libc::RTM_SETLINK, 0, &request)
    }
}

fn address_message(network: IpNet, index: u32) -> AddressMessage {
    let family = if network.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let mut message = AddressMessage::default();
    message.header =
        AddressHeader { family, prefix_len: network.prefix_len(), index, ..Default::default() };
    message.attributes.push(AddressAttribute::Local(network.addr()));
    message
}

/// Ignores the errors that mean that the work is already done.
fn ignoring(result: io::Result<()>, done: &[i32]) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error().is_some_and(|code| done.contains(&code)) => Ok(()),
        result => result,
    }
}
