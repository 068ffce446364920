//! `rds_client::RdsSocket`, as `docs/socket-api.md` describes it.

use std::fs;
use std::io::{ErrorKind, IoSlice};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use rds_client::{MAX_MESSAGE, RdsSocket, SendError, TransportKind, Undelivered};
use rds_tests::{Daemon, Netns, TIMEOUT, address, wait_for, wait_until};

use crate::support::{
    SIZES, address_of, bytes, drain, fill, freeze, receive, report, send_error, state_files,
};

const BRIEF: Duration = Duration::from_millis(30);

/// Runs a case between two daemons, and then within one.
fn on_both_routes(case: impl Fn(RdsSocket, RdsSocket)) {
    let (a, b) = Daemon::pair();
    println!("between two daemons");
    case(a.bind(0), b.bind(0));
    println!("within one daemon");
    case(a.bind(0), a.bind(0));
}

fn echo_every_size(near: RdsSocket, far: RdsSocket) {
    let mut buffer = vec![0; MAX_MESSAGE];
    for size in SIZES {
        let message = bytes(size, 1);
        assert_eq!(near.send_to(&message, address_of(&far)).unwrap(), size);
        let (len, from) = far.recv_from(&mut buffer).unwrap();
        assert_eq!((len, from), (size, address_of(&near)));
        far.send_to(&buffer[..len], from).unwrap();
        assert!(receive(&near) == message, "{size} bytes came back changed");
    }
}

#[test]
fn every_size_arrives_whole() {
    on_both_routes(echo_every_size);
}

#[test]
fn ipv6_works_between_two_hosts() {
    let Some((left, right)) = Netns::pair() else { return };
    let [a, b] = [&left, &right].map(|n| Daemon::builder().netns(n).listen(n.address6()).start());
    echo_every_size(a.bind(0), b.bind(0));
    assert_eq!(report(&a).connections[0].remote, b.address());
}

#[test]
fn with_no_configuration_all_of_loopback_is_served_without_a_network() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rdsd.sock");
    let mut rdsd = std::process::Command::new(rds_tests::binary("rdsd"));
    let rdsd = rds_tests::Process::spawn(rdsd.env("RDSD_SOCKET", &path));
    let mut control = wait_for("the daemon", || rds_client::Daemon::at(&path).ok());
    let bind = |address: SocketAddr| {
        let socket = RdsSocket::bind_at(&path, address).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket
    };
    echo_every_size(bind((address(), 0).into()), bind((address(), 0).into()));
    echo_every_size(bind((Ipv6Addr::LOCALHOST, 0).into()), bind((Ipv6Addr::LOCALHOST, 0).into()));
    let connections = control.report().unwrap().connections;
    assert_eq!(connections.iter().map(|c| c.link.is_some()).collect::<Vec<_>>(), [false; 3]);
    let tcp = rds_tests::sh("ss -Htanp");
    assert!(!tcp.contains(&format!("pid={},", rdsd.id())), "{tcp}");
}

#[test]
fn binding_says_what_is_wrong() {
    let daemon = Daemon::start();
    let failure = |at| RdsSocket::bind_at(daemon.socket(), at).unwrap_err().kind();
    let first = daemon.bind(4000);
    assert_eq!(first.transport(), Some(TransportKind::Tcp));
    assert_eq!(failure(address_of(&first)), ErrorKind::AddrInUse);
    assert_eq!(failure((address(), 0).into()), ErrorKind::AddrNotAvailable);
    assert!(RdsSocket::bind_at(daemon.socket(), "0.0.0.0:0").is_err());
    assert_ne!(address_of(&daemon.bind(0)).port(), 0);

    let clone = first.try_clone().unwrap();
    drop(first);
    assert_eq!(failure(address_of(&clone)), ErrorKind::AddrInUse);
    drop(clone);
    daemon.bind(4000);

    let nowhere = daemon.folder().join("nowhere");
    let error = RdsSocket::bind_at(&nowhere, "127.0.0.1:0").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NetworkDown);
    assert!(error.to_string().contains(nowhere.to_str().unwrap()), "{error}");
}

#[test]
fn a_bad_send_says_what_is_wrong_and_sends_nothing() {
    let (own, banned) = rds_tests::address_pair();
    let daemon = Daemon::builder().listen(own).set("peers.allow", own).start();
    let socket = daemon.bind(0);
    let failure = |len, to: SocketAddr| socket.send_to(&vec![0; len], to).unwrap_err().kind();
    assert_eq!(socket.send(b"x").unwrap_err().kind(), ErrorKind::NotConnected);
    assert_eq!(failure(MAX_MESSAGE + 1, address_of(&socket)), ErrorKind::InvalidInput);
    assert_eq!(failure(1, "0.0.0.0:1".parse().unwrap()), ErrorKind::InvalidInput);
    assert_eq!(failure(1, "[::1]:1".parse().unwrap()), ErrorKind::Unsupported);
    assert_eq!(failure(1, (banned, 1).into()), ErrorKind::HostUnreachable);

    socket.set_tos(3).unwrap();
    socket.send_to(b"first", address_of(&socket)).unwrap();
    assert_eq!(receive(&socket), b"first");
    assert_eq!(socket.set_tos(4).unwrap_err().kind(), ErrorKind::InvalidInput);
}

/// A stopped daemon, whose listening socket is replaced with one that shows whether anyone called.
pub struct StoppedDaemon<'a> {
    daemon: &'a mut Daemon,
    stand_in: UnixListener,
}

impl<'a> StoppedDaemon<'a> {
    pub fn new(daemon: &'a mut Daemon) -> Self {
        freeze(daemon);
        fs::rename(daemon.socket(), daemon.socket().with_extension("aside")).unwrap();
        let stand_in = UnixListener::bind(daemon.socket()).unwrap();
        stand_in.set_nonblocking(true).unwrap();
        Self { daemon, stand_in }
    }

    /// Lets it run again.
    #[track_caller]
    pub fn expect_no_call(self) {
        let call = self.stand_in.accept().map(drop).map_err(|error| error.kind());
        fs::rename(self.daemon.socket().with_extension("aside"), self.daemon.socket()).unwrap();
        self.daemon.signal(Signal::SIGCONT);
        assert_eq!(call, Err(ErrorKind::WouldBlock), "a client called the stopped daemon");
    }
}

/// Two daemons, of which the first allows only the second.
pub fn narrowed_pair() -> (Daemon, Daemon) {
    let far = Daemon::start();
    (Daemon::builder().set("peers.allow", far.address()).start(), far)
}

#[test]
fn a_non_blocking_send_checks_a_new_address_without_the_daemon() {
    let (mut near, far) = narrowed_pair();
    let (socket, reader, barred) = (near.bind(0), far.bind(0), SocketAddr::new(address(), 9));
    socket.set_nonblocking(true).unwrap();

    let stopped = StoppedDaemon::new(&mut near);
    for refused in [socket.try_send_to(b"", barred), socket.send_to(b"", barred)] {
        assert_eq!(send_error(&refused.unwrap_err()), Some(SendError::Unreachable));
    }
    socket.send_to(b"allowed", address_of(&reader)).unwrap();
    socket.send_to(b"served", address_of(&socket)).unwrap();
    stopped.expect_no_call();

    socket.set_nonblocking(false).unwrap();
    assert_eq!(receive(&reader), b"allowed");
    assert_eq!(receive(&socket), b"served");
}

#[test]
fn a_non_blocking_send_follows_changes_to_peers_allow() {
    let ((near, far), other) = (narrowed_pair(), Daemon::start());
    let (socket, reader) = (near.bind(0), other.bind(0));
    let failure = |to| send_error(&socket.try_send_to(b"barred", to).unwrap_err());
    assert_eq!(failure(address_of(&reader)), Some(SendError::Unreachable));

    let allow = format!("peers.allow={}", other.address());
    rds_tests::run(near.tool("rds-ctl").args(["set", &allow]));
    assert_eq!(failure((far.address(), 9).into()), Some(SendError::Unreachable));
    socket.try_send_to(b"allowed", address_of(&reader)).unwrap();
    assert_eq!(receive(&reader), b"allowed");
}

#[test]
fn connect_peek_truncation_and_gathering() {
    on_both_routes(|near, far| {
        near.connect(address_of(&far)).unwrap();
        far.connect((address_of(&near).ip(), 9)).unwrap();
        assert_eq!(near.peer_addr().unwrap(), address_of(&far));
        near.send_vectored(&[b"abc".as_slice(), b"", b"def"].map(IoSlice::new), None).unwrap();
        near.send(b"next").unwrap();

        let mut buffer = [0; 4];
        assert_eq!(far.peek_from(&mut buffer).unwrap(), (4, address_of(&near)));
        assert_eq!((far.peek(&mut buffer).unwrap(), &buffer), (4, b"abcd"));
        assert_eq!((far.recv(&mut buffer[..2]).unwrap(), &buffer[..2]), (2, &b"ab"[..]));
        assert_eq!(receive(&far), b"next");
    });
}

#[test]
fn batches_keep_their_order_and_stop_at_a_bad_message() {
    on_both_routes(|near, far| {
        let messages: Vec<_> = (0..100).map(|n| bytes(n, 2)).collect();
        let mut batch: Vec<_> = messages.iter().map(|m| (&m[..], address_of(&far))).collect();
        batch.extend([(&b"bad"[..], "0.0.0.0:1".parse().unwrap()), (b"late", address_of(&far))]);
        assert_eq!(near.send_batch(&batch).unwrap(), 100);
        assert!(near.send_batch(&batch[100..]).is_err());
        near.flush().unwrap();

        let mut got = Vec::new();
        let mut take = |most| far.recv_batch(most, |m, _| got.push(m.to_vec())).unwrap();
        assert_eq!([take(0), take(30), take(1000)], [0, 30, 70]);
        assert_eq!(got, messages);
    });
}

#[test]
fn a_batch_stops_where_single_sends_would() {
    let (daemon, absent) = (Daemon::start(), SocketAddr::new(address(), 1));
    let [single, batched] = [0; 2].map(|port| daemon.bind(port));
    let fit = fill(|message| single.try_send_to(message, absent), SendError::Full) as usize;
    batched.set_nonblocking(true).unwrap();
    let batch = vec![(&[0; 1024][..], absent); 2 * fit];
    assert_eq!(batched.send_batch(&batch).unwrap(), fit);
    assert_eq!(poll(&mut [PollFd::new(batched.as_fd(), PollFlags::POLLOUT)], 0u8), Ok(0));
    assert_eq!(send_error(&batched.send_batch(&batch).unwrap_err()), Some(SendError::Full));
}

/// Sends with room to spare, as one does who cannot know the length beforehand.
fn send_in_place(from: &RdsSocket, to: &RdsSocket, message: &[u8], before: impl FnOnce()) {
    let sent = from.send_with(MAX_MESSAGE.min(message.len() + 99), address_of(to), |room| {
        room[..message.len()].copy_from_slice(message);
        before();
        message.len()
    });
    assert_eq!(sent.unwrap(), message.len());
}

#[test]
fn a_message_that_is_written_in_place_arrives_whole_or_not_at_all() {
    on_both_routes(|near, far| {
        let to = address_of(&far);
        let too_long = near.send_with(MAX_MESSAGE + 1, to, |_| unreachable!());
        assert_eq!(too_long.unwrap_err().kind(), ErrorKind::InvalidInput);
        let boast = thread::scope(|scope| scope.spawn(|| near.send_with(8, to, |_| 9)).join());
        assert!(boast.is_err(), "a length beyond the buffer was taken");
        for size in SIZES {
            send_in_place(&near, &far, &bytes(size, 3), || ());
            assert!(receive(&far) == bytes(size, 3), "{size} bytes arrived changed");
        }
        near.flush().unwrap();
    });
}

#[test]
fn a_ring_keeps_its_pages_while_a_message_is_written_in_it() {
    let daemon = Daemon::start();
    let ([slow, idle], message) = ([0; 2].map(|port| daemon.bind(port)), bytes(100_000, 4));
    for socket in [&slow, &idle] {
        socket.send_to(&message, address_of(socket)).unwrap();
        assert!(receive(socket) == message);
    }
    let idle_ring = &state_files(&daemon, "tx")[1];
    send_in_place(&slow, &slow, &message, || {
        wait_until("an idle ring to shrink", || fs::metadata(idle_ring).unwrap().blocks() < 100);
    });
    assert!(receive(&slow) == message);
}

#[test]
fn timeouts_and_nonblocking_calls_end_the_wait() {
    let daemon = Daemon::start();
    let (socket, absent) = (daemon.bind(0), SocketAddr::new(address(), 1));
    let times_out = |call: &dyn Fn() -> std::io::Result<()>| {
        let start = Instant::now();
        assert_eq!(call().unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(start.elapsed() >= BRIEF);
    };
    assert!(socket.set_read_timeout(Some(Duration::ZERO)).is_err());
    socket.set_read_timeout(Some(BRIEF)).unwrap();
    socket.set_write_timeout(Some(BRIEF)).unwrap();
    assert_eq!([socket.read_timeout().unwrap(), socket.write_timeout().unwrap()], [Some(BRIEF); 2]);
    fill(|message| socket.try_send_to(message, absent), SendError::Full);
    times_out(&|| socket.recv(&mut []).map(drop));
    times_out(&|| socket.send_to(b"x", absent).map(drop));
    times_out(&|| socket.flush());
    times_out(&|| socket.flush_timeout(BRIEF));

    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.recv(&mut []).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(socket.send_to(b"x", absent).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_send_buffer_is_for_each_host_and_limits_a_message() {
    let (a, b) = Daemon::pair();
    let (near, far, absent) = (a.bind(0), b.bind(0), SocketAddr::new(address(), 1));
    assert_eq!([near.send_buffer_size(), near.recv_buffer_size()], [1 << 20; 2]);
    for (asked, given) in [(0, 1152), (usize::MAX, 16 << 20), (16_384, 16_384)] {
        near.set_send_buffer_size(asked).unwrap();
        near.set_recv_buffer_size(asked).unwrap();
        assert_eq!([near.send_buffer_size(), near.recv_buffer_size()], [given; 2]);
    }
    let error = near.send_to(&[0; 16_385], absent).unwrap_err();
    assert_eq!(send_error(&error), Some(SendError::TooLarge { len: 16_385, limit: 16_384 }));
    assert_eq!(fill(|message| near.try_send_to(message, absent), SendError::Full), 16);
    for number in 0..100 {
        near.send_to(&bytes(1024, number), address_of(&far)).unwrap();
    }
    drain(&far, 100);
}

#[test]
fn cancel_discards_only_what_it_names_and_frees_the_buffer() {
    let (mut a, mut b) = (Daemon::start(), Daemon::builder().stopped());
    let near = a.bind(0);
    let [kept, cancelled] = [4000, 4001].map(|port| SocketAddr::new(b.address(), port));
    near.send_to(b"gone", kept).unwrap();
    near.cancel_all().unwrap();
    near.flush().unwrap();
    near.send_to(b"kept", kept).unwrap();
    fill(|message| near.try_send_to(message, cancelled), SendError::Full);
    near.cancel(cancelled).unwrap();
    near.try_send_to(b"new", cancelled).unwrap();

    a.signal(rds_tests::Signal::SIGSTOP);
    b.launch();
    let far = [b.bind(4000), b.bind(4001)];
    a.signal(rds_tests::Signal::SIGCONT);
    near.flush().unwrap();
    assert_eq!(far.each_ref().map(receive), [&b"kept"[..], b"new"]);
    assert!(far.iter().all(|socket| socket.try_recv_from(&mut []).is_err()));
}

#[test]
fn what_a_closed_socket_sent_still_arrives() {
    let (a, mut b) = Daemon::pair();
    let (near, far) = (a.bind(0), b.bind(0));
    b.signal(rds_tests::Signal::SIGSTOP);
    let queued = fill(|message| near.try_send_to(message, address_of(&far)), SendError::Full);
    drop(near);
    wait_until("the socket to linger", || report(&a).sockets.iter().any(|s| s.lingering));
    b.signal(rds_tests::Signal::SIGCONT);
    drain(&far, queued);
    wait_until("the socket to go", || report(&a).sockets.is_empty());
}

#[test]
fn congestion_holds_a_sender_back_until_the_reader_catches_up() {
    on_both_routes(|near, far| {
        far.set_recv_buffer_size(8192).unwrap();
        let to = address_of(&far);
        let queued = fill(|message| near.try_send_to(message, to), SendError::Congested);
        near.flush().unwrap();
        thread::scope(|scope| {
            let waiting = scope.spawn(|| near.send_to(b"last", to).unwrap());
            thread::sleep(BRIEF);
            assert!(!waiting.is_finished());
            drain(&far, queued);
        });
        assert_eq!(receive(&far), b"last");
    });
}

#[test]
fn undelivered_messages_are_reported_only_on_request() {
    on_both_routes(|near, far| {
        let nobody = SocketAddr::new(address_of(&far).ip(), 9);
        let round_trip = || {
            near.send_to(b"there", address_of(&far)).unwrap();
            far.send_to(&receive(&far), address_of(&near)).unwrap();
            far.flush().unwrap();
        };
        near.send_to(b"unnoticed", nobody).unwrap();
        round_trip();
        near.set_report_undelivered(true);
        near.send_to(b"noticed", nobody).unwrap();
        round_trip();

        assert_eq!(near.recv_batch(9, |message, _| assert_eq!(message, b"there")).unwrap(), 1);
        let error = near.recv(&mut []).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert_eq!(error.get_ref().unwrap().downcast_ref(), Some(&Undelivered { to: nobody }));
        assert_eq!(receive(&near), b"there");
    });
}

#[test]
fn the_descriptor_shows_readiness() {
    let ready = |socket: &RdsSocket, flag, wait: Duration| {
        let timeout = PollTimeout::try_from(wait).unwrap();
        poll(&mut [PollFd::new(socket.as_fd(), flag)], timeout).unwrap() == 1
    };
    on_both_routes(|near, far| {
        assert!(!ready(&far, PollFlags::POLLIN, Duration::ZERO));
        for _ in 0..2 {
            near.send_to(b"x", address_of(&far)).unwrap();
        }
        for _ in 0..2 {
            assert!(ready(&far, PollFlags::POLLIN, TIMEOUT));
            far.try_recv_from(&mut []).unwrap();
        }
        assert!(!ready(&far, PollFlags::POLLIN, Duration::ZERO));

        let absent = SocketAddr::new(address(), 1);
        assert!(ready(&near, PollFlags::POLLOUT, Duration::ZERO));
        fill(|message| near.try_send_to(message, absent), SendError::Full);
        assert!(!ready(&near, PollFlags::POLLOUT, BRIEF));
        near.cancel(absent).unwrap();
        assert!(ready(&near, PollFlags::POLLOUT, TIMEOUT));
    });
}

#[test]
fn threads_share_a_socket_at_both_ends() {
    const EACH: u32 = 20_000;
    on_both_routes(|near, far| {
        let mut all: Vec<u32> = thread::scope(|scope| {
            let (near, far) = (&near, &far);
            for first in (0..3).map(|thread| thread * EACH) {
                let send = |n: u32| near.send_to(&n.to_le_bytes(), address_of(far)).unwrap();
                scope.spawn(move || (first..first + EACH).for_each(|n| assert_eq!(send(n), 4)));
            }
            let take = |_| u32::from_le_bytes(receive(far).try_into().unwrap());
            let readers = [(); 3].map(|()| scope.spawn(move || (0..EACH).map(take).collect()));
            readers.into_iter().flat_map(|reader| -> Vec<u32> { reader.join().unwrap() }).collect()
        });
        all.sort_unstable();
        assert!(all.into_iter().eq(0..3 * EACH));
    });
}
