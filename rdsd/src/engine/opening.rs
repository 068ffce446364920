//! The start of a socket's life: made, bound, and given its buffer sizes.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rds_ipc::control::{Refusal, RefusalCode};
use rds_ipc::shm::address;
use rds_proto::TransportKind;
use rds_proto::wire::PROBE_PORT;

use super::{closing, drops, reserved};
use crate::datapath::{Context, Tables, backpressure, commit};
use crate::sockets::{self, Credentials, Opened, Socket, SocketNumber};
use crate::state::Txn;
use crate::table::SocketId;

/// Linux's floor for `SO_RCVBUF`. It is halved here, because Linux doubles the size that it is
/// given and rdsd keeps usable sizes.
const MIN_BUFFER: u32 = 1152;

pub(super) fn open(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    owner: Credentials,
    groups: &[u32],
    serves: Option<SocketNumber>,
) -> Result<Opened, Refusal> {
    if tables.sockets.users.check_new_socket(owner.uid).is_err() {
        closing::close_all_abandoned(tables, txn, cx);
        let checked = tables.sockets.users.check_new_socket(owner.uid);
        checked.inspect_err(|refusal| drops::note_refusal(cx, refusal))?;
    }
    let (number, serves) = (txn.journal().take_number(), serves.map(|served| served.0));
    let opened = Socket::create(&cx.folder, number, owner, groups, &cx.config.socket, serves)
        .and_then(|(socket, opened)| tables.sockets.insert(socket, cx.now).map(|_| opened));
    cx.counters.sockets_opened += u64::from(opened.is_ok() && serves.is_none());
    opened.map_err(|error| {
        sockets::remove_files(&cx.folder, number);
        drops::out_of_resources(cx, "make a socket", &error)
    })
}

pub(super) fn bind(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    wanted: SocketAddr,
    transport: Option<TransportKind>,
) -> Result<SocketAddr, Refusal> {
    let (ip, listeners) = (wanted.ip().to_canonical(), &tables.links.listeners);
    if let Some(bound) = tables.sockets[id].address {
        let why = format!("the socket is bound to {bound} already");
        return Err(RefusalCode::Invalid.because(why));
    }
    if !address::is_unicast(ip) {
        let why = format!(
            "RDS binds to one local address, and {ip} is none; rdsd serves {}",
            listeners.describe()
        );
        return Err(RefusalCode::Invalid.because(why));
    }
    let serving = listeners.serving(ip).filter(|_| !listeners.served().is_absent(ip));
    let serving = serving.ok_or_else(|| listeners.not_served(ip))?;
    if let Some(asked) = transport.filter(|&asked| !serving.satisfies(asked)) {
        let why = format!("rdsd serves {ip} over {serving}, not {asked}");
        return Err(RefusalCode::AddressNotServed.because(why));
    }
    reserved::check(cx, &tables.sockets[id], SocketAddr::new(ip, wanted.port()))?;
    let address = SocketAddr::new(ip, choose_port(tables, txn, cx, ip, wanted.port())?);
    tables.sockets.bind(id, address, serving);
    reserved::note_bind(cx, &tables.sockets[id], address);
    Ok(address)
}

fn choose_port(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    ip: IpAddr,
    wanted: u16,
) -> Result<u16, Refusal> {
    if wanted == PROBE_PORT {
        return Err(RefusalCode::Invalid.because("port 1 is reserved for probes"));
    }
    if wanted == 0 {
        let mut ports = cx.config.added.ports.rules.ephemeral(&mut cx.random);
        let free = ports.find(|&port| tables.sockets.bound_to((ip, port).into()).is_none());
        return free.ok_or_else(|| {
            let why = format!("{ip} has no free port: each is in use, or reserved by ports.rules");
            RefusalCode::AddressInUse.because(why)
        });
    }
    let address = SocketAddr::new(ip, wanted);
    match tables.sockets.bound_to(address) {
        Some(holder) if !closing::close_if_abandoned(tables, txn, cx, holder) => {
            let why = format!("{address} is in use by process {}", tables.sockets[holder].pid());
            Err(RefusalCode::AddressInUse.because(why))
        }
        _ => Ok(wanted),
    }
}

pub(super) fn set_buffers(
    tables: &mut Tables,
    txn: &mut Txn,
    cx: &mut Context,
    id: SocketId,
    send: Option<u32>,
    receive: Option<u32>,
) -> Result<(), Refusal> {
    let committed = commit(tables, txn, cx);
    let (socket, most) = (&tables.sockets[id], cx.config.limits.max_buffer);
    let clamp = |size: u32| u64::from(size.min(most).max(MIN_BUFFER));
    let changes = [
        (&socket.page.send_buffer, send.map(clamp)),
        (&socket.page.receive_buffer, receive.map(clamp)),
    ];
    if changes.iter().any(|(word, size)| size.is_some_and(|size| size > word.load(Relaxed))) {
        let checked = tables.sockets.users.check_memory(socket.uid);
        checked.inspect_err(|refusal| drops::note_refusal(cx, refusal))?;
    }
    for (word, size) in changes {
        size.inspect(|&size| word.store(size, SeqCst));
    }
    backpressure::review_port(&committed, tables, cx, id);
    tables.sockets.wake_senders(&committed, id, cx.now);
    Ok(())
}
