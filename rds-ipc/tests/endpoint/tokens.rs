//! A daemon that stops between announcing a token and sending it holds up no send, and no task.
//!
//! A call that waited would end by writing the token off, which shows in `tokens_taken`.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::Ordering::SeqCst;

use rds_ipc::{Blocking, Endpoint};

/// A bound endpoint with a token announced, its descriptor, and the daemon's end of that.
fn with_token_announced() -> (Endpoint, UnixDatagram, UnixDatagram) {
    let (endpoint, daemon) = crate::endpoint();
    daemon.bound.set(Some(SocketAddr::from(([127, 0, 0, 1], 9))));
    daemon.send_buffer.store(1 << 20, SeqCst);
    daemon.tokens_sent.store(1, SeqCst);
    let (descriptor, daemons_end) = UnixDatagram::pair().unwrap();
    descriptor.set_nonblocking(true).unwrap();
    (endpoint, descriptor, daemons_end)
}

#[test]
fn a_send_leaves_a_late_congestion_token_to_the_next_send() {
    let (endpoint, descriptor, daemons_end) = with_token_announced();
    let (page, to) = (endpoint.options(), endpoint.local_addr());
    let send = || endpoint.send(&descriptor, to, &[IoSlice::new(b"x")], Blocking::No).unwrap();
    page.hinted.store(1, SeqCst);
    send();
    assert_eq!((page.tokens_taken.load(SeqCst), page.hinted.load(SeqCst)), (0, 1));

    daemons_end.send(&[]).unwrap();
    send();
    assert_eq!((page.tokens_taken.load(SeqCst), page.hinted.load(SeqCst)), (1, 0));
    assert!(descriptor.recv(&mut []).is_err(), "the token is still there");
}

#[test]
fn a_send_does_not_wait_for_a_thread_that_is_receiving() {
    let (endpoint, descriptor, _daemons_end) = with_token_announced();
    let (page, to) = (endpoint.options(), endpoint.local_addr());
    page.hinted.store(1, SeqCst);
    let _receiving = page.receive_lock.lock().unwrap();
    let send = || endpoint.send(&descriptor, to, &[IoSlice::new(b"x")], Blocking::No);
    assert_eq!(std::thread::scope(|scope| scope.spawn(send).join().unwrap()), Ok(1));
}

#[cfg(feature = "tokio")]
#[test]
fn a_task_does_not_wait_for_a_token_and_writes_off_one_that_never_comes() {
    use std::time::Duration;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let (endpoint, descriptor, _daemons_end) = with_token_announced();
    let socket = rds_ipc::AsyncEndpoint::new(endpoint, descriptor.into()).unwrap();
    let taken_after_a_receive = || {
        let received = socket.endpoint().receive(&socket, Blocking::No, false, |_| ());
        assert_eq!(received, Err(rds_ipc::RecvError::Empty));
        socket.endpoint().options().tokens_taken.load(SeqCst)
    };
    assert_eq!(taken_after_a_receive(), 0);
    // Longer than a token may take.
    std::thread::sleep(Duration::from_millis(250));
    assert_eq!(taken_after_a_receive(), 1);
}
