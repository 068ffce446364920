//! When a socket's locks are biased.

use std::io::IoSlice;
use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::Blocking;
use rds_ipc::shm::DaemonPage;

use crate::Rig;

/// Whether the send lock is biased after these turns, every second of which is on another thread.
fn is_biased(features: u64, turns: &[usize]) -> bool {
    let rig = Rig::with_features(Some("absent".into()), features);
    rig.daemon.bound.set(Some(([127, 0, 0, 1], 9).into()));
    rig.daemon.send_buffer.store(1 << 20, SeqCst);
    let (endpoint, to) = (&rig.endpoint, Some(([127, 0, 0, 1], 9).into()));
    let send = |count| {
        for _ in 0..count {
            endpoint.send(std::io::stdin(), to, &[IoSlice::new(b"x")], Blocking::No).unwrap();
        }
    };
    for (index, &count) in turns.iter().enumerate() {
        match index % 2 {
            0 => send(count),
            _ => std::thread::scope(|scope| scope.spawn(|| send(count)).join().unwrap()),
        }
    }
    rig.client.send_lock.forbid_bias()
}

#[test]
fn only_a_long_streak_earns_the_bias_and_each_loss_doubles_it() {
    let known = DaemonPage::BIASED_LOCKS;
    assert!(is_biased(known, &[300]));
    assert!(!is_biased(0, &[300]), "an older daemon would not end it for an older library");
    assert!(!is_biased(known, &[200, 1, 200]));
    assert!(!is_biased(known, &[300, 1, 500]));
    assert!(is_biased(known, &[300, 1, 520]));
    assert!(!is_biased(known, &[300, 2000]), "the first owner stays the only one");
}
