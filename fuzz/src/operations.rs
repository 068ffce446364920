//! RDMA operations: what applications start and serve, and any request or answer from a peer.

use std::net::SocketAddr;

use arbitrary::{Result, Unstructured};
use rds_ipc::rdma::Cookie;
use rds_ipc::shm::{ClientPage, QueuePage};
use rds_proto::TransportKind::Ib;
use rds_proto::transport::LinkId;
use rds_proto::wire::{HEADER_LEN, Header};

use crate::network::Network;
use crate::observer::payload;
use crate::operation_frames::*;
use crate::operator::Operator;
use crate::rig::{LOCAL, Rig};
use crate::{damage, long_size, size, stream};

fn any_size(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<usize> {
    if script.ratio(1, 8)? { long_size(script).map(|len| rig.spend(len)) } else { size(script) }
}

/// Like a move of [`stream`], it first sets up whatever it lacks.
pub fn act(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    let choice = script.int_in_range(0..=15)?;
    let Some((link, key)) = stream::link(rig, false, script)? else { return Ok(()) };
    let Some((index, port)) = stream::application_at(rig, key.local, script)? else {
        return Ok(());
    };
    let sizes = [any_size(rig, script)?, any_size(rig, script)?];
    let application = &mut rig.applications[index];
    if application.operator.is_none() && !application.rogue {
        application.operator = rig
            .engine
            .with(|engine| Operator::open(engine, application.number, &application.endpoint));
    }
    let (endpoint, descriptor) = (&application.endpoint, &application.descriptor);
    let Some(operator) = application.operator.as_mut().filter(|_| !application.rogue) else {
        return Ok(());
    };
    // There a registration waits for the daemon, which has no thread of its own here.
    if (choice == 0 || operator.regions.is_empty()) && !LOCAL.contains(&(key.local, Ib)) {
        operator.register((endpoint, descriptor), sizes[0].max(64), script.ratio(1, 4)?);
    }
    let cookie = script.choose(&operator.regions).ok().map(|(cookie, _)| *cookie);
    match choice {
        0 => {}
        1 => operator.free_oldest(),
        2..=5 => {
            let ip = if script.ratio(1, 4)? { key.local } else { key.remote };
            let to = SocketAddr::new(ip, port);
            operator.start((endpoint, descriptor), (to, cookie), sizes, script)?;
        }
        6..=9 => request(&mut rig.network.borrow_mut(), (link, port, cookie), sizes, script)?,
        10..=12 => answer(&mut rig.network.borrow_mut(), link, script)?,
        13 => offer(&mut rig.network.borrow_mut(), (link, port, cookie), script)?,
        _ => rig.receive(index, script.int_in_range(1..=16)?),
    }
    rig.maybe_settle(script)?;
    // The threads do not always keep up.
    if script.ratio(3, 4)? {
        let operators = rig.applications.iter().filter(|it| !it.rogue).flat_map(|it| &it.operator);
        operators.for_each(Operator::serve);
        rig.maybe_settle(script)?;
    }
    Ok(())
}

/// An application overwrites what its thread shares with the daemon.
pub fn misbehave(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    let Ok(index) = script.choose_index(rig.applications.len()) else { return Ok(()) };
    rig.garble();
    let application = &mut rig.applications[index];
    application.rogue |= application.operator.is_some();
    let Some(operator) = &rig.applications[index].operator else { return Ok(()) };
    let len = operator.file.metadata().expect("it is open").len();
    let damaged = damage::to_file(&operator.file, ClientPage::RING_OFFSET, script);
    operator.ring_doorbell();
    rig.settle();
    // Closing its socket frees its regions, which would be `SIGBUS` in a file that is cut short.
    if operator.file.metadata().is_ok_and(|now| now.len() < len) {
        operator.file.set_len(len).expect("a hole takes no room");
    }
    damaged
}

/// Numbers a frame and sends it. Now and then its start is damaged, it is cut short, or its end is
/// late.
fn send(
    network: &mut Network,
    id: LinkId,
    mut header: Header,
    mut body: Vec<u8>,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    if script.ratio(1, 8)? {
        network.observer.garbled = true;
        let at = script.choose_index(DESCRIPTOR)?;
        match (script.ratio(1, 4)?, body.get_mut(at)) {
            (false, Some(byte)) => *byte = script.arbitrary()?,
            _ => body.truncate(at),
        }
    }
    let link = network.link(id);
    link.sent = link.sent.wrapping_add(1);
    (header.sequence, header.len) = (link.sent.into(), (body.len() as u32).into());
    header.ack = if script.ratio(3, 4)? { link.received } else { 0 }.into();
    network.feed(id, &[header.bytes(), &body].concat());
    let late = stream::late_part(HEADER_LEN + body.len(), script)?;
    network.delay(id, late);
    Ok(())
}

/// A link, a socket's port there, and one of that socket's cookies.
type Target = (LinkId, u16, Option<Cookie>);

fn request(
    network: &mut Network,
    (link, port, cookie): Target,
    [len, message_len]: [usize; 2],
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let kind = *script.choose(&[READ, WRITE, READ, WRITE, FETCH_ADD, COMPARE_SWAP])?;
    let len = if kind > WRITE { 8 } else { len };
    let (silent, address) = (script.arbitrary()?, *script.choose(&[0, 0, 0, 8, 1, u64::MAX])?);
    let (flags, key) = (if silent { SILENT } else { 0 }, cookie.map_or(1, Cookie::key));
    let mut body = descriptor([7; 8], [kind, flags, 0], key, address, len);
    body.extend(payload(if kind == WRITE { len } else { 0 }));
    body.extend(payload(if silent { 0 } else { message_len }));
    send(network, link, Header { flags: OPERATION, ..Header::new(2, port, 0) }, body, script)
}

/// Usually it answers the oldest request, once, and as it should.
fn answer(network: &mut Network, link: LinkId, script: &mut Unstructured<'_>) -> Result<()> {
    let unanswered = &mut network.link(link).operations.unanswered;
    let asked = match script.int_in_range(0..=7)? {
        6 => unanswered.pop_back(),
        7 => unanswered.front().copied(),
        _ => unanswered.pop_front(),
    };
    let Asked { id, ports, result_len } = asked.unwrap_or_default();
    let status = *script.choose(&[0, 0, 0, 1, 3, 200])?;
    let len = if status == 0 { result_len } else { 0 } + usize::from(script.ratio(1, 8)?);
    let body = [&descriptor(id, [ANSWER, 0, status], 0, 0, len), payload(len)].concat();
    send(
        network,
        link,
        Header { flags: OPERATION, ..Header::new(ports.0, ports.1, 0) },
        body,
        script,
    )
}

/// A message with a kernel's extensions: a key that was used, a cookie, or both.
fn offer(
    network: &mut Network,
    (link, port, cookie): Target,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let key = cookie.map_or(1, Cookie::key).to_be_bytes();
    let (used, offered) = ([&[2][..], &key].concat(), [&[3][..], &key, &[0; 4]].concat());
    let list = script.choose(&[[&used[..], &[]], [&offered, &[]], [&used, &offered]])?.concat();
    let mut header = Header::new(2, port, 0);
    header.extensions[..list.len()].copy_from_slice(&list);
    send(network, link, header, payload(script.arbitrary::<u8>()?.into()).to_vec(), script)
}
