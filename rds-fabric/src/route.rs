//! Paths through a subnet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use anyhow::bail;
use serde::Serialize;

use crate::{End, Fabric, Guid, Link, Node, NodeType, Text};

/// Every cable, from both of its ends.
pub(crate) type Cables = BTreeMap<End, End>;

/// The cheapest paths from one port to everything that it reaches.
pub(crate) struct ShortestPaths {
    /// For each node, the cable that it is entered by.
    entries: HashMap<Guid, (End, End)>,
}

impl ShortestPaths {
    /// `transit_cost` is the cost of passing through a node, or `None` if it does not forward.
    pub fn new(origin: End, cables: &Cables, transit_cost: impl Fn(Guid) -> Option<u64>) -> Self {
        let exits = |guid| cables.range(End { guid, port: 0 }..=End { guid, port: u8::MAX });
        let mut frontier: BinaryHeap<_> = exits(origin.guid)
            .filter(|(from, _)| **from == origin || transit_cost(origin.guid).is_some())
            .map(|(from, to)| Reverse((0, *from, *to)))
            .collect();
        let mut entries = HashMap::new();
        while let Some(Reverse((cost, from, to))) = frontier.pop() {
            if to.guid == origin.guid || entries.contains_key(&to.guid) {
                continue;
            }
            entries.insert(to.guid, (from, to));
            if let Some(transit_cost) = transit_cost(to.guid) {
                frontier.extend(
                    exits(to.guid).map(|(from, to)| Reverse((cost + transit_cost, *from, *to))),
                );
            }
        }
        Self { entries }
    }

    /// The cables to cross, in order. Empty for the origin and for what it does not reach.
    pub fn to(&self, guid: Guid) -> Vec<(End, End)> {
        let back = |(from, _): &(End, End)| self.entries.get(&from.guid).copied();
        let mut path: Vec<_> =
            std::iter::successors(self.entries.get(&guid).copied(), back).collect();
        path.reverse();
        path
    }
}

pub(crate) fn cables(fabric: &Fabric) -> Cables {
    fabric.links.iter().flat_map(|link| [(link.a, link.b), (link.b, link.a)]).collect()
}

/// A shortest path to one node.
#[derive(Serialize)]
pub(crate) struct Hops<'a> {
    pub target: &'a Node,
    /// The directed route, as `smpquery -D` takes it.
    pub route: String,
    /// Each with `a` nearer to the origin.
    pub hops: Vec<Link>,
}

/// Finds the path to the node that `name` stands for.
pub(crate) fn hops<'a>(fabric: &'a Fabric, name: &str) -> anyhow::Result<Hops<'a>> {
    let (target, port) = find(fabric, name)?;
    let mut cables = cables(fabric);
    if let Some(port) = port {
        cables.retain(|_, to| to.guid != target.guid || to.port == port);
    }
    let transit_cost = |guid| (fabric.node(guid)?.kind == NodeType::Switch).then_some(1);
    let path = ShortestPaths::new(fabric.origin, &cables, transit_cost).to(target.guid);
    if path.is_empty() && target.guid != fabric.origin.guid {
        bail!("no known cables lead to {name:?}");
    }
    let link = |&(a, b): &(End, End)| {
        let link = fabric.links.iter().find(|link| link.a == a || link.b == a)?;
        Some(Link { a, b, ..*link })
    };
    let route =
        path.iter().fold("0".to_owned(), |route, (from, _)| format!("{route},{}", from.port));
    Ok(Hops { target, route, hops: path.iter().filter_map(link).collect() })
}

/// Tries a description, a GUID, a LID, and then a description's first word, which by custom is
/// the host's name. A port's GUID or LID also picks the port.
fn find<'a>(fabric: &'a Fabric, name: &str) -> anyhow::Result<(&'a Node, Option<u8>)> {
    let guid = name.parse::<Guid>().ok().filter(|_| name.starts_with("0x") || name.len() >= 16);
    let lid = name.parse::<u16>().ok();
    let by_address = |node: &Node| {
        if Some(node.guid) == guid {
            return Some(None);
        }
        let port = node.ports.iter().find(|port| {
            (guid.is_some() && port.guid == guid) || (lid.is_some() && port.lid == lid)
        })?;
        Some((node.kind != NodeType::Switch).then_some(port.number))
    };
    type Rule<'r> = &'r dyn Fn(&Node) -> Option<Option<u8>>;
    let rules: [Rule<'_>; 3] =
        [&|node| (node.description.raw() == name).then_some(None), &by_address, &|node| {
            (node.description.raw().split(' ').next() == Some(name)).then_some(None)
        }];
    for rule in rules {
        let found: Vec<_> = fabric.nodes.iter().filter_map(|n| Some((n, rule(n)?))).collect();
        match found[..] {
            [] => {}
            [one] => return Ok(one),
            _ => {
                let show = |(node, _): &(&Node, _)| format!("{} ({})", node.guid, node.description);
                let some: Vec<_> = found.iter().take(8).map(show).collect();
                bail!(
                    "{} nodes match {name:?}; give a GUID, such as {}",
                    found.len(),
                    some.join(", ")
                );
            }
        }
    }
    let caveat = if fabric.complete { "" } else { ", but part of the subnet did not answer" };
    bail!("no node has the description, GUID or LID \"{}\"{caveat}", Text::new(name))
}
