//! Tables and Graphviz. Everything that a node chose gets here as [`Text`].

use crate::compare::{LinkChange, NodeChange};
use crate::route::{self, Hops};
use crate::{Comparison, End, Fabric, Link, Node, NodeType, PortState, Speed, Text, Unanswered};

macro_rules! row {
    ($($cell:expr),* $(,)?) => { [$($cell.to_string()),*] };
}

/// Aligned columns and a blank line, or nothing if there are no rows.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = std::iter::once(header.map(String::from)).chain(rows).collect();
    let mut out = String::new();
    if rows.len() == 1 {
        return out;
    }
    let widths: [usize; N] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    for row in &rows {
        for (cell, width) in row.iter().zip(widths) {
            out.push_str(cell);
            out.extend(std::iter::repeat_n(' ', width + 2 - cell.chars().count()));
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
    out + "\n"
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn rate(width: Option<u8>, speed: Option<Speed>) -> String {
    match width {
        Some(width) => format!("{width}x {}", or_dash(speed)),
        None => or_dash(speed),
    }
}

fn condition(link: &Link) -> String {
    format!("{} {}", link.state, rate(link.width, link.speed))
}

fn count(n: usize, one: &str, many: &str) -> String {
    format!("{n} {}", if n == 1 { one } else { many })
}

fn link_row(fabric: &Fabric, link: &Link) -> [String; 8] {
    let Link { a, b, state, width, speed } = *link;
    let (near, far) = (fabric.description(a.guid), fabric.description(b.guid));
    row![near, a.guid, a.port, far, b.guid, b.port, state, rate(width, speed)]
}

const LINK_HEADER: [&str; 8] =
    ["Node", "GUID", "Port", "Peer", "PeerGUID", "PeerPort", "State", "Rate"];

/// Nodes, then links or every port, then what did not answer, then totals.
pub(crate) fn listing(fabric: &Fabric, every_port: bool) -> String {
    let mut nodes: Vec<_> = fabric.nodes.iter().collect();
    nodes.sort_by_key(|node| node.kind);
    let node_row = |node: &&Node| {
        let idle = [PortState::Down, PortState::Unknown];
        let up = node.ports.iter().filter(|port| !idle.contains(&port.state)).count();
        let lid = or_dash(node.ports.iter().find_map(|port| port.lid));
        row![node.kind, node.guid, lid, node.ports.len(), up, node.description]
    };
    let mut out =
        table(["Type", "GUID", "LID", "Ports", "Up", "Description"], nodes.iter().map(node_row));
    out += &match every_port {
        true => ports(fabric, &nodes),
        false => table(LINK_HEADER, fabric.links.iter().map(|link| link_row(fabric, link))),
    };
    out + &unanswered(fabric) + &totals(fabric)
}

fn ports(fabric: &Fabric, nodes: &[&Node]) -> String {
    let cables = &route::cables(fabric);
    let rows = nodes.iter().flat_map(|node| {
        node.ports.iter().map(move |port| {
            let peer = cables.get(&End { guid: node.guid, port: port.number });
            row![
                node.description,
                node.guid,
                port.number,
                or_dash(port.lid),
                port.state,
                port.physical_state,
                rate(port.width, port.speed),
                or_dash(peer.map(|peer| fabric.description(peer.guid))),
                or_dash(peer.map(|peer| peer.port)),
            ]
        })
    });
    table(["Node", "GUID", "Port", "LID", "State", "Physical", "Rate", "Peer", "PeerPort"], rows)
}

fn unanswered(fabric: &Fabric) -> String {
    let rows = fabric.unanswered.iter().map(|item| {
        let Unanswered { guid, port, neighbour, attribute, route, error } = item;
        let who = if *neighbour { "neighbour of" } else { "node" };
        row![who, fabric.description(*guid), guid, or_dash(*port), attribute, route, error]
    });
    table(["Unanswered", "Node", "GUID", "Port", "Asked", "Route", "Error"], rows)
}

fn totals(fabric: &Fabric) -> String {
    let of = |kind| fabric.nodes.iter().filter(|node| node.kind == kind).count();
    let mut parts = vec![
        count(of(NodeType::Switch), "switch", "switches"),
        count(of(NodeType::Adapter), "adapter", "adapters"),
    ];
    if of(NodeType::Router) > 0 {
        parts.push(count(of(NodeType::Router), "router", "routers"));
    }
    parts.push(count(fabric.links.len(), "link", "links"));
    let End { guid, port } = fabric.origin;
    format!("{}, seen from {} port {port}\n", parts.join(", "), fabric.description(guid))
}

pub(crate) fn comparison(comparison: &Comparison, now: &Fabric) -> String {
    let link = |LinkChange { change, a, b, before, after }: &LinkChange| {
        let [before, after] = [before, after].map(|link| or_dash(link.as_ref().map(condition)));
        let (near, far) = (&a.description, &b.description);
        row![change, near, a.end.guid, a.end.port, far, b.end.guid, b.end.port, before, after]
    };
    let node = |node: &NodeChange| row![node.change, node.kind, node.guid, node.description];
    let header = ["Link", "Node", "GUID", "Port", "Peer", "PeerGUID", "PeerPort", "Before", "Now"];
    let Comparison { since, nodes, links, .. } = comparison;
    let verdict = match comparison.is_empty() {
        true => "nothing".to_owned(),
        false => {
            count(links.len(), "link", "links") + " and " + &count(nodes.len(), "node", "nodes")
        }
    };
    table(header, links.iter().map(link))
        + &table(["Node", "Type", "GUID", "Description"], nodes.iter().map(node))
        + &unanswered(now)
        + &format!("{verdict} changed since {since}\n")
}

pub(crate) fn hops(Hops { target, route, hops }: &Hops<'_>, fabric: &Fabric) -> String {
    let length = count(hops.len(), "hop", "hops");
    table(LINK_HEADER, hops.iter().map(|link| link_row(fabric, link)))
        + &unanswered(fabric)
        + &format!("{length} to {} ({}), directed route {route}\n", target.description, target.guid)
}

/// Graphviz gives a meaning to backslashes and HTML entities inside a label.
fn label(text: &Text) -> String {
    text.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

pub(crate) fn graphviz(fabric: &Fabric) -> String {
    let mut out = "graph fabric {\n".to_owned();
    for Node { guid, kind, description, .. } in &fabric.nodes {
        let shape = match kind {
            NodeType::Switch => "box",
            NodeType::Router => "diamond",
            NodeType::Adapter => "ellipse",
        };
        out +=
            &format!("  \"{guid}\" [shape={shape}, label=\"{}\\n{guid}\"];\n", label(description));
    }
    for link @ Link { a, b, .. } in &fabric.links {
        let ports = format!("taillabel=\"{}\", headlabel=\"{}\"", a.port, b.port);
        out += &format!(
            "  \"{}\" -- \"{}\" [{ports}, label=\"{}\"];\n",
            a.guid,
            b.guid,
            condition(link)
        );
    }
    for item in fabric.unanswered.iter().filter(|item| item.neighbour) {
        let (guid, port) = (item.guid, or_dash(item.port));
        let id = format!("\"behind {guid} {port}\"");
        out += &format!("  {id} [color=red, style=dashed, label=\"{}\"];\n", label(&item.error));
        out += &format!("  \"{guid}\" -- {id} [color=red, style=dashed, taillabel=\"{port}\"];\n");
    }
    out + "}\n"
}
