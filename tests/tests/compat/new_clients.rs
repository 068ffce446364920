//! This checkout's clients on the release's daemon.

use std::io::ErrorKind;
use std::time::Duration;

use rds_tests::Build::Released;
use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, run, source};

#[test]
fn new_options_are_refused_and_the_socket_goes_on() {
    let daemon = Daemon::builder().build(Released).start();
    let socket = daemon.bind(0);
    for refused in [socket.set_expiry(Some(Duration::from_secs(1))), socket.set_peer_notices(true)]
    {
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let (to, completion) = (socket.local_addr().unwrap(), rds_client::Completion::always(1));
    let refused = socket.send_with_completion(b"token", to, completion);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    socket.send_to(b"hello", to).unwrap();
    assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 5);

    let script = "
import errno, socket
for option in 0x52440002, 0x52440003:
    try: socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET).setsockopt(276, option, 1)
    except OSError as error: print(errno.errorcode[error.errno])
";
    assert_eq!(run(daemon.preloaded(PYTHON).args(["-c", script])), "ENOPROTOOPT\n".repeat(2));
}

#[test]
fn the_python_library_says_that_the_daemon_is_too_old() {
    let daemon = Daemon::builder().build(Released).start();
    let script = "
import rdsd, sys
try: rdsd.Socket((sys.argv[1], 0))
except OSError as error: print(error.strerror)
";
    let mut python = daemon.client("python3");
    python.env("PYTHONPATH", source("bindings/python"));
    let shown = run(python.args(["-c", script, &daemon.address().to_string()]));
    assert_eq!(shown, "the running rdsd is too old; upgrade it\n");
}

#[test]
fn rds_info_shows_the_details_at_their_defaults() {
    let daemon = Daemon::builder().build(Released).start();
    let socket = daemon.bind(0);
    socket.send_to(b"hello", socket.local_addr().unwrap()).unwrap();
    socket.flush().unwrap();
    let connection = daemon.wait_for_state(daemon.address(), "up");
    assert_eq!(connection["sent_messages"], 1);
    assert_eq!(connection["grants"], false);
    assert_eq!(connection["waiting_bytes"], 0);
}

#[test]
fn in_place_and_batch_calls_work() {
    let daemon = Daemon::builder().build(Released).start();
    let socket = daemon.bind(0);
    let to = socket.local_addr().unwrap();
    let write = |room: &mut [u8]| {
        room[0] = 1;
        1
    };
    assert_eq!(socket.send_with(9, to, write).unwrap(), 1);
    assert_eq!(socket.send_batch(&[(&[2], to), (&[3], to)]).unwrap(), 2);
    socket.flush().unwrap();
    let mut got = Vec::new();
    assert_eq!(socket.recv_batch(9, |message, _| got.extend_from_slice(message)).unwrap(), 3);
    assert_eq!(got, [1, 2, 3]);
}
