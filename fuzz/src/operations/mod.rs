//! RDMA operations: what applications start and serve, and any request or answer from a peer.

mod frames;
mod operator;

use std::net::SocketAddr;

use arbitrary::{Result, Unstructured};
pub use frames::Frames;
pub use operator::Operator;
use rds_ipc::shm::{ClientPage, QueuePage};
use rds_proto::TransportKind::Ib;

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
        application.operator = rig.engine.with(|engine| Operator::open(engine, application));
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
        6..=9 => {
            frames::request(&mut rig.network.borrow_mut(), (link, port, cookie), sizes, script)?
        }
        10..=12 => frames::answer(&mut rig.network.borrow_mut(), link, script)?,
        13 => frames::offer(&mut rig.network.borrow_mut(), (link, port, cookie), script)?,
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
    if let Some(operator) = &application.operator {
        application.rogue = true;
        damage::to_file(&operator.file, ClientPage::RING_OFFSET, script)?;
        operator.ring_doorbell();
    }
    rig.maybe_settle(script)
}
