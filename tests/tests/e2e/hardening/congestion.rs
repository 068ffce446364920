//! A port that congests and drains thousands of times, also across reconnects.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use rds_client::SendError;
use rds_client::ipc::{Blocking, Received};
use rds_tests::{Daemon, TIMEOUT, scale};

use super::support::*;

const LEN: usize = 1024;

fn cycles() -> u32 {
    scale("RDS_CONGESTIONS", 2000) as u32
}

fn small_buffers() -> (Daemon, Daemon) {
    let options = Daemon::builder().set("socket.send_buffer", "4KiB");
    pair(options.set("socket.receive_buffer", "4KiB").set("reconnect.max_delay", "5ms"))
}

/// Now and then drops the connection, or kills a daemon, while the port is congested.
fn upset(cycle: u32, a: &mut Daemon, b: &mut Daemon) {
    let victim = if fastrand::bool() { a } else { b };
    if cycle % 200 == 199 {
        victim.kill();
        victim.launch();
    } else if cycle % 20 == 19 {
        victim.control().reset(victim.address(), None, None).unwrap();
    }
}

/// The port clears once in each cycle, so a wake-up that is lost is not hidden by the next.
#[test]
fn a_polling_sender_resumes_every_time() {
    let (mut a, mut b) = small_buffers();
    let reader = b.bind(0);
    for (sender, cycles) in [(Raw::bind(&a), cycles()), (Raw::bind(&b), cycles() / 4)] {
        let wait = |flags| assert!(is_ready(&sender.fd, flags, TIMEOUT), "no {flags:?} came");
        let await_clearing = || {
            wait(PollFlags::POLLIN);
            assert!(sender.endpoint.receive(&sender.fd, Blocking::No, false, |_| ()).is_err());
        };
        let (mut sent, mut read) = (0, 0);
        for cycle in 0..cycles {
            loop {
                match sender.try_send(name(&reader), &message(sent, LEN)) {
                    Ok(_) => sent += 1,
                    Err(SendError::Full) => wait(PollFlags::POLLOUT),
                    Err(SendError::Congested) if sent > read + 4 => break,
                    Err(SendError::Congested) => {
                        expect_all(&reader, read..sent, LEN);
                        read = sent;
                        await_clearing();
                    }
                    Err(error) => panic!("{error}"),
                }
            }
            upset(cycle, &mut a, &mut b);
            expect_all(&reader, read..sent, LEN);
            read = sent;
            await_clearing();
        }
    }
}

#[test]
fn blocked_senders_resume_every_time() {
    let (mut a, mut b) = small_buffers();
    let (reader, senders) = (Raw::bind(&b), [a.bind(0), a.bind(0), b.bind(0)]);
    let (to, names, done) = (reader.name(), senders.each_ref().map(name), AtomicBool::new(false));
    let mut next = [0; 3];
    // Reads what is there, and gives each sender's count.
    let mut drain = || {
        let mut check = |item: Received<'_>| {
            let Received::Message(got) = item else { panic!("{item:?}") };
            let from = names.iter().position(|&name| name == got.source()).unwrap();
            assert!(got.payload == message(next[from], LEN), "message {} of {from}", next[from]);
            next[from] += 1;
        };
        while reader.endpoint.receive(&reader.fd, Blocking::No, false, &mut check).is_ok() {}
        next
    };
    let spin = |what: &str, condition: &mut dyn FnMut() -> bool| {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < TIMEOUT, "waited in vain for {what}");
            thread::sleep(Duration::from_micros(50));
        }
    };
    thread::scope(|scope| {
        let threads = senders.each_ref().map(|sender| {
            scope.spawn(|| {
                let numbers = (0..).take_while(|_| !done.load(Relaxed));
                numbers.inspect(|&n| send_all(sender, to, n..n + 1, LEN)).count() as u32
            })
        });
        for cycle in 0..cycles() {
            spin("congestion", &mut || {
                reader.endpoint.daemon_page().congested().load(Relaxed) != 0
            });
            upset(cycle, &mut a, &mut b);
            // A sender that stayed asleep would not be among those that get through.
            let before = drain();
            let awaited = cycle as usize % 3;
            spin("a sender to resume", &mut || drain()[awaited] > before[awaited]);
        }
        done.store(true, Relaxed);
        spin("the senders to end", &mut || {
            drain();
            threads.iter().all(|thread| thread.is_finished())
        });
        let sent = threads.map(|thread| thread.join().unwrap());
        spin("the last messages", &mut || drain() == sent);
    });
}
