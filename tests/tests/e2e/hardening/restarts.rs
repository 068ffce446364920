//! What an application sees of a restart.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::poll::PollFlags;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rds_client::RdsSocket;
use rds_client::ipc::shm::{Access, DaemonPage, Mapping};
use rds_tests::{Daemon, TIMEOUT, wait_until};

use super::support::*;

const ENDS: [fn(&mut Daemon); 2] = [Daemon::kill, Daemon::stop];

/// Starts `call` on a thread, and waits until that is asleep.
fn sleeper(socket: &RdsSocket, call: impl FnOnce(&RdsSocket) + Send + 'static) -> JoinHandle<()> {
    let (socket, (tell, told)) = (socket.try_clone().unwrap(), mpsc::channel());
    let thread = thread::spawn(move || {
        tell.send(nix::unistd::gettid()).unwrap();
        call(&socket);
    });
    let status = format!("/proc/self/task/{}/status", told.recv().unwrap());
    wait_until("the call to block", || fs::read_to_string(&status).unwrap().contains("sleeping"));
    thread
}

/// Calls `epoll_wait` once, and asserts that it gives what was asked for and nothing else.
fn epoll_once(socket: &RdsSocket, wanted: EpollFlags, mode: EpollFlags) {
    let (epoll, mut ready) =
        (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).unwrap(), [EpollEvent::empty()]);
    epoll.add(socket, EpollEvent::new(wanted | mode, 0)).unwrap();
    assert_eq!(epoll.wait(&mut ready, EpollTimeout::try_from(TIMEOUT).unwrap()), Ok(1));
    assert_eq!(ready[0].events(), wanted);
}

#[test]
fn a_reader_in_recv_or_epoll_wait_notices_only_a_pause() {
    let (mut daemon, peer) = Daemon::pair();
    let (sender, readers) = (peer.bind(0), [daemon.bind(0), daemon.bind(0), daemon.bind(0)]);
    let polled = |mode| {
        move |socket: &RdsSocket| {
            epoll_once(socket, EpollFlags::EPOLLIN, mode);
            assert_eq!(socket.try_recv_from(&mut [0; 100]).unwrap().0, 64);
        }
    };
    for end in ENDS {
        for sent_meanwhile in [false, true] {
            let sleepers = [
                sleeper(&readers[0], |socket| expect_all(socket, 7..8, 64)),
                sleeper(&readers[1], polled(EpollFlags::empty())),
                sleeper(&readers[2], polled(EpollFlags::EPOLLET)),
            ];
            let send = || readers.iter().for_each(|to| send_all(&sender, name(to), 7..8, 64));
            end(&mut daemon);
            if sent_meanwhile {
                send();
            }
            daemon.launch();
            if !sent_meanwhile {
                assert_eq!(counter(&daemon, "sockets_recovered"), 3);
                assert!(!sleepers.iter().any(JoinHandle::is_finished));
                send();
            }
            sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
        }
    }
}

#[test]
fn a_sender_that_waits_for_room_carries_on_after_a_restart() {
    let (mut daemon, mut peer) = Daemon::pair();
    let (senders, readers) = ([daemon.bind(0), daemon.bind(0)], [peer.bind(0), peer.bind(0)]);
    let to = readers.each_ref().map(name);
    senders.iter().for_each(|sender| sender.set_send_buffer_size(4096).unwrap());
    for end in ENDS {
        peer.stop();
        (0..2).for_each(|n| send_all(&senders[n], to[n], 0..4, 1024));
        let sleepers = [
            sleeper(&senders[0], move |socket| send_all(socket, to[0], 4..5, 1024)),
            sleeper(&senders[1], move |socket| {
                while socket.try_send_to(&message(4, 1024), to[1]).is_err() {
                    epoll_once(socket, EpollFlags::EPOLLOUT, EpollFlags::empty());
                }
            }),
        ];
        end(&mut daemon);
        daemon.launch();
        wait_until("the full socket to be unwritable again", || {
            !is_ready(&senders[1], PollFlags::POLLOUT, Duration::ZERO)
        });
        assert!(!sleepers.iter().any(JoinHandle::is_finished));
        peer.launch();
        sleepers.into_iter().for_each(|sleeper| sleeper.join().unwrap());
        readers.iter().for_each(|reader| expect_all(reader, 0..5, 1024));
        senders.iter().for_each(|sender| sender.flush().unwrap());
    }
}

#[test]
fn ports_options_and_queues_outlive_both_daemons() {
    for end in ENDS {
        let (mut a, mut b) = Daemon::pair();
        let (sender, reader, closer) = (a.bind(4000), b.bind(4001), a.bind(4002));
        reader.set_recv_buffer_size(3 * MIB).unwrap();
        send_all(&sender, name(&reader), 0..10, 5000);
        sender.flush().unwrap();
        end(&mut b);
        send_all(&sender, name(&reader), 10..20, 5000);
        wait_for_count(&a, "send_messages", 20);
        end(&mut a);
        // With no daemon at all, one end still reads and the other still sends, and even closes.
        expect_all(&reader, 0..5, 5000);
        send_all(&sender, name(&reader), 20..30, 5000);
        let last = (b.address(), 4003).into();
        send_all(&closer, last, 0..3, 10);
        drop(closer);

        b.launch();
        let late = b.bind(4003);
        a.launch();
        expect_all(&reader, 5..30, 5000);
        expect_no_more(&sender, &reader);
        expect_all(&late, 0..3, 10);
        assert_eq!(reader.recv_buffer_size(), 3 * MIB);
        let taken = RdsSocket::bind_at(a.socket(), name(&sender)).unwrap_err();
        assert_eq!(taken.kind(), std::io::ErrorKind::AddrInUse);
        wait_until("the closed socket's port", || {
            RdsSocket::bind_at(a.socket(), (a.address(), 4002)).is_ok()
        });
    }
}

#[test]
fn a_request_waits_for_the_next_daemon() {
    let mut daemon = Daemon::start();
    let socket = daemon.bind(0);
    daemon.kill();
    let request = sleeper(&socket, |socket| socket.set_send_buffer_size(8192).unwrap());
    daemon.launch();
    request.join().unwrap();
    assert_eq!(socket.send_buffer_size(), 8192);
}

/// The test plays a daemon that is held up between announcing a token and acting on it.
#[test]
fn a_token_that_is_late_or_withdrawn_leaves_the_descriptor_right() {
    let daemon = Daemon::start();
    let (reader, sender) = (daemon.bind(0), daemon.bind(0));
    let file = fs::File::options().read(true).write(true).open(&state_files(&daemon, "rx")[0]);
    let page = Mapping::<DaemonPage>::new(file.unwrap().as_fd(), Access::Write).unwrap();
    let is_empty = || reader.try_recv_from(&mut []).is_err();

    page.tokens_sent.fetch_add(1, SeqCst);
    assert!(is_empty());
    UnixDatagram::unbound().unwrap().send_to(&[], &state_files(&daemon, "rds")[0]).unwrap();
    assert!(is_empty());
    assert!(!is_ready(&reader, PollFlags::POLLIN, Duration::ZERO));

    page.tokens_sent.fetch_add(1, SeqCst);
    assert!(is_empty());
    page.tokens_sent.fetch_sub(1, SeqCst);
    send_all(&sender, name(&reader), 0..1, 8);
    assert!(is_ready(&reader, PollFlags::POLLIN, TIMEOUT));
}
