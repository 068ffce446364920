//! What changed between two walks.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::route::{self, Cables};
use crate::{End, Fabric, Guid, Link, NodeType, PortState, Text, Unanswered};

/// How a link or node differs, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Change {
    /// It is no longer there.
    Gone,
    /// It was not found, but may lie behind something that did not answer.
    Unseen,
    /// It has fewer or slower lanes.
    Slower,
    /// Its logical state differs.
    State,
    /// It has more or faster lanes.
    Faster,
    /// The snapshot lacks it.
    New,
}

/// An end of a link, with its node's name.
#[derive(Clone, Debug, Serialize)]
pub struct NamedEnd {
    /// The node and port.
    #[serde(flatten)]
    pub end: End,
    /// The node's description.
    pub description: Text,
}

/// A link that differs.
#[derive(Clone, Debug, Serialize)]
pub struct LinkChange {
    /// How.
    pub change: Change,
    /// One end: the switch, if just one end is a switch.
    pub a: NamedEnd,
    /// The other end.
    pub b: NamedEnd,
    /// The link in the snapshot.
    pub before: Option<Link>,
    /// The link now.
    pub after: Option<Link>,
}

/// A node that only one walk found.
#[derive(Clone, Debug, Serialize)]
pub struct NodeChange {
    /// How.
    pub change: Change,
    /// Its GUID.
    pub guid: Guid,
    /// What it is.
    #[serde(rename = "type")]
    pub kind: NodeType,
    /// What it calls itself.
    pub description: Text,
}

/// The differences between a snapshot and a later walk.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// When the snapshot was taken.
    pub since: Text,
    /// Whether everything answered in the later walk.
    pub complete: bool,
    /// Nodes that came or went.
    pub nodes: Vec<NodeChange>,
    /// Links that came, went or changed.
    pub links: Vec<LinkChange>,
    /// What did not answer in the later walk.
    pub unanswered: Vec<Unanswered>,
}

impl Comparison {
    /// Whether nothing differs.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.links.is_empty()
    }
}

/// Compares two walks. Nodes are matched by GUID, and links by the ports at both ends.
pub fn compare(before: &Fabric, after: &Fabric) -> Comparison {
    let missing = if after.complete { Change::Gone } else { Change::Unseen };
    let nodes = only_in(before, after, missing).chain(only_in(after, before, Change::New));

    let mut pairs = BTreeMap::<_, (Option<Link>, Option<Link>)>::new();
    for link in &before.links {
        pairs.entry(link.key()).or_default().0 = Some(*link);
    }
    for link in &after.links {
        pairs.entry(link.key()).or_default().1 = Some(*link);
    }
    let cables = route::cables(after);
    let name = |end: End| {
        let now = Some(after.description(end.guid)).filter(|text| !text.raw().is_empty());
        NamedEnd { end, description: now.unwrap_or_else(|| before.description(end.guid)) }
    };
    let changed = |(old, new): (Option<Link>, Option<Link>)| {
        let (change, link) = match (old, new) {
            (Some(old), Some(new)) => (difference(&old, &new)?, new),
            (Some(old), None) if is_disproved(&old, after, &cables) => (Change::Gone, old),
            (Some(old), None) => (missing, old),
            (None, new) => (Change::New, new?),
        };
        Some(LinkChange { change, a: name(link.a), b: name(link.b), before: old, after: new })
    };
    let mut links: Vec<_> = pairs.into_values().filter_map(changed).collect();
    links.sort_by_key(|link| (link.change, link.a.end));
    Comparison {
        since: before.taken_at.clone(),
        complete: after.complete,
        nodes: nodes.collect(),
        links,
        unanswered: after.unanswered.clone(),
    }
}

fn only_in(one: &Fabric, other: &Fabric, change: Change) -> impl Iterator<Item = NodeChange> {
    one.nodes.iter().filter(|node| other.node(node.guid).is_none()).map(move |node| NodeChange {
        change,
        guid: node.guid,
        kind: node.kind,
        description: node.description.clone(),
    })
}

/// Whether even a partial walk shows that a link is gone: an end is down, or leads elsewhere.
fn is_disproved(link: &Link, after: &Fabric, cables: &Cables) -> bool {
    let is_down = |end| after.port(end).is_some_and(|port| port.state == PortState::Down);
    [link.a, link.b].into_iter().any(|end| is_down(end) || cables.contains_key(&end))
}

fn difference(old: &Link, new: &Link) -> Option<Change> {
    let known = old.state != PortState::Unknown && new.state != PortState::Unknown;
    match old.megabits().zip(new.megabits()) {
        Some((old, new)) if new < old => Some(Change::Slower),
        _ if known && old.state != new.state => Some(Change::State),
        Some((old, new)) if new > old => Some(Change::Faster),
        _ => None,
    }
}
