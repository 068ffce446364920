//! What other hosts do.

use arbitrary::{Result, Unstructured};
use rds_proto::ConnKey;
use rds_proto::transport::{Event, Greeting};
use rds_proto::wire::{Extensions, Header, Identity, MAP_LEN, PING_PORT, PROBE_PORT, flag};

use crate::network::{Link, Network};
use crate::observer::payload;
use crate::rig::{LOCAL, PORTS, REMOTE, Rig};
use crate::{bundles, literal, size};

pub fn act(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    act_on(&mut rig.network.borrow_mut(), script)?;
    rig.maybe_settle(script)
}

fn act_on(network: &mut Network, script: &mut Unstructured<'_>) -> Result<()> {
    let (choice, age) = script.arbitrary().map(|byte: u8| (byte % 16, byte.leading_zeros() / 2))?;
    let chosen = network.links.iter_mut().rev().take(age as usize + 1).last();
    let Some((&id, (kind, link))) = chosen.filter(|_| choice > 0) else {
        let &(local, kind) = script.choose(&LOCAL)?;
        let tos = if kind.is_rdma() { script.int_in_range(0..=1)? } else { 0 };
        network.knock(kind, ConnKey { local, remote: *script.choose(&REMOTE)?, tos });
        return Ok(());
    };
    let bytes = match choice {
        1 | 2 => greeting(link, script)?.bytes().to_vec(),
        3 => frame(Header::map(), script)?,
        4 => {
            let flags = script.arbitrary::<u8>()? & (flag::HEARTBEAT_PING | flag::HEARTBEAT_PONG);
            let ack = near(link.received, script)?.into();
            Header { ack, flags, ..Header::new(0, 0, 0) }.bytes().to_vec()
        }
        5 => {
            link.sent = link.sent.wrapping_add(1);
            let pong = Header::new(PING_PORT, link.ping, 0);
            Header { sequence: link.sent.into(), ..pong }.bytes().to_vec()
        }
        6 => {
            network.observer.garbled = true;
            literal(script)?.to_vec()
        }
        7 => {
            network.fail(id);
            return Ok(());
        }
        8 => {
            link.room = if script.arbitrary()? { usize::MAX } else { size(script)? };
            (link.in_flight, link.stride) = (size(script)?, size(script)? + 1);
            network.events.push((*kind, Event::Writable(id)));
            return Ok(());
        }
        9 => {
            let kernel = Greeting::Kernel { ack: near(link.received, script)? };
            network.answer = *script.choose(&[Some(Greeting::Rdsd), Some(kernel), None])?;
            return Ok(());
        }
        _ => frame(message(link, script)?, script)?,
    };
    network.feed(id, &bytes);
    Ok(())
}

/// Usually the right number, and now and then one beside it or any other.
fn near(right: u64, script: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match script.arbitrary::<u8>()? {
        ..208 => right,
        step @ ..240 => right.wrapping_add(step.into()).wrapping_sub(224),
        step @ ..248 => u64::MAX - u64::from(step - 240),
        _ => script.arbitrary()?,
    })
}

fn greeting(link: &Link, script: &mut Unstructured<'_>) -> Result<Header> {
    let generation = near(7, script)? as u32;
    let identity = Identity { generation, knows: near(link.generation.into(), script)? as u32 };
    let rdsd = Some(identity).filter(|_| generation != 8);
    let mut hello = Header {
        sequence: 1.into(),
        ack: near(0, script)?.into(),
        extensions: Extensions { rdsd, paths: Some(8), ..Extensions::default() }.encode(),
        ..Header::new(PROBE_PORT, PING_PORT, 0)
    };
    // This comes last, so that an input which ends here is the first release's greeting.
    let Some((abilities, branch)) = script.arbitrary::<Option<(u8, [u8; 3])>>()? else {
        return Ok(hello);
    };
    if rdsd.is_some() {
        hello.extensions[..8].copy_from_slice(&[0, 0, 0, 0, 0, 0, 0x52, abilities]);
        hello.padding = [branch[0] / 128, branch[1].saturating_sub(246), branch[2] % 10, 0];
    } else {
        hello.set_numbers_paths();
    }
    Ok(hello)
}

fn message(link: &mut Link, script: &mut Unstructured<'_>) -> Result<Header> {
    let mut header = Header::new(*script.choose(&PORTS)?, *script.choose(&PORTS)?, 0);
    link.sent = near(link.sent.wrapping_add(1), script)?;
    (header.sequence, header.ack) = (link.sent.into(), near(link.received, script)?.into());
    header.len = (near(size(script)? as u64, script)? as u32).into();
    if script.ratio(1, 4)? {
        header.flags = script.arbitrary()?;
        header.extensions = if script.arbitrary()? { script.arbitrary()? } else { [0; 16] };
    }
    Ok(header)
}

fn frame(header: Header, script: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    if header.is_bundle() {
        return Ok(bundles::frame(header, script)?.0);
    }
    let mut payload = payload(header.check().unwrap_or(0)).to_vec();
    if header.is_map() && payload.len() == MAP_LEN {
        // A map's bits for the ports in use, and perhaps for all the others.
        payload.fill(if script.ratio(1, 16)? { 0xff } else { 0 });
        payload[0] = script.arbitrary()?;
    }
    Ok([header.bytes(), &payload].concat())
}
