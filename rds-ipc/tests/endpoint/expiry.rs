//! The deadlines and tokens that a send writes, and when a flush is over.

use std::io::IoSlice;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rds_ipc::shm::{DaemonPage, Head, QueueFile};
use rds_ipc::{Blocking, Completion, OptionError, SendError};

use crate::Rig;

fn send(rig: &Rig, payload: &[u8]) {
    let (descriptor, to) = (UnixDatagram::unbound().unwrap(), ([127, 0, 0, 2], 0x0707).into());
    rig.endpoint.send(&descriptor, Some(to), &[IoSlice::new(payload)], Blocking::No).unwrap();
}

#[allow(unsafe_code)]
fn records(rig: &Rig) -> Vec<Vec<u8>> {
    let (head, mut tail) = (Head(rig.client.send_head.load(SeqCst)), 0);
    let next = || {
        let record = rig.client.ring().peek(head, tail).unwrap()?;
        tail = record.next;
        // SAFETY: nothing writes to the ring meanwhile.
        Some(unsafe { record.bytes() }.to_vec())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn a_deadline_is_rounded_up_costs_no_credit_and_is_written_only_while_asked_for() {
    let mut rig = Rig::bound(None);
    rig.daemon.features.store(DaemonPage::EXPIRY, SeqCst);
    rig.endpoint.set_clock(|| Duration::from_micros(5_000_001));
    rig.endpoint.set_expiry(Some(Duration::from_micros(249_001))).unwrap();
    assert_eq!(rig.endpoint.expiry(), Some(Duration::from_millis(250)));
    send(&rig, &[1; 100]);
    rig.endpoint.set_expiry(None).unwrap();
    send(&rig, &[2; 100]);

    let expiring = [&[7, 7][..], &0x8000u16.to_ne_bytes(), &5251u64.to_ne_bytes(), &[1; 100]];
    assert_eq!(records(&rig), [expiring.concat(), [&[7, 7, 0, 0][..], &[2; 100]].concat()]);
    assert_eq!(rig.daemon.outstanding_to(&rig.client, 0), 200);
}

#[test]
fn a_token_follows_the_deadline_and_an_older_daemon_is_sent_none() {
    let mut rig = Rig::bound(None);
    rig.daemon.features.store(DaemonPage::EXPIRY, SeqCst);
    rig.endpoint.set_clock(|| Duration::ZERO);
    rig.endpoint.set_expiry(Some(Duration::from_millis(5))).unwrap();
    let (descriptor, to) = (UnixDatagram::unbound().unwrap(), ([127, 0, 0, 2], 0x0707).into());
    let (parts, token) = ([IoSlice::new(b"hi")], Some(Completion::always(9)));
    let send = || rig.endpoint.send_with(&descriptor, Some(to), &parts, token, Blocking::No);
    assert_eq!(send(), Err(SendError::Unsupported));

    rig.daemon.features.fetch_or(DaemonPage::COMPLETIONS, SeqCst);
    assert_eq!(send(), Ok(2));
    let [deadline, token] = [5u64, 9].map(u64::to_ne_bytes);
    let record = [&[7, 7][..], &0xe000u16.to_ne_bytes(), &deadline, &token, b"hi"];
    assert_eq!(records(&rig), [record.concat()]);
}

#[test]
fn an_expiry_that_is_out_of_range_or_unsupported_is_refused() {
    let (endpoint, daemon) = crate::endpoint();
    let longest = Duration::from_millis(i32::MAX as u64);
    daemon.features.store(DaemonPage::PEER_NOTICES, SeqCst);
    assert_eq!(endpoint.set_expiry(Some(longest)), Err(OptionError::Unsupported("expiry")));
    assert_eq!(endpoint.expiry(), None);

    daemon.features.store(DaemonPage::EXPIRY, SeqCst);
    endpoint.set_expiry(Some(longest)).unwrap();
    for bad in [Duration::ZERO, longest + Duration::from_nanos(1), Duration::MAX] {
        assert_eq!(endpoint.set_expiry(Some(bad)), Err(OptionError::ExpiryOutOfRange(bad)));
    }
    assert_eq!(endpoint.expiry(), Some(longest));
}

#[test]
fn a_flush_waits_for_credit_that_was_given_back_early() {
    let rig = Rig::bound(None);
    send(&rig, &[0; 100]);
    rig.daemon.unconfirmed.store(100, SeqCst);
    rig.daemon.released.store(100, SeqCst);
    assert_eq!(rig.endpoint.flush(Some(Duration::ZERO)), Err(SendError::TimedOut));
    rig.daemon.unconfirmed.store(0, SeqCst);
    assert_eq!(rig.endpoint.flush(Some(Duration::ZERO)), Ok(()));
}
