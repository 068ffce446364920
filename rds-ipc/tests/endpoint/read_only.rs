//! Safe code cannot fault on, or change, a file that it mapped for reading.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rds_ipc::shm::record::Incoming;
use rds_ipc::shm::{Access, ClientPage, DaemonPage, Head, Mapping, QueueFile, ReadOnlyMapping};
use rds_ipc::{Blocking, Received};
use rds_proto::TransportKind;

use crate::{create, endpoint};

/// Appends a record to an empty receive ring.
fn produce(daemon: &Mapping<DaemonPage>, body: &[u8]) -> Head {
    let mut space = daemon.ring().reserve(Head::default(), 0, body.len(), |_| true).unwrap();
    space.body().copy_from_slice(body);
    space.finish(body.len())
}

#[test]
fn a_read_only_mapping_follows_the_writer() {
    let (file, daemon) = create::<DaemonPage>();
    let reader = ReadOnlyMapping::<DaemonPage>::new(file.as_fd()).unwrap();
    for size in [1, 2] {
        daemon.send_buffer.store(size, SeqCst);
        assert_eq!(reader.send_buffer().load(SeqCst), size);
    }
    let mut body = [0; 5];
    reader.peek(produce(&daemon, b"hello"), 0).unwrap().unwrap().copy_to(0, &mut body);
    assert_eq!(&body, b"hello");
}

#[test]
fn a_read_only_mapping_refuses_another_kind_of_file() {
    let error = ReadOnlyMapping::<DaemonPage>::new(create::<ClientPage>().0.as_fd()).unwrap_err();
    assert_eq!(error.to_string(), "its magic number is wrong");
}

#[test]
fn a_mapping_with_read_access_neither_produces_nor_discards_and_stays_live() {
    let (file, daemon) = create::<DaemonPage>();
    let reader = Mapping::<DaemonPage>::new(file.as_fd(), Access::Read).unwrap();
    let head = produce(&daemon, b"hello");

    assert!(reader.ring().reserve(head, 0, 1, |_| true).is_none());
    reader.ring().trimmed(head);
    assert!(reader.populate(0..4096));
    reader.discard_from(0);

    daemon.send_buffer.store(7, SeqCst);
    assert_eq!(reader.send_buffer.load(SeqCst), 7);
    for mapping in [&daemon, &reader] {
        assert_eq!(mapping.ring().peek(head, 0).unwrap().unwrap().size(), 5);
    }
}

#[test]
fn stores_through_a_mapping_with_read_access_never_reach_the_file() {
    let (file, daemon) = create::<DaemonPage>();
    let reader = Mapping::<DaemonPage>::new(file.as_fd(), Access::Read).unwrap();
    reader.cut_off.store(1, SeqCst);
    reader.word(reader.offset_of(&reader.send_buffer)).unwrap().store(1, SeqCst);
    reader.preamble().seal::<ClientPage>();

    assert_eq!((daemon.cut_off.load(SeqCst), daemon.send_buffer.load(SeqCst)), (0, 0));
    assert!(daemon.preamble().is_sealed::<DaemonPage>());
}

#[test]
#[expect(deprecated)]
fn status_shows_live_values_and_keeps_stores_from_the_socket() {
    let (endpoint, daemon) = endpoint();
    let status = endpoint.status();
    for size in [1, 2] {
        daemon.send_buffer.store(size, SeqCst);
        assert_eq!(status.send_buffer.load(SeqCst), size);
    }

    status.send_buffer.store(99, SeqCst);
    status.set_transport(TransportKind::Ib);
    assert_eq!((daemon.send_buffer.load(SeqCst), daemon.transport()), (2, None));
    assert_eq!(endpoint.daemon_page().send_buffer().load(SeqCst), 2);

    daemon.send_buffer.store(3, SeqCst);
    assert_eq!(endpoint.status().send_buffer.load(SeqCst), 3);
}

#[test]
#[expect(deprecated)]
fn a_sleep_function_may_store_to_its_word_and_the_receive_still_ends() {
    static SLEEPS: AtomicU32 = AtomicU32::new(0);
    let (mut endpoint, daemon) = endpoint();
    endpoint.sleep_with(|word, seen, timeout| {
        word.store(seen, SeqCst);
        SLEEPS.fetch_add(1, SeqCst);
        rustix::thread::futex::wait(word, rustix::thread::futex::Flags::empty(), seen, timeout)
    });
    let descriptor = UnixDatagram::unbound().unwrap();
    thread::scope(|scope| {
        let is_message = |received: Received<'_>| matches!(received, Received::Message(_));
        let receiver =
            scope.spawn(move || endpoint.receive(&descriptor, Blocking::Yes, false, is_message));
        while SLEEPS.load(SeqCst) == 0 && !receiver.is_finished() {
            thread::yield_now();
        }
        daemon.receive_head.store(produce(&daemon, &[0; size_of::<Incoming>()]).0, SeqCst);
        assert_eq!(receiver.join().unwrap(), Ok(true));
    });
}
