use std::net::Ipv4Addr;

use super::*;
use crate::state::Journal;

/// An idle log skips its file in a commit, which must never hide a change.
#[test]
fn every_commit_reaches_the_file_however_long_the_log_was_idle() {
    let home = tempfile::tempdir().unwrap();
    let folder = Folder::take(&home.path().join("s")).unwrap();
    let mut journal = Journal::create(&folder).unwrap();
    let address = Ipv4Addr::LOCALHOST.into();
    let key = ConnKey { local: address, remote: address, tos: 0 };
    let mut durable = Durable::new(7);
    let mut log = Log::create(&folder, 1, key, &durable).unwrap();
    let (mut random, mut queued) = (fastrand::Rng::with_seed(1), 0);

    for step in 0..2000 {
        match random.u8(..8) {
            0 => {
                let len = random.u32(..100_000);
                let mut header = Header::new(1, 2, len);
                header.sequence = durable.next_tx.into();
                let origin = Origin { socket: 1, slot: 0, port: 2, report: false };
                log.append(origin, &header).unwrap();
                log.close_segment();
                (durable.next_tx, queued) = (durable.next_tx + 1, queued + 1);
            }
            1 | 2 if queued > 0 => {
                log.release_first(durable.next_tx);
                queued -= 1;
            }
            // Two values, so that an earlier state comes back.
            3 => durable.next_rx ^= 1,
            4 => log.trim(),
            _ => {}
        }
        let mut transaction = journal.begin();
        log.stage(&durable, &mut transaction);
        transaction.commit();
        log.applied();

        let (stored, _, stored_durable) = Log::open(&folder, 1).unwrap();
        assert_eq!(stored_durable, durable, "step {step}");
        assert_eq!((stored.head().0, stored.start()), (log.head().0, log.start()), "step {step}");
        assert_eq!(stored.segments().count(), queued, "step {step}");
    }
}
