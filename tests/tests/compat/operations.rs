//! RDMA operations where a daemon or a library is too old for them.

use std::io::ErrorKind;

use rds_client::rdma::{Atomic, Cookie, Remote, Status};
use rds_tests::Build::{Current, Released};
use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, Process, run};

use crate::support::{assert_nothing_given_up, counter, pair, with_old_clients};

#[test]
fn an_old_peer_fails_each_operation_and_gets_the_messages_around_it() {
    let [new, old] = pair([Current, Released]);
    let (client, reader) = (new.bind(0), old.bind(0));
    let to = reader.local_addr().unwrap();
    let at = Remote::new(to, Cookie(7)).with_message(b"never");
    // The first round is queued before the connection is up.
    for _ in 0..2 {
        client.send_with_cookie(b"before", to, Cookie(7)).unwrap();
        let write = client.rdma_write(at, &[1; 100_000]).unwrap();
        let add = client.rdma_atomic(at, Atomic::fetch_add(1)).unwrap();
        client.send_to(b"after", to).unwrap();
        for expected in [&b"before"[..], b"after"] {
            assert_eq!(reader.recv_with(|bytes, _| bytes.to_vec()).unwrap(), expected);
        }
        let failures = [write.wait().unwrap_err(), add.wait().unwrap_err()];
        assert_eq!(failures.map(|failed| failed.status), [Status::RemoteError; 2]);
    }
    client.flush().unwrap();
    assert_eq!((counter(&new, "send_drop_operation"), counter(&new, "conn_reset")), (4, 0));
    assert!(new.log().contains("the peer is an older rdsd"), "{}", new.log());
    assert_nothing_given_up([&new, &old]);
}

#[test]
fn an_old_daemon_refuses_them_until_it_is_upgraded() {
    let mut daemon = Daemon::builder().build(Released).start();
    let socket = daemon.bind(0);
    let to = socket.local_addr().unwrap();
    let refusals = [
        socket.register(vec![0]).unwrap_err(),
        socket.rdma_write(Remote::new(to, Cookie(7)), b"x").unwrap_err(),
        socket.send_with_cookie(b"x", to, Cookie(7)).unwrap_err(),
    ];
    assert_eq!(refusals.map(|error| error.kind()), [ErrorKind::Unsupported; 3]);
    let script = "
import errno, socket
try: socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET).setsockopt(socket.SOL_SOCKET, 60, 1)
except OSError as error: print(error.errno == errno.EOPNOTSUPP)
";
    assert_eq!(run(daemon.preloaded(PYTHON).args(["-c", script])), "True\n");

    daemon.stop();
    daemon.launch_upgraded();
    let region = socket.register(vec![0]).unwrap();
    socket.rdma_write(Remote::new(to, region.cookie()), b"x").unwrap().wait().unwrap();
    assert_eq!(region.into_vec(), b"x");
}

#[test]
fn an_old_library_gets_a_message_without_its_cookie() {
    let daemon = with_old_clients(Current).start();
    let script = "
import socket, sys
reader = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
reader.bind((sys.argv[1], 4000))
print('bound', flush=True)
for _ in range(2): print(reader.recvmsg(100, 100)[:2])
";
    let address = daemon.address().to_string();
    let reader = Process::spawn(daemon.preloaded(PYTHON).args(["-c", script, &address]));
    reader.wait_for_output("bound");
    let (sender, to) = (daemon.bind(0), (daemon.address(), 4000).into());
    sender.send_with_cookie(b"first", to, Cookie(7)).unwrap();
    sender.send_to(b"second", to).unwrap();
    assert_eq!(reader.wait().success(), "bound\n(b'first', [])\n(b'second', [])\n");
}
