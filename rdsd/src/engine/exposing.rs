//! A service's requests for the bounce regions through which kernels reach its memory.

use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::control::mailbox::ServiceRequest;
use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::service::{MAX_REGION, MAX_REGIONS, PAGE};
use rds_proto::TransportKind;
use rds_proto::connection::Peer;
use rds_proto::transport::LinkId;

use super::routes::{self, Limit};
use super::{actions, choice, drops};
use crate::datapath::operations::bounce::{self, Which};
use crate::datapath::{Context, Tables};
use crate::state::Txn;
use crate::table::SocketId;

pub(super) fn carry_out(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    request: ServiceRequest,
) -> Result<(), Refusal> {
    if tables.sockets[id].service.is_none() || !tables.sockets[id].is_open() {
        return Err(RefusalCode::Invalid.because("only a service socket may ask for that"));
    }
    let ServiceRequest::Expose { peer, offset, len } = request else {
        bounce::withdraw(&mut tables.sockets, &mut tables.links, id, Which::Freed);
        return Ok(());
    };
    let (offset, len) = (usize::from(offset), len as usize);
    if offset >= PAGE || len == 0 || offset + len > MAX_REGION {
        return Err(RefusalCode::Invalid.because("that region's size is out of range"));
    }
    let link = link_to_kernel(tables, txn, cx, id, peer)?;
    let key = link.map(|link| expose(tables, id, link, offset as u32, len)).transpose();
    let key = key.inspect_err(|refusal| drops::note_refusal(cx, refusal))?;
    tables.sockets[id].page.exposed_key.store(key.map_or(0, |key| u64::from(key) + 1), SeqCst);
    Ok(())
}

/// The link to the peer if that is a kernel over verbs. Without a peer, that to any such kernel.
fn link_to_kernel(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    peer: Option<IpAddr>,
) -> Result<Option<LinkId>, Refusal> {
    let socket = tables.sockets.served_by(id).ok_or_else(routes::not_bound)?;
    let Some(peer) = peer else {
        let local = tables.sockets[socket].address.map(|bound| bound.ip());
        let mut all = tables.peers.iter().map(|(_, conn)| conn.protocol());
        let found =
            all.find(|conn| conn.reaches_kernel_memory() && Some(conn.key().local) == local);
        return Ok(found.and_then(|conn| conn.primary()));
    };
    let conn = choice::for_socket(tables, txn, cx, socket, peer, Limit::Strict)?.conn;
    let protocol = tables.peers[conn].protocol();
    if protocol.transport() != TransportKind::Ib || protocol.durable().peer == Peer::Rdsd {
        return Ok(None);
    } else if protocol.reaches_kernel_memory() {
        return Ok(protocol.primary());
    }
    actions::run(tables, txn, cx, conn);
    Err(RefusalCode::WouldBlock.because(format_args!("there is no connection to {peer} yet")))
}

fn expose(
    tables: &mut Tables,
    id: SocketId,
    link: LinkId,
    offset: u32,
    len: usize,
) -> Result<u32, Refusal> {
    let Tables { sockets, links, .. } = tables;
    if sockets.service(id).bounces.len() >= sockets.service(id).crowded_at {
        bounce::withdraw(sockets, links, id, Which::Stale);
    }
    let mut attempt = |which: Option<Which>| {
        which.into_iter().for_each(|which| bounce::withdraw(sockets, links, id, which));
        let refuse = |why| {
            RefusalCode::Resources.because(format_args!("rdsd cannot make a bounce region: {why}"))
        };
        sockets.users.check_memory(sockets[id].uid).map_err(|refusal| refuse(refusal.message))?;
        if sockets.service(id).bounces.len() >= 2 * MAX_REGIONS {
            return Err(refuse("the socket has too many".into()));
        }
        links.expose(link, offset, len).map_err(refuse)
    };
    let key = attempt(None).or_else(|_| attempt(Some(Which::Freed)))?;
    bounce::add(sockets, id, key, len);
    Ok(key)
}
