use super::*;
use crate::fake::{Scripted, TIMEOUT, reply, settings};
use crate::{Attribute, Route};

const SOON: Duration = Duration::from_millis(1);

fn query(port: u8) -> Query {
    Query { route: Route::default(), attribute: Attribute::PortInfo, port }
}

/// Asks one question, with two retries.
fn ask(script: impl FnMut(&Packet) -> Vec<(Duration, Packet)>) -> (Result<u8, QueryError>, Stats) {
    let mut wire = Scripted::new(script);
    let mut engine = Engine::new(&mut wire, settings(4, 2));
    engine.submit(query(1), ());
    let (_, (), answer) = engine.next_outcome().unwrap().unwrap();
    assert!(engine.next_outcome().unwrap().is_none());
    (answer.map(|data| data[0]), engine.stats())
}

#[test]
fn the_window_holds_and_each_question_gets_its_own_answer_amid_faults() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let window = random.usize(1..=16);
        let mut wire = Scripted::new(|packet: &Packet| {
            let answer = reply(packet, 0, &[packet[23]]);
            let mut unknown = reply(packet, 0, &[0xff]);
            unknown[12] ^= 0x80;
            let delay = SOON * random.u32(0..90);
            match random.u8(0..10) {
                0 => vec![],
                1 => vec![(TIMEOUT + delay + SOON, answer)],
                2 => vec![(delay, answer), (delay * 2, answer)],
                3 => vec![(delay / 2, unknown), (delay, answer)],
                _ => vec![(delay, answer)],
            }
        });
        let mut engine = Engine::new(&mut wire, settings(window, 20));
        (0..100).for_each(|port| engine.submit(query(port), port));
        let mut answered = Vec::new();
        while let Some((_, port, answer)) = engine.next_outcome().unwrap() {
            assert_eq!(answer.unwrap()[0], port, "seed {seed}");
            answered.push(port);
        }
        answered.sort();
        assert_eq!(answered, Vec::from_iter(0..100), "seed {seed}");
        assert!(engine.stats().ignored > 0 && engine.stats().retries > 0, "seed {seed}");
        assert_eq!(wire.peak, window, "seed {seed}");
    }
}

#[test]
fn silence_uses_up_the_retries() {
    let (answer, stats) = ask(|_| vec![]);
    assert_eq!((answer, stats.sent, stats.retries), (Err(QueryError::Timeout), 3, 2));
}

#[test]
fn an_error_answer_is_final() {
    let (answer, stats) = ask(|packet| vec![(SOON, reply(packet, 0x000c, &[]))]);
    assert_eq!(
        answer.unwrap_err().to_string(),
        "refused with status 0x000c (unsupported attribute)"
    );
    assert_eq!(stats.sent, 1);
}

#[test]
fn a_busy_node_is_asked_again() {
    let mut statuses = [1, 1, 0].into_iter();
    assert_eq!(ask(|packet| vec![(SOON, reply(packet, statuses.next().unwrap(), &[7]))]).0, Ok(7));
    assert_eq!(ask(|packet| vec![(SOON, reply(packet, 1, &[]))]).0, Err(QueryError::Busy));
}

#[test]
fn an_answer_to_another_question_is_ignored_despite_its_id() {
    let (answer, stats) = ask(|packet| {
        let wrong = [1, 3, 17, 23].map(|byte| {
            let mut wrong = reply(packet, 0, &[1]);
            wrong[byte] ^= 4;
            (SOON, wrong)
        });
        [&wrong[..], &[(SOON * 2, reply(packet, 0, &[2]))]].concat()
    });
    assert_eq!((answer, stats.ignored), (Ok(2), 4));
}

#[test]
fn endless_strays_do_not_put_off_the_timeout() {
    struct Flood(Instant, u32);
    impl Wire for Flood {
        fn send(&mut self, _: &Packet, _: Duration) -> io::Result<()> {
            Ok(())
        }
        fn receive(&mut self, _: Duration) -> io::Result<Option<Arrival>> {
            self.1 += 1;
            assert!(self.1 < 1000, "the question never expired");
            Ok(Some(Arrival::Answer([0; 256])))
        }
        fn now(&self) -> Instant {
            self.0 + SOON * self.1
        }
    }
    let mut engine = Engine::new(Flood(Instant::now(), 0), settings(1, 0));
    engine.submit(query(1), ());
    assert_eq!(engine.next_outcome().unwrap().unwrap().2, Err(QueryError::Timeout));
}
