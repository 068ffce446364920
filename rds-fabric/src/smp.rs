//! Directed-route subnet management packets (InfiniBand Architecture, volume 1, chapter 14).
//!
//! ```text
//!   0 base version, class, class version, method     24 M_Key
//!   4 direction and status, hop pointer, hop count   32 source and destination LID
//!   8 transaction id                                 64 the attribute's data
//!  16 attribute, reserved                           128 the ports to leave by, from index 1
//!  20 attribute modifier                            192 the way back
//! ```

use std::fmt;

use crate::{Guid, NodeType, PhysicalState, PortState, Speed};

/// One management datagram.
pub type Packet = [u8; 256];
/// The attribute in an answer.
pub(crate) type Data = [u8; 64];

pub(crate) const CLASS_DIRECTED_ROUTE: u8 = 0x81;
pub(crate) const PERMISSIVE_LID: u16 = 0xffff;
const METHOD_GET: u8 = 0x01;
const METHOD_GET_RESPONSE: u8 = 0x81;
const MAX_HOPS: usize = 63;

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

/// The port to leave by at each hop. The empty route leads to the local node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route(Vec<u8>);

impl Route {
    /// This route and one more hop, unless a packet has no room for that.
    pub fn then(&self, port: u8) -> Option<Self> {
        (self.0.len() < MAX_HOPS).then(|| Self([&self.0[..], &[port]].concat()))
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.0.iter().try_for_each(|port| write!(f, ",{port}"))
    }
}

/// What can be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[repr(u16)]
pub enum Attribute {
    /// A node's name.
    NodeDescription = 0x0010,
    /// A node's identity, and the port that the question came in by.
    NodeInfo = 0x0011,
    /// A port's state.
    PortInfo = 0x0015,
    /// Mellanox's addition, which alone tells FDR10 from QDR.
    MlnxExtPortInfo = 0xff90,
}

/// One question to one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    /// The way to the node.
    pub route: Route,
    /// What is wanted.
    pub attribute: Attribute,
    /// The port that it is about, or 0.
    pub port: u8,
}

impl Query {
    /// The only place where a packet is built, and its method is always Get.
    pub(crate) fn encode(&self, transaction: u32, m_key: u64) -> Packet {
        let hops = &self.route.0;
        let mut packet = [0; 256];
        packet[..4].copy_from_slice(&[1, CLASS_DIRECTED_ROUTE, 1, METHOD_GET]);
        packet[7] = hops.len() as u8;
        packet[12..16].copy_from_slice(&transaction.to_be_bytes());
        packet[16..18].copy_from_slice(&(self.attribute as u16).to_be_bytes());
        packet[23] = self.port;
        packet[24..32].copy_from_slice(&m_key.to_be_bytes());
        packet[32..34].copy_from_slice(&PERMISSIVE_LID.to_be_bytes());
        packet[34..36].copy_from_slice(&PERMISSIVE_LID.to_be_bytes());
        packet[129..][..hops.len()].copy_from_slice(hops);
        packet
    }

    /// The status and data of `packet`, if it answers a question such as this.
    pub(crate) fn answer(&self, packet: &Packet) -> Option<(u16, Data)> {
        let fits = packet[1] == CLASS_DIRECTED_ROUTE
            && packet[3] == METHOD_GET_RESPONSE
            && u16::from_be_bytes(field(packet, 16)) == self.attribute as u16
            && packet[23] == self.port;
        fits.then(|| (u16::from_be_bytes(field(packet, 4)) & 0x7fff, field(packet, 64)))
    }
}

/// The low half of the transaction id. The kernel puts its own number in the high half.
pub(crate) fn transaction(packet: &Packet) -> u32 {
    u32::from_be_bytes(field(packet, 12))
}

pub(crate) struct NodeInfo {
    pub kind: NodeType,
    pub ports: u8,
    pub guid: Guid,
    pub port_guid: Guid,
    pub device_id: u16,
    pub arrival_port: u8,
    pub vendor_id: u32,
}

impl NodeInfo {
    pub fn parse(data: &Data) -> Result<Self, String> {
        let kind = match data[2] {
            1 => NodeType::Adapter,
            2 => NodeType::Switch,
            3 => NodeType::Router,
            other => return Err(format!("node type {other} does not exist")),
        };
        let (ports, arrival_port) = (data[3], data[36]);
        if arrival_port > ports || (arrival_port == 0 && kind != NodeType::Switch) {
            return Err(format!("it answered from port {arrival_port} of {ports}"));
        }
        Ok(Self {
            kind,
            ports,
            guid: Guid(u64::from_be_bytes(field(data, 12))),
            port_guid: Guid(u64::from_be_bytes(field(data, 20))),
            device_id: u16::from_be_bytes(field(data, 30)),
            arrival_port,
            vendor_id: u32::from_be_bytes(field(data, 36)) & 0x00ff_ffff,
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct PortInfo(pub Data);

impl PortInfo {
    pub fn lid(&self) -> Option<u16> {
        Some(u16::from_be_bytes(field(&self.0, 16))).filter(|&lid| lid != 0 && lid < 0xc000)
    }

    pub fn state(&self) -> PortState {
        match self.0[32] & 0x0f {
            1 => PortState::Down,
            2 => PortState::Init,
            3 => PortState::Armed,
            4 => PortState::Active,
            _ => PortState::Unknown,
        }
    }

    pub fn physical_state(&self) -> PhysicalState {
        match self.0[33] >> 4 {
            1 => PhysicalState::Sleep,
            2 => PhysicalState::Polling,
            3 => PhysicalState::Disabled,
            4 => PhysicalState::Training,
            5 => PhysicalState::LinkUp,
            6 => PhysicalState::ErrorRecovery,
            7 => PhysicalState::PhyTest,
            _ => PhysicalState::Unknown,
        }
    }

    /// Whether management packets can cross. A port without a link keeps a stale width and speed.
    pub fn has_link(&self) -> bool {
        matches!(self.state(), PortState::Init | PortState::Armed | PortState::Active)
    }

    pub fn width(&self) -> Option<u8> {
        let lanes = match self.0[31] {
            1 => 1,
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => return None,
        };
        self.has_link().then_some(lanes)
    }

    /// `capabilities` says which speed fields are valid: a switch's port 0, or else this port.
    pub fn speed(&self, capabilities: &Self) -> Option<Speed> {
        const EXTENDED_SPEEDS: u32 = 1 << 14;
        const SECOND_MASK: u32 = 1 << 15;
        const EXTENDED_SPEEDS_2_AND_XDR: u16 = 1 << 11 | 1 << 12;
        let mask = u32::from_be_bytes(field(&capabilities.0, 20));
        let mask2 = u16::from_be_bytes(field(&capabilities.0, 60));
        let knows_xdr = mask & SECOND_MASK != 0 && !mask2 & EXTENDED_SPEEDS_2_AND_XDR == 0;
        let extended = if mask & EXTENDED_SPEEDS != 0 { self.0[62] >> 4 } else { 0 };
        let speed = match (extended, self.0[35] >> 4) {
            _ if knows_xdr && self.0[56] & 0x60 != 0 => Speed::Xdr,
            (0, 1) => Speed::Sdr,
            (0, 2) => Speed::Ddr,
            (0, 4) => Speed::Qdr,
            (1, _) => Speed::Fdr,
            (2, _) => Speed::Edr,
            (4, _) => Speed::Hdr,
            (8, _) => Speed::Ndr,
            _ => return None,
        };
        self.has_link().then_some(speed)
    }
}

/// Whether a maker's nodes may know [`Attribute::MlnxExtPortInfo`]: Mellanox's, and Bull's.
pub(crate) fn may_have_fdr10(vendor_id: u32) -> bool {
    matches!(vendor_id, 0x0002c9 | 0x00119f)
}

/// Reads [`Attribute::MlnxExtPortInfo`].
pub(crate) fn is_fdr10(data: &Data) -> bool {
    data[15] & 1 != 0
}
