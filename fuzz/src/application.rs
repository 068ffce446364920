//! What applications do with their sockets, and what they should not.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use arbitrary::{Result, Unstructured};
use rds_ipc::shm::{ClientPage, QueuePage, signal};
use rustix::net::{self, RecvFlags, SendFlags};

use crate::client::Application;
use crate::observer::payload;
use crate::rig::{LOCAL, PORTS, REMOTE, Rig};
use crate::{damage, literal, size};

const MAX_SOCKETS: usize = 6;

pub fn destination(script: &mut Unstructured<'_>) -> Result<SocketAddr> {
    let ip = *script.choose(&[REMOTE[0], REMOTE[1], LOCAL[0].0, LOCAL[1].0])?;
    Ok((ip, *script.choose(&PORTS)?).into())
}

pub fn act(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    let (choice, count) = (script.int_in_range(0..=15)?, rig.applications.len());
    if count == 0 || (choice == 0 && count < MAX_SOCKETS) {
        let address = (script.choose(&LOCAL)?.0, *script.choose(&PORTS)?).into();
        let opened = rig.engine.with(|engine| Application::open(engine, 1, Some(address)));
        rig.applications.extend(opened);
        return Ok(());
    }
    let index = script.choose_index(count)?;
    let Application { number, ref endpoint, rogue, .. } = rig.applications[index];
    match choice {
        1 => {
            let closed = rig.applications.remove(index);
            if !rogue && script.arbitrary()? {
                closed.endpoint.announce_close(closed.descriptor.as_fd());
            }
        }
        2 => {
            let to = if script.arbitrary()? { Some(destination(script)?) } else { None };
            let _ = rig.engine.with(|engine| engine.cancel(number, to));
        }
        3 => {
            let sizes = [None, Some(0), Some(10_000), Some(u32::MAX)];
            let (send, receive) = (*script.choose(&sizes)?, *script.choose(&sizes)?);
            let _ = rig.engine.with(|engine| engine.set_buffers(number, send, receive));
        }
        _ if rogue => {}
        4 => {
            let page = endpoint.options();
            let options = [&page.tos, &page.report_undelivered, &page.monitor_congestion];
            script.choose(&options)?.fetch_xor(1, Relaxed);
        }
        5..=7 => rig.receive(index, script.int_in_range(1..=16)?),
        _ => {
            let (to, payload) = (destination(script)?, payload(size(script)?));
            for _ in 0..script.int_in_range(1..=8)? {
                rig.applications[index].send(Some(to), payload);
            }
        }
    }
    rig.maybe_settle(script)
}

pub fn misbehave(rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<()> {
    let Ok(index) = script.choose_index(rig.applications.len()) else { return act(rig, script) };
    rig.garble();
    let application = &mut rig.applications[index];
    application.rogue = true;
    let Application { descriptor, endpoint, file, .. } = application;
    let bell = match script.int_in_range(0..=7)? {
        0 => literal(script)?,
        1 => {
            let _ = net::recv(&descriptor, &mut [0u8; 0], RecvFlags::DONTWAIT);
            &[]
        }
        _ => {
            damage::to_file(file, ClientPage::RING_OFFSET, script)?;
            &[]
        }
    };
    let doorbell = signal::doorbell_address(endpoint.daemon_page().doorbell().load(Relaxed));
    let _ = doorbell.and_then(|to| net::sendto(descriptor, bell, SendFlags::DONTWAIT, &to));
    rig.maybe_settle(script)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_same_host_log_that_has_delivered_more_than_it_has_sent_is_set_aside() {
        // Offsets in a log's file.
        const LOCAL_ADDRESS: u64 = 16;
        const REMOTE_ADDRESS: u64 = 32;
        const NEXT_EXPECTED: u64 = 96;
        let (rig, address) = (Rig::new(), Some((LOCAL[0].0, PORTS[0]).into()));
        let application = rig.engine.with(|engine| Application::open(engine, 1, address)).unwrap();
        // A same-host log is emptied at once, so the damage makes one of a silent peer's.
        rig.network.borrow_mut().answer = None;
        assert!(application.send(Some((REMOTE[0], PORTS[0]).into()), b"waits"));
        let rig = rig.replace(|folder| {
            for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
                if path.extension().is_some_and(|kind| kind == "log") {
                    let log = File::options().read(true).write(true).open(path).unwrap();
                    let mut local = [0; 16];
                    log.read_exact_at(&mut local, LOCAL_ADDRESS).unwrap();
                    log.write_all_at(&local, REMOTE_ADDRESS).unwrap();
                    log.write_all_at(&1000_u64.to_ne_bytes(), NEXT_EXPECTED).unwrap();
                }
            }
        });
        assert_eq!(rig.finish()["state_set_aside"], 1);
    }
}
