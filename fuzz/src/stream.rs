//! Long messages and bursts in both directions, between applications and an rdsd that offers grants.
//!
//! Each move first sets up whatever it lacks, so a few bytes of script move a megabyte. The other
//! moves act on the same links and sockets, and so disturb these at any point.

use std::net::{IpAddr, SocketAddr};

use arbitrary::{Result, Unstructured};
use rds_proto::ConnKey;
use rds_proto::grants::STANDING;
use rds_proto::transport::{Event, Greeting, LinkId};
use rds_proto::wire::{HEADER_LEN, Header, MAX_PAYLOAD, PING_PORT, PROBE_PORT};

use crate::client::Application;
use crate::grants::{self, ASK, GRANT, RELEASE};
use crate::network::Network;
use crate::observer::payload;
use crate::rig::{LOCAL, REMOTE, Rig};
use crate::{bundles, long_size, size};

/// The ports that sockets can bind.
const PORTS: [u16; 3] = [2, 3, 4];

pub fn act(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    let choice = script.int_in_range(0..=19)?;
    let Some((id, key)) = link(rig, choice == 0, script)? else { return Ok(()) };
    let Some((index, port)) = application_at(rig, key.local, script)? else { return Ok(()) };
    match choice {
        0 => {}
        1..=4 => send(rig, index, key.remote, script)?,
        5 | 6 => rig.receive(index, script.int_in_range(1..=4)?),
        7..=10 => {
            let len = rig.spend(long_size(script)?);
            message(&mut rig.network.borrow_mut(), id, port, len, script)?;
        }
        18 => send_burst(rig, index, key.remote, script)?,
        19 => bundle(&mut rig.network.borrow_mut(), id, port, script)?,
        _ => signal(&mut rig.network.borrow_mut(), id, port, script)?,
    }
    rig.maybe_settle(script)
}

/// A link to such a peer, which is a new one if that is wanted or there is none.
pub fn link(
    rig: &Rig,
    is_new: bool,
    script: &mut Unstructured<'_>,
) -> Result<Option<(LinkId, ConnKey)>> {
    let met = rig.network.borrow().links_with_grants();
    if is_new || met.is_empty() {
        meet(rig, script)
    } else {
        script.choose(&met).map(|&it| Some(it))
    }
}

/// An rdsd's greeting with every ability but TLS, and the second frame that confirms its generation.
pub fn greeting(knows: u32) -> Vec<u8> {
    let mut hello = Header { sequence: 1.into(), ..Header::new(PROBE_PORT, PING_PORT, 0) };
    hello.extensions[6..12].copy_from_slice(&[0x52, 55, 0, 0, 0, 7]);
    hello.extensions[12..].copy_from_slice(&knows.to_be_bytes());
    [hello.bytes(), Header::new(0, 0, 0).bytes()].concat()
}

/// Brings up a link: one that the daemon has dialled if there is one, or else a new one.
fn meet(rig: &Rig, script: &mut Unstructured<'_>) -> Result<Option<(LinkId, ConnKey)>> {
    // TCP most of all, as only that has zero-copy sends.
    let &(local, kind) = script.choose(&[LOCAL[0], LOCAL[0], LOCAL[1], LOCAL[2]])?;
    let key = ConnKey { local, remote: *script.choose(&REMOTE)?, tos: 0 };
    let repeats = script.ratio(1, 8)?;
    if rig.network.borrow().silent_link(key).is_none() {
        rig.network.borrow_mut().answer = Some(Greeting::Rdsd);
        rig.network.borrow_mut().knock(kind, key);
        rig.settle();
    }
    let mut network = rig.network.borrow_mut();
    let Some(id) = network.silent_link(key) else { return Ok(None) };
    let link = network.link(id);
    // Either it starts again, with duplicates, or beyond all that earlier links can have carried.
    (link.offers_grants, link.sent) = (true, if repeats { 1 } else { id.0 << 16 });
    let greeting = greeting(link.generation);
    network.feed(id, &greeting);
    drop(network);
    rig.settle();
    Ok(rig.network.borrow().links.contains_key(&id).then_some((id, key)))
}

/// The index and port of an application at this address, which is opened if need be.
pub fn application_at(
    rig: &mut Rig,
    local: IpAddr,
    script: &mut Unstructured<'_>,
) -> Result<Option<(usize, u16)>> {
    let address = SocketAddr::new(local, *script.choose(&[2, 2, 2, 3, 4])?);
    let mut index = rig.applications.iter().position(|other| other.address == Some(address));
    if index.is_none() {
        let receive = *script.choose(&[None, Some(1 << 20), Some(4 << 20)])?;
        let opened = rig.engine.with(|engine| {
            let opened = Application::open(engine, 1, Some(address))?;
            let _ = engine.set_buffers(opened.number, Some(2 << 20), receive);
            opened.address.map(|_| opened)
        });
        index = opened.is_some().then_some(rig.applications.len());
        rig.applications.extend(opened);
    }
    Ok(index.map(|index| (index, address.port())))
}

fn send(rig: &mut Rig, index: usize, remote: IpAddr, script: &mut Unstructured<'_>) -> Result<()> {
    let (len, port) = (long_size(script)?, *script.choose(&PORTS)?);
    let Application { address, rogue, .. } = rig.applications[index];
    let to = if script.ratio(1, 8)? { address } else { Some((remote, port).into()) };
    for _ in 0..if rogue { 0 } else { script.int_in_range(1..=3)? } {
        let len = rig.spend(len);
        let taken = rig.applications[index].send(to, payload(len));
        assert!(!taken || len <= MAX_PAYLOAD, "a message of {len} bytes was taken");
        if len == MAX_PAYLOAD + 1 {
            rig.network.borrow_mut().observer.note("application_sent_too_much");
        }
    }
    Ok(())
}

/// Enough short messages for the daemon to bundle them.
fn send_burst(
    rig: &mut Rig,
    index: usize,
    remote: IpAddr,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let (len, to) = (script.arbitrary::<u8>()?, (remote, *script.choose(&PORTS)?).into());
    for extra in 0..if rig.applications[index].rogue { 0 } else { script.arbitrary::<u8>()? } {
        let len = rig.spend(usize::from(len) + usize::from(extra % 3));
        rig.applications[index].send(Some(to), payload(len));
    }
    Ok(())
}

/// The peer sends a bundle, which may begin with messages that it has sent already.
fn bundle(
    network: &mut Network,
    id: LinkId,
    port: u16,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let (link, mut header) = (network.link(id), Header::new(PORTS[0], port, 0));
    let before = link.sent.wrapping_sub(*script.choose(&[0, 0, 1, 2])?);
    (header.sequence, header.ack) = (before.wrapping_add(1).into(), link.received.into());
    header.extensions[0] = bundles::MARK;
    let (frame, count) = bundles::frame(header, script)?;
    link.sent = link.sent.max(before.wrapping_add(count));
    network.observer.note("peer_sent_a_bundle");
    network.feed(id, &frame);
    let late = late_part(frame.len(), script)?;
    network.delay(id, late);
    Ok(())
}

/// The peer sends a message, whether or not it has room. The end of it may be late.
fn message(
    network: &mut Network,
    id: LinkId,
    port: u16,
    len: usize,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let (link, mut header) = (network.link(id), Header::new(PORTS[0], port, len as u32));
    link.sent = link.sent.wrapping_add(1);
    (header.sequence, header.ack) = (link.sent.into(), link.received.into());
    let room = link.grants.room(port);
    let (had, frame_len) = (*room, HEADER_LEN + len);
    *room = had.saturating_sub(frame_len);
    let is_too_long = header.check().is_err();
    link.sent_too_much |= is_too_long;
    if frame_len > had {
        network.observer.note("peer_overran_its_room");
    } else if frame_len > STANDING {
        network.observer.note("peer_used_a_grant");
    }
    network.feed(id, header.bytes());
    if !is_too_long {
        network.feed(id, payload(len));
    }
    let late = late_part(frame_len, script)?;
    network.delay(id, late);
    Ok(())
}

/// How many of the last bytes have yet to arrive.
pub fn late_part(len: usize, script: &mut Unstructured<'_>) -> Result<usize> {
    Ok(match script.int_in_range(0..=5)? {
        0..=2 => 0,
        3 => size(script)?,
        4 => len.saturating_sub(size(script)?),
        _ => len / 256 * usize::from(script.arbitrary::<u8>()?),
    })
}

/// What the peer and its link do besides carrying messages.
fn signal(
    network: &mut Network,
    id: LinkId,
    port: u16,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let link = network.link(id);
    let mut header = match script.int_in_range(0..=11)? {
        0..=2 => grants::frame(ASK, port, amount(script)?, amount(script)?),
        3 => {
            let room = link.grants.room(port);
            *room = STANDING.min(*room);
            grants::frame(RELEASE, port, 0, 0)
        }
        4..=7 => {
            // Without an ask, it grants what nobody has asked for.
            let (port, (need, wish)) = link.grants.asks.pop_first().unwrap_or((port, (1, 0)));
            let right = [need, need.saturating_add(wish), need.saturating_add(wish / 2)];
            let bytes =
                if script.ratio(1, 6)? { amount(script)? } else { *script.choose(&right)? };
            grants::frame(GRANT, port, bytes, 0)
        }
        8 => grants::frame(script.arbitrary()?, script.arbitrary()?, amount(script)?, 0),
        9 => {
            let late = late_part(link.late, script)?.min(link.late);
            network.delay(id, late);
            return Ok(());
        }
        10 => {
            link.room = if script.arbitrary()? { usize::MAX } else { long_size(script)? };
            network.raise(id, Event::Writable(id));
            return Ok(());
        }
        _ => Header::new(0, 0, 0),
    };
    if script.ratio(3, 4)? {
        header.ack = link.received.into();
    }
    network.feed(id, header.bytes());
    Ok(())
}

/// Bytes to ask for or to grant.
fn amount(script: &mut Unstructured<'_>) -> Result<u32> {
    Ok(match script.int_in_range(0..=7)? {
        0 => 0,
        1 => u32::MAX,
        2 => size(script)? as u32,
        _ => (HEADER_LEN + long_size(script)?) as u32,
    })
}
