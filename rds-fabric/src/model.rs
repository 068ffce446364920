//! What a walk found. This is also the format of `--json` and of snapshots.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::Text;

/// A globally unique identifier. In JSON it is a string, as 64 bits do not survive as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

impl FromStr for Guid {
    type Err = ParseIntError;

    /// Takes hexadecimal, with `0x` as `ibstat` writes it or with colons as sysfs does.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix("0x").unwrap_or(text).replace(':', "");
        u64::from_str_radix(&digits, 16).map(Self)
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}

impl TryFrom<String> for Guid {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse().map_err(|_| format!("{text:?} is not a GUID"))
    }
}

/// What a node is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NodeType {
    /// The only kind that forwards directed routes.
    Switch,
    /// A gateway to another subnet.
    Router,
    /// A channel adapter.
    Adapter,
}

/// A port's logical state. Only an active one carries data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PortState {
    /// No link.
    Down,
    /// A link that the subnet manager has not configured.
    Init,
    /// Configured, and about to be active.
    Armed,
    /// In use.
    Active,
    /// No answer, or a value that the specification reserves.
    Unknown,
}

/// A port's physical state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PhysicalState {
    /// Waiting for the other end to start.
    Sleep,
    /// Looking for the other end, as with no cable.
    Polling,
    /// Turned off.
    Disabled,
    /// Agreeing on width and speed.
    Training,
    /// Working.
    LinkUp,
    /// Retraining after errors.
    ErrorRecovery,
    /// Sending test patterns.
    PhyTest,
    /// No answer, or a value that the specification reserves.
    Unknown,
}

/// The speed of one lane, slowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum Speed {
    Sdr,
    Ddr,
    Qdr,
    Fdr10,
    Fdr,
    Edr,
    Hdr,
    Ndr,
    Xdr,
}

impl Speed {
    /// Megabits of data a second, after line coding, which is all that sets FDR10 above QDR.
    pub fn megabits(self) -> u32 {
        match self {
            Self::Sdr => 2_000,
            Self::Ddr => 4_000,
            Self::Qdr => 8_000,
            Self::Fdr10 => 10_000,
            Self::Fdr => 13_636,
            Self::Edr => 25_000,
            Self::Hdr => 50_000,
            Self::Ndr => 100_000,
            Self::Xdr => 200_000,
        }
    }
}

/// One external port of a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Its own GUID. A switch's ports have none.
    pub guid: Option<Guid>,
    /// Its base LID, or its switch's, once a subnet manager has given one.
    pub lid: Option<u16>,
    /// The logical state.
    pub state: PortState,
    /// The physical state.
    pub physical_state: PhysicalState,
    /// Lanes in use, while it has a link.
    pub width: Option<u8>,
    /// The speed of each lane, while it has a link.
    pub speed: Option<Speed>,
}

impl Port {
    pub(crate) fn unknown(number: u8) -> Self {
        Self {
            number,
            guid: None,
            lid: None,
            state: PortState::Unknown,
            physical_state: PhysicalState::Unknown,
            width: None,
            speed: None,
        }
    }
}

/// A switch, adapter or router.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    /// Its node GUID.
    pub guid: Guid,
    /// What it is.
    #[serde(rename = "type")]
    pub kind: NodeType,
    /// What it calls itself.
    pub description: Text,
    /// The maker's IEEE number.
    pub vendor_id: u32,
    /// The maker's number for the model.
    pub device_id: u16,
    /// Every external port, in order.
    pub ports: Vec<Port>,
}

impl Node {
    /// The port with this number.
    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.iter().find(|port| port.number == number)
    }
}

/// A port of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct End {
    /// The node's GUID.
    pub guid: Guid,
    /// The port's number.
    pub port: u8,
}

/// A cable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// One end: the switch, if just one end is a switch.
    pub a: End,
    /// The other end.
    pub b: End,
    /// The lesser of the ends' states.
    pub state: PortState,
    /// Lanes in use.
    pub width: Option<u8>,
    /// The speed of each lane.
    pub speed: Option<Speed>,
}

impl Link {
    /// Megabits of data a second over all lanes.
    pub fn megabits(&self) -> Option<u32> {
        Some(u32::from(self.width?) * self.speed?.megabits())
    }

    /// The same for a cable whichever way round it is written.
    pub(crate) fn key(&self) -> (End, End) {
        (self.a.min(self.b), self.a.max(self.b))
    }
}

/// A question that got no usable answer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unanswered {
    /// The node that was asked or, if `neighbour` is set, the last one before it.
    pub guid: Guid,
    /// The port that the question was about.
    pub port: Option<u8>,
    /// Whether the silent node is the one at the other end of that port's cable.
    pub neighbour: bool,
    /// The attribute that was asked for.
    pub attribute: Text,
    /// The directed route, as `smpquery -D` takes it.
    pub route: Text,
    /// What went wrong.
    pub error: Text,
}

/// Counts of what an [`Engine`](crate::Engine) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Packets sent, with retries.
    pub sent: u64,
    /// Packets that repeated a question.
    pub retries: u64,
    /// Answers that were late, duplicated or unsolicited.
    pub ignored: u64,
    /// The most questions that awaited an answer at once.
    pub peak_window: usize,
}

/// A subnet, as seen from one port at one time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fabric {
    /// The version of this format.
    pub format: u32,
    /// When the walk ended, in RFC 3339.
    pub taken_at: Text,
    /// Where it began.
    pub origin: End,
    /// Whether `unanswered` is empty.
    pub complete: bool,
    /// Every node once, in order of GUID.
    pub nodes: Vec<Node>,
    /// Every cable once.
    pub links: Vec<Link>,
    /// What is missing, and why.
    pub unanswered: Vec<Unanswered>,
    /// What the walk cost.
    pub queries: Stats,
}

impl Fabric {
    /// The value of `format` that this version reads and writes.
    pub const FORMAT: u32 = 1;

    /// The node with this GUID.
    pub fn node(&self, guid: Guid) -> Option<&Node> {
        let index = self.nodes.binary_search_by_key(&guid, |node| node.guid).ok()?;
        Some(&self.nodes[index])
    }

    /// The port at this end.
    pub fn port(&self, end: End) -> Option<&Port> {
        self.node(end.guid)?.port(end.port)
    }

    /// A node's description, which is empty if the node did not give one.
    pub fn description(&self, guid: Guid) -> Text {
        self.node(guid).map(|node| node.description.clone()).unwrap_or_default()
    }
}
