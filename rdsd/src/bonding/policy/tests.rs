use super::Cause::{Duplicated, Failback, Failover, Missing};
use super::Health::{Down, Link, Rdma};
use super::*;

const HOLD_DOWN: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);

/// A host that carries out every move.
struct Rig {
    policy: Policy,
    now: Instant,
    health: Vec<Health>,
    holders: Vec<Vec<usize>>,
}

impl Rig {
    /// Every address has port 0 as its home, and starts on `holders`.
    fn new(health: &[Health], needs: &[Health], holders: &[usize]) -> Self {
        let policy = Policy::new(HOLD_DOWN, health.len(), needs.iter().map(|&needs| (0, needs)));
        let holders = vec![holders.to_vec(); needs.len()];
        Self { policy, now: Instant::now(), health: health.to_vec(), holders }
    }

    fn run(&mut self, time: Duration) -> Vec<(usize, Cause)> {
        let (end, mut moves) = (self.now + time, Vec::new());
        while self.now < end {
            (0..self.health.len())
                .for_each(|port| self.policy.observe(port, self.health[port], self.now));
            for (address, holders) in self.holders.iter_mut().enumerate() {
                if let Some(Move { to, cause }) = self.policy.decide(address, holders, self.now) {
                    *holders = vec![to];
                    self.policy.moved(address, to);
                    moves.push((to, cause));
                }
            }
            self.now += TICK;
        }
        moves
    }

    fn set(&mut self, port: usize, health: Health) -> Vec<(usize, Cause)> {
        self.health[port] = health;
        self.run(TICK)
    }
}

#[test]
fn ten_flaps_give_one_failover_and_one_failback_a_hold_down_after_the_last() {
    let mut rig = Rig::new(&[Link, Link], &[Link], &[0]);
    let mut moves = Vec::new();
    for _ in 0..10 {
        moves.extend([rig.set(0, Down), rig.set(0, Link), rig.run(HOLD_DOWN - TICK)].concat());
    }
    assert_eq!(moves, [(1, Failover { from: 0 })]);
    assert_eq!(rig.run(TICK), [(0, Failback { from: 1 })]);
    assert_eq!(rig.run(HOLD_DOWN * 2), []);
}

#[test]
fn the_hold_down_does_not_keep_an_address_on_a_dead_port() {
    let mut rig = Rig::new(&[Link, Link], &[Link], &[0]);
    rig.set(0, Down);
    rig.set(0, Link);
    assert_eq!(rig.set(1, Down), [(0, Failover { from: 1 })]);
    assert_eq!(rig.set(0, Down), []);
    assert_eq!(rig.set(1, Link), [(1, Failover { from: 0 })]);
}

#[test]
fn a_steady_port_is_preferred_to_a_home_that_just_came_up() {
    let mut rig = Rig::new(&[Down, Link, Link], &[Link], &[1]);
    rig.run(HOLD_DOWN);
    rig.set(0, Link);
    assert_eq!(rig.set(1, Down), [(2, Failover { from: 1 })]);
}

#[test]
fn addresses_spread_over_the_live_ports() {
    let mut rig = Rig::new(&[Down, Link, Link], &[Link; 4], &[0]);
    rig.run(TICK);
    assert_eq!(rig.holders, [[1], [2], [1], [2]]);
}

#[test]
fn only_rdma_addresses_follow_the_rdma_state() {
    let mut rig = Rig::new(&[Rdma, Link, Rdma], &[Link, Rdma], &[0]);
    rig.set(0, Link);
    assert_eq!(rig.holders, [[0], [2]]);
}

#[test]
fn any_state_that_a_crash_leaves_is_mended_at_once() {
    for (home, holders, wanted) in [
        (Link, &[0, 1][..], &[(0, Duplicated)][..]),
        (Down, &[0, 1], &[(1, Duplicated)]),
        (Link, &[], &[(0, Missing)]),
        (Down, &[], &[(1, Missing)]),
        (Down, &[0], &[(1, Failover { from: 0 })]),
        (Link, &[1], &[]),
    ] {
        assert_eq!(Rig::new(&[home, Link], &[Link], holders).run(TICK), wanted);
    }
}

#[test]
fn a_vanished_address_waits_unless_its_port_failed() {
    let mut rig = Rig::new(&[Link, Link], &[Link], &[0]);
    rig.run(TICK);
    rig.holders[0].clear();
    assert_eq!(rig.run(GRACE), []);
    assert_eq!(rig.run(TICK), [(0, Missing)]);
    rig.holders[0].clear();
    assert_eq!(rig.set(0, Down), [(1, Failover { from: 0 })]);
}

#[test]
fn after_any_history_each_address_settles_on_one_fit_port() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let needs = [Link, Rdma];
        let mut rig = Rig::new(&[Rdma; 3], &needs, &[0]);
        for _ in 0..30 {
            rig.health[random.usize(..3)] = random.choice([Down, Link, Rdma]).unwrap();
            if random.u8(..4) == 0 {
                rig.holders[random.usize(..2)] = (0..3).filter(|_| random.bool()).collect();
            }
            rig.run(TICK * random.u32(1..40));
        }
        rig.run(HOLD_DOWN + GRACE);
        assert_eq!(rig.run(HOLD_DOWN), [], "seed {seed}");
        for (holders, needs) in rig.holders.iter().zip(needs) {
            let fit: Vec<_> = (0..3).filter(|&port| rig.health[port] >= needs).collect();
            match fit[..] {
                [] => assert!(holders.len() <= 1, "seed {seed}"),
                [0, ..] => assert_eq!(holders, &[0], "seed {seed}"),
                _ => assert!(holders.len() == 1 && fit.contains(&holders[0]), "seed {seed}"),
            }
        }
    }
}
