//! The groups of active bonding.

use rds_client::control::{BondedAddress, GroupReport};

use crate::table::{Table, optional, row};

/// Most hosts have none, so empty tables are shown only if they were `named`.
pub(super) fn render(groups: &[GroupReport], named: bool) -> String {
    if groups.is_empty() && !named {
        return String::new();
    }
    let ports = groups.iter().flat_map(|group| {
        let ports = group.ports.iter();
        ports.map(|port| row![group.name, port.interface, port.state, optional(port.rdma.as_ref())])
    });
    let addresses = groups.iter().flat_map(|group| {
        group.addresses.iter().map(|a| {
            let (on, state) = (a.on.join(","), state(group, a));
            row![group.name, a.address, a.home, on, a.failovers, a.failbacks, state]
        })
    });
    let headings = "<Group <LocalAddr <Home <On Failovers Failbacks <State";
    let ports = Table::new("Bonded Ports", "<Group <Port <State <RdmaPort", ports);
    format!("{ports}\n{}", Table::new("Bonded Addresses", headings, addresses))
}

fn state(group: &GroupReport, address: &BondedAddress) -> String {
    let place = match &address.on[..] {
        [] => "missing".to_owned(),
        [on] if *on == address.home => "home".to_owned(),
        [on] if group.ports.iter().all(|port| port.interface != *on) => "outside the group".into(),
        [_] => address.failback_at.as_ref().map_or("away".into(), |at| format!("away until {at}")),
        _ => "on several ports".to_owned(),
    };
    let problems = [&address.problem, &group.problem].into_iter().flatten();
    problems.fold(place, |state, problem| format!("{state}; {problem}"))
}
