//! Subscribers, quick and stopped.

use std::time::Duration;

use rds_client::Events;
use rds_client::control::EventKind;
use rds_tests::{Daemon, TIMEOUT, Traffic, address, wait_until};

/// More than a Unix socket's buffer holds, however they are batched.
const FLOOD: u64 = 4000;

fn next(events: &mut Events) -> EventKind {
    events.recv(Some(TIMEOUT)).unwrap().expect("no event came").kind
}

fn until(events: &mut Events, wanted: impl Fn(&EventKind) -> bool) {
    while !wanted(&next(events)) {}
}

/// Makes one `config` event a call.
fn change(control: &mut rds_client::Daemon, number: u64) {
    assert_eq!(control.set(&[format!("socket.linger={}s", 100 + number)]).unwrap().len(), 1);
}

#[test]
fn a_subscriber_hears_of_connections_and_congestion() {
    let (a, b) = Daemon::pair();
    let events = &mut a.control().subscribe().unwrap();
    assert_eq!(events.wait(1, Duration::from_millis(10)).unwrap(), []);

    let (sender, receiver, absent) = (b.bind(0), a.bind(4000), address());
    receiver.set_recv_buffer_size(4096).unwrap();
    sender.send_to(b"ping", (a.address(), 0)).unwrap();
    until(events, |event| matches!(event, EventKind::Up { remote, .. } if *remote == b.address()));
    sender.send_to(&[0; 20_000], (a.address(), 4000)).unwrap();
    let congestion =
        |congested| EventKind::Congestion { address: a.address(), port: 4000, congested };
    until(events, |event| *event == congestion(true));
    receiver.recv(&mut [0; 20_000]).unwrap();
    until(events, |event| *event == congestion(false));

    a.control().reset(a.address(), None, None).unwrap();
    until(
        events,
        |event| matches!(event, EventKind::Drop { reason, detail, .. } if reason == "user_reset" && !detail.is_empty()),
    );
    receiver.send_to(b"hello", (absent, 4000)).unwrap();
    until(
        events,
        |event| matches!(event, EventKind::ConnectFailed { remote, .. } if *remote == Some(absent)),
    );
}

#[test]
fn a_stopped_subscriber_is_told_exactly_what_it_missed_while_traffic_runs() {
    let quiet = || Daemon::builder().set("log.level", "warn").set("heartbeat.timeout", "1h");
    let (a, b) = (quiet().start(), quiet().start());
    let stream = Traffic::start(&a, &b);
    stream.flows();
    let mut ctl = a.control();
    // Traffic can cause events too, so a subscriber with room for them all says what there was.
    let [mut witness, mut stopped] = [65536, 16].map(|room| {
        ctl.set(&[format!("events.queue={room}")]).unwrap();
        a.control().subscribe().unwrap()
    });
    let mark = EventKind::Config { keys: vec!["spin.max".into()] };
    ctl.set(&["spin.max=1us".into()]).unwrap();
    until(&mut witness, |event| *event == mark);
    until(&mut stopped, |event| *event == mark);
    for number in 0..FLOOD {
        change(&mut ctl, number);
    }
    stream.finish();

    let (mut heard, mut missed) = (0, 0);
    loop {
        match next(&mut stopped) {
            EventKind::Overflow { missed: more } => {
                (0..more).for_each(|_| _ = next(&mut witness));
                missed += more;
                ctl.set(&["spin.max=2us".into()]).unwrap();
            }
            event => {
                assert_eq!(event, next(&mut witness));
                if event == mark {
                    break;
                }
                heard += 1;
            }
        }
    }
    assert!(heard >= 16 && missed > 0 && heard + missed >= FLOOD, "{heard} and {missed}");
    assert_eq!(ctl.report().unwrap().counters["events_missed"], missed);
}

#[test]
fn a_subscriber_that_takes_no_notice_is_closed_and_counted() {
    let daemon = Daemon::builder().set("log.level", "warn").set("events.timeout", "200ms").start();
    let mut ctl = daemon.control();
    let (mut dead, mut reading) =
        (daemon.control().subscribe().unwrap(), daemon.control().subscribe().unwrap());
    for number in 0..FLOOD {
        change(&mut ctl, number);
        assert!(matches!(next(&mut reading), EventKind::Config { .. }));
    }
    wait_until("the burial", || ctl.report().unwrap().counters["event_subscribers_dead"] == 1);
    while let Ok(event) = dead.recv(Some(TIMEOUT)) {
        assert!(event.is_some(), "the daemon kept it open");
    }
    change(&mut ctl, FLOOD);
    assert!(matches!(next(&mut reading), EventKind::Config { .. }));
}
