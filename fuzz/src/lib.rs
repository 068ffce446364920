//! Fuzz targets for everything that rdsd reads from others.
//!
//! Each reads its input as a script, and plays it against the daemon's real engine and state
//! folder. Transports are scripted, so no packet leaves the process. A target panics if the engine
//! does, or never comes to rest, or writes something malformed, or changes a payload, or harms a
//! bystander.

mod application;
mod bundles;
mod client;
mod cm;
mod control;
mod damage;
mod grants;
mod network;
mod observer;
mod operation_frames;
mod operations;
mod operator;
mod peer;
mod rig;
mod stream;
mod tls;

use std::collections::BTreeMap;

use arbitrary::{Result, Unstructured};
use rds_proto::wire::{MAX_PAYLOAD, MAX_RECEIVED_PAYLOAD};

pub use cm::cm;
pub use control::control;
use rig::Rig;
pub use tls::tls;

/// The daemon's counters, and what its peers and clients saw. They show how far an input got.
pub type Counters = BTreeMap<String, u64>;

/// One step of a script.
type Move = fn(&mut Rig, &mut Unstructured<'_>) -> Result<()>;

/// Steps in one script, so that every input is quick.
const MAX_MOVES: usize = 200;

fn play(rig: &mut Rig, script: &mut Unstructured<'_>, most: usize, moves: &[Move]) {
    for _ in 0..most {
        if script.is_empty() || script.choose(moves).and_then(|step| step(rig, script)).is_err() {
            break;
        }
    }
}

/// A target's own moves, and as many of long messages as the first byte says: from none to most.
fn with_streams(own: &[Move], script: &mut Unstructured<'_>) -> Vec<Move> {
    let share = *script.choose(&[0, 2, 6, 30]).unwrap_or(&0);
    [own, &vec![stream::act as Move; share]].concat()
}

/// Peers that send any frames and bytes, on links that come, block and fail at any moment.
pub fn wire(data: &[u8]) -> Counters {
    let (mut rig, script) = (Rig::new(), &mut Unstructured::new(data));
    let moves =
        with_streams(&[peer::act, peer::act, peer::act, application::act, Rig::act], script);
    play(&mut rig, script, MAX_MOVES, &moves);
    rig.finish()
}

/// Applications that overwrite and truncate their shared memory while it is in use.
pub fn shm(data: &[u8]) -> Counters {
    let (mut rig, script) = (Rig::new(), &mut Unstructured::new(data));
    let own: [Move; 5] =
        [application::act, application::act, application::misbehave, peer::act, Rig::act];
    let moves = with_streams(&own, script);
    play(&mut rig, script, MAX_MOVES, &moves);
    rig.finish()
}

/// A daemon dies with work in progress, its files are damaged, and another takes over.
pub fn recovery(data: &[u8]) -> Counters {
    let (mut rig, script) = (Rig::new(), &mut Unstructured::new(data));
    let moves = with_streams(&[application::act, application::act, peer::act, Rig::act], script);
    let before = script.int_in_range(0..=30).unwrap_or_default();
    play(&mut rig, script, before, &moves);
    let mut rig = rig.replace(|folder| {
        for _ in 0..script.int_in_range(1..=8).unwrap_or_default() {
            let _ = damage::to_folder(folder, script);
        }
    });
    play(&mut rig, script, MAX_MOVES / 4, &moves);
    rig.finish()
}

/// RDMA operations in both directions, among all that the targets above do.
pub fn operations(data: &[u8]) -> Counters {
    let (mut rig, script) = (Rig::new(), &mut Unstructured::new(data));
    let mut moves: Vec<Move> = vec![stream::act, peer::act, application::act, Rig::act];
    moves.extend([operations::act as Move; 10]);
    moves.extend(script.arbitrary().unwrap_or(false).then_some(operations::misbehave as Move));
    let before = script.int_in_range(0..=MAX_MOVES / 2).unwrap_or_default();
    play(&mut rig, script, before, &moves);
    let mut rig = match script.int_in_range(0..=3) {
        Ok(0) => rig.replace(|folder| _ = damage::to_folder(folder, script)),
        _ => rig.restart(|_| ()),
    };
    play(&mut rig, script, MAX_MOVES / 2, &moves);
    rig.finish()
}

/// A size of message. Most are small, so that the large ones do not take all the time.
fn size(script: &mut Unstructured<'_>) -> Result<usize> {
    Ok(match script.arbitrary::<u8>()? {
        small @ ..224 => small.into(),
        medium @ ..255 => usize::from(medium - 223) * 1021,
        255 => *script.choose(&[4096, 8192, 65_536, 300_000, (1 << 20) - 1, 1 << 20])?,
    })
}

/// A size of 16 KiB or more. Half are at or beside a size at which the daemon changes its ways.
fn long_size(script: &mut Unstructured<'_>) -> Result<usize> {
    // A zero-copy send; direct placement and the standing grant; one read; and the two limits.
    const EDGES: [usize; 6] =
        [32 << 10, 64 << 10, 256 << 10, MAX_PAYLOAD, MAX_PAYLOAD, MAX_RECEIVED_PAYLOAD];
    Ok(match script.arbitrary::<u8>()? {
        0..128 => script.choose(&EDGES)?.wrapping_add_signed(*script.choose(&[0, 0, 1, -1, -48])?),
        128..224 => script.int_in_range(16 << 10..=160 << 10)?,
        _ => script.int_in_range(16 << 10..=MAX_PAYLOAD)?,
    })
}

/// Up to 255 bytes of the script as they are.
fn literal<'a>(script: &mut Unstructured<'a>) -> Result<&'a [u8]> {
    let len = usize::from(script.arbitrary::<u8>()?);
    script.bytes(len.min(script.len()))
}
