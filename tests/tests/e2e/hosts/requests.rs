//! Requests in a socket's mailbox, when callers compete, give up or die.

use std::thread;

use rds_tests::{Daemon, Signal};

use super::support::*;

#[test]
fn threads_that_share_a_socket_each_get_their_own_answer() {
    let daemon = Daemon::builder().set("peers.allow", rds_tests::address()).start();
    let socket = daemon.bind(0);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| (0..50).for_each(|_| socket.set_recv_buffer_size(50_000).unwrap()));
            scope.spawn(|| {
                // A send whose question goes unanswered for a second is queued.
                let send = |_| socket.send_to(b"", (rds_tests::address(), 9)).err();
                let mut kinds: Vec<_> = (0..50).filter_map(send).map(|e| e.kind()).collect();
                kinds.dedup();
                assert_eq!(kinds, [std::io::ErrorKind::HostUnreachable]);
            });
        }
    });
    assert_eq!(socket.recv_buffer_size(), 50_000);
}

#[test]
fn a_request_that_a_daemon_dies_with_is_answered_by_the_next() {
    let mut daemon = Daemon::start();
    let mut program = run_until(&mut steps(&daemon, "open wait=open bind=4000 trips=1"), "open");
    daemon.freeze();
    program.signal(Signal::SIGUSR1);
    wait_for_futex(&program);
    daemon.kill();
    daemon.launch();
    program.wait().success();
}

#[test]
fn a_caller_that_is_killed_does_not_keep_the_mailbox() {
    let mut daemon = Daemon::start();
    let script = "
import os, signal, socket, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
shared = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
print('wait: open', flush=True)
signal.sigwait([signal.SIGUSR1])
if os.fork() == 0:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    shared.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 5000)
assert os.wait()[1] == signal.SIGALRM
print('wait: killed', flush=True)
signal.sigwait([signal.SIGUSR1])
shared.bind((sys.argv[1], 0))";
    let mut python = daemon.preloaded(rds_tests::probe::PYTHON);
    let mut program = run_until(python.args(["-c", script, &daemon.address().to_string()]), "open");
    daemon.freeze();
    program.signal(Signal::SIGUSR1);
    reach(&mut program, "wait: killed");
    daemon.signal(Signal::SIGCONT);
    finish(program);
}
