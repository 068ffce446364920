use std::time::Duration;

use super::*;
use crate::Packet;
use crate::fake::{Scripted, Subnet, asks, reply, settings};

fn walk_with(mut answer: impl FnMut(&Packet) -> Option<Packet>) -> Result<Fabric, WalkError> {
    let delayed = |packet| (Duration::from_millis(1), packet);
    let mut wire =
        Scripted::new(|packet: &Packet| answer(packet).map(delayed).into_iter().collect());
    walk(&mut wire, settings(4, 1), |_| {})
}

/// Adapter 0, switch 1, switches 2 and 3 side by side, switch 4, adapter 5.
fn diamond() -> Subnet {
    let cables =
        [(0, 1, 1, 1), (1, 2, 2, 1), (1, 3, 3, 1), (2, 2, 4, 1), (3, 2, 4, 2), (4, 3, 5, 1)];
    Subnet::new(&[1, 3, 3, 3, 3, 2], &cables)
}

#[test]
fn a_vendor_attribute_that_nodes_lack_is_no_fault() {
    let (subnet, mut asked) = (diamond(), 0);
    let fabric = walk_with(|packet| {
        asked += usize::from(asks(packet, Attribute::MlnxExtPortInfo));
        Some(subnet.answer(packet))
    });
    let fabric = fabric.unwrap();
    assert_eq!((fabric.complete, fabric.nodes.len(), fabric.links.len(), asked), (true, 6, 6, 12));
    assert!(fabric.links.iter().all(|link| link.speed == Some(Speed::Qdr)));
}

#[test]
fn a_failing_switch_does_not_hide_what_another_route_reaches() {
    let (subnet, mut broken) = (diamond(), false);
    let fabric = walk_with(|packet| {
        let path = subnet.path(packet);
        let lost = broken && path.iter().any(|(node, _)| *node == 2);
        // It fails just after it has led the walk to switch 4.
        broken |= path.last() == Some(&(4, 1));
        (!lost).then(|| subnet.answer(packet))
    });
    let fabric = fabric.unwrap();
    assert_eq!(fabric.description(Guid(5)).raw(), "node5");
    assert_eq!(fabric.links.len(), 6);
}

#[test]
fn two_nodes_with_one_guid_are_reported() {
    let mut subnet = diamond();
    subnet.nodes[3].0 = 2;
    let fabric = walk_with(|packet| Some(subnet.answer(packet))).unwrap();
    assert!(fabric.unanswered[0].error.raw().contains("share a GUID"), "{:?}", fabric.unanswered);
}

#[test]
fn a_chain_is_followed_for_63_hops() {
    let cables: Vec<_> = (0..70).map(|n| (n, 1, n + 1, 2)).collect();
    let subnet = Subnet::new(&[&[1], &[3; 70][..]].concat(), &cables);
    let fabric = walk_with(|packet| Some(subnet.answer(packet))).unwrap();
    assert_eq!((fabric.nodes.len(), fabric.unanswered.len()), (64, 1));
    assert!(fabric.unanswered[0].error.raw().contains("63 hops"));
}

#[test]
fn a_silent_local_adapter_suggests_the_key() {
    assert!(walk_with(|_| None).unwrap_err().to_string().contains("--m-key"));
}

#[test]
fn nonsense_answers_never_panic_or_leave_a_loose_end() {
    let (subnet, mut links) = (diamond(), 0);
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut budget = 300;
        let walked = walk_with(|packet| {
            budget -= 1;
            let mut data = [0; 64];
            for byte in [2, 3, 19, 31, 32, 33, 35, 36] {
                data[byte] = random.u8(0..5);
            }
            let local = packet[7] == 0 && asks(packet, Attribute::NodeInfo);
            (budget > 0)
                .then(|| if local { subnet.answer(packet) } else { reply(packet, 0, &data) })
        });
        let fabric = walked.unwrap();
        let mut ends = fabric.links.iter().flat_map(|link| [link.a, link.b]);
        assert!(ends.all(|end| fabric.port(end).is_some()), "seed {seed}");
        links += fabric.links.len();
    }
    assert!(links >= 30, "the walks found only {links} links");
}
