//! A fault that strikes while messages wait at every stage, because their reader has stopped.

use rds_proto::TransportKind::{Ib, Tcp};

use super::app::{App, Role};
use super::audit::SHORTEST;
use super::faults::Fault;
use super::linux::Linux;
use super::setup::{config, plain_wiring, rdsd, socket};
use super::world::{Stack, World};
use super::{MILLISECOND, SECOND, between, explore, span};

/// More than a socket with the smallest buffer takes.
const BACKLOG: usize = 600 << 10;

#[test]
fn a_backlog_for_a_stopped_reader_outlasts_any_fault() {
    explore(&["recv_grant_waits", "recv_pauses", "stopped", "killed in a commit"], |mut rng| {
        let (kind, here) = ([Tcp, Tcp, Ib][rng.usize(..3)], rng.usize(..2));
        let (reader, there) = (socket(here, 0), 1 - here);
        let (sender, linux) = match rng.u8(..3) {
            0 => (socket(here, 1), false),
            from => (socket(there, 0), from == 2),
        };
        let stack = |host| {
            let mut config = config(host, kind);
            (config.socket.receive_buffer, config.limits.receive_overrun) = (4096, 0);
            if linux && host == there { Stack::Linux(Linux::new(sender)) } else { rdsd(config) }
        };
        let apps = [reader, sender].into_iter().filter(|&address| !linux || address == reader);
        let apps = apps.map(|address| App::new(address, Role::Threads)).collect();
        let mut world = World::new(plain_wiring(kind), vec![stack(0), stack(1)], apps, rng.fork());
        world.send(sender, reader, SHORTEST);
        world.settle(10 * SECOND);

        Fault::Distract(reader).inflict(&mut world, span(&mut rng, 100 * MILLISECOND, 2 * SECOND));
        let len = between(&mut rng, 1000, 100_000);
        (0..BACKLOG.div_ceil(len)).for_each(|_| world.send(sender, reader, len));
        if !linux {
            world.flush_plan(sender);
        }
        world.run_for(span(&mut rng, MILLISECOND / 8, 50 * MILLISECOND));
        let faults = [
            Fault::Reset(here, there),
            Fault::Sever { host: here, silently: false },
            Fault::Sever { host: there, silently: false },
            Fault::Stop(here),
            Fault::Kill(here, rng.u64(..20)),
        ];
        faults[rng.usize(..faults.len())].inflict(&mut world, 2 * SECOND);
        world.settle(20 * SECOND);
        world.finish()
    });
}
