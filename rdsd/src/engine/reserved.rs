//! Reserved ports: `ports.rules`, applied to the owner of a socket.

use std::net::SocketAddr;

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::DaemonPage;

use super::closing;
use crate::config::PortRules;
use crate::datapath::{Context, Tables};
use crate::logging::audit::{Action, Actor, Outcome, Record};
use crate::sockets::Socket;
use crate::state::Txn;

/// Refuses a port that is reserved for others.
pub(super) fn check(cx: &mut Context, socket: &Socket, wanted: SocketAddr) -> Result<(), Refusal> {
    let Some(why) = objection(&cx.config.added.ports.rules, socket, wanted.port()) else {
        return Ok(());
    };
    let refusal = RefusalCode::NotPermitted.because(&why);
    cx.counters.bind_denied += 1;
    audit(cx, socket, Outcome::Denied, wanted, why);
    Err(refusal)
}

/// Records a bind that has been made, if its port is reserved.
pub(super) fn note_bind(cx: &mut Context, socket: &Socket, address: SocketAddr) {
    if cx.config.added.ports.rules.covering(address.port()).is_some() {
        audit(cx, socket, Outcome::Allowed, address, String::new());
    }
}

/// Records each socket that has a port which the rules would deny it. It keeps the port, so that a
/// mistake in a rule cannot cost a running service its messages.
pub(super) fn review_holders(tables: &mut Tables, txn: &mut Txn, cx: &mut Context) {
    let rules = &cx.config.added.ports.rules;
    let holders = tables.sockets.iter().filter_map(|(id, socket)| {
        let address = socket.address.filter(|_| socket.is_open())?;
        Some((id, address, objection(rules, socket, address.port())?))
    });
    for (id, address, why) in holders.collect::<Vec<_>>() {
        if !closing::close_if_abandoned(tables, txn, cx, id) {
            audit(cx, &tables.sockets[id], Outcome::Kept, address, why);
        }
    }
}

/// Why the socket's owner may not have the port.
fn objection(rules: &PortRules, socket: &Socket, port: u16) -> Option<String> {
    let (uid, page) = (socket.uid, &socket.page);
    let rule = rules.covering(port).filter(|rule| !rule.allows(uid, page.groups()))?;
    let caveat = match page.group_count() {
        _ if !rule.has_groups() => String::new(),
        0 => "; the rdsd that made the socket did not record its groups".into(),
        count if count > DaemonPage::MAX_GROUPS => {
            format!("; only the first {} of its {count} groups count", DaemonPage::MAX_GROUPS)
        }
        _ => String::new(),
    };
    Some(format!("ports.rules reserves {}, and not for user {uid}{caveat}", rule.ports))
}

fn audit(cx: &mut Context, socket: &Socket, outcome: Outcome, address: SocketAddr, detail: String) {
    let actor = Some(Actor { uid: socket.uid, pid: socket.pid(), command: socket.comm() });
    let record =
        Record { action: Action::Bind, outcome, actor, request: address.to_string(), detail };
    cx.audit.write(&record, &cx.config.added.ports.rules, cx.now);
}
