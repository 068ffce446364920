//! In plain mode, a `cancel` takes effect although a frame ahead of it waits.

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::time::Duration;

use rds_client::SendError;
use rds_tests::{Daemon, address};
use serde_json::{Value, json};

use crate::plain_mode::{Plain, WAIT, encode};
use crate::support::{address_of, bytes, drain, expect_nothing, fill, receive, report};

fn done() -> Value {
    json!({"reply": "done"})
}

#[test]
fn a_cancel_ends_a_flush_and_the_replies_keep_their_order() {
    let daemon = Daemon::start();
    let ((plain, _), dead) = (Plain::bind(&daemon, json!({})), SocketAddr::new(address(), 9));
    for cancel in [json!({"op": "cancel", "to": dead}), json!({"op": "cancel"})] {
        plain.send(WAIT, b"stuck", dead);
        [json!({"op": "flush"}), json!({"op": "dance"}), cancel]
            .into_iter()
            .for_each(|r| plain.request(r));
        assert_eq!(plain.reply(), done());
        plain.expect_refusal("invalid");
        assert_eq!(plain.reply(), done());
    }
    assert_eq!(report(&daemon).counters["send_cancelled"], 2);
}

#[test]
fn a_cancel_discards_the_messages_that_wait_ahead_of_it_and_no_others() {
    let (near, mut far) = Daemon::pair();
    let (plain, _) = Plain::bind(&near, json!({"send_buffer": 4096}));
    let (away, local) = (far.bind(0), near.bind(0));
    far.stop();
    for number in 0..100 {
        plain.send(WAIT, &[0; 1024], address_of(&away));
        plain.send(WAIT, &bytes(1024, number), address_of(&local));
    }
    plain.request(json!({"op": "cancel", "to": address_of(&away)}));
    plain.send(WAIT, b"after the cancel", address_of(&away));
    assert_eq!(plain.reply(), done());
    drain(&local, 100);
    assert_eq!(report(&near).counters["send_cancelled"], 100);
    far.launch();
    assert_eq!(receive(&away), b"after the cancel");
}

#[test]
fn a_cancel_is_answered_while_a_message_for_someone_else_waits() {
    let daemon = Daemon::start();
    let ((plain, _), filler, slow) =
        (Plain::bind(&daemon, json!({})), daemon.bind(0), daemon.bind(0));
    let (to, dead) = (address_of(&slow), SocketAddr::new(address(), 9));
    slow.set_recv_buffer_size(8192).unwrap();
    let queued = fill(|message| filler.try_send_to(message, to), SendError::Congested);

    plain.send(WAIT, b"cancelled", to);
    assert_eq!(plain.call(json!({"op": "cancel"})), done());
    plain.send(WAIT, b"stuck", dead);
    plain.send(WAIT, b"waited", to);
    assert_eq!(plain.call(json!({"op": "cancel", "to": dead})), done());
    drain(&slow, queued);
    assert_eq!(receive(&slow), b"waited");
    assert_eq!(plain.call(json!({"op": "flush"})), done());
    expect_nothing(&slow);
}

#[test]
fn a_client_that_keeps_writing_behind_a_wait_is_held_back() {
    let daemon = Daemon::start();
    let (plain, _) = Plain::bind(&daemon, json!({"send_buffer": 65536}));
    let message = [encode((address(), 9).into()), vec![0; 65536]].concat();
    let frame = Plain::frame(WAIT, &message);
    plain.0.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    let error = (0..128).find_map(|_| (&plain.0).write_all(&frame).err());
    assert_eq!(error.expect("the daemon took 8 MiB").kind(), ErrorKind::WouldBlock);
}
