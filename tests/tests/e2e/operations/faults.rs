//! Verified operations through random faults.

use std::thread;
use std::time::Duration;

use rds_tests::operations::Campaign;
use rds_tests::{Daemon, Netns, address_pair, scale};

use crate::support::{FAULTS, inflict, report};

/// Six clients are on the other host, and two on the owner's.
#[test]
fn operations_come_through_random_faults() {
    let Some(netns) = Netns::new() else { return };
    let seed = scale("RDS_SEED", fastrand::u64(..));
    println!("RDS_SEED={seed}");
    let (mut rng, (lower, higher)) = (fastrand::Rng::with_seed(seed), address_pair());
    let mut daemons = [lower, higher].map(|at| Daemon::builder().netns(&netns).listen(at).start());
    rng.shuffle(&mut daemons);
    let [owner, other] = &daemons;
    let campaign = Campaign::start(owner, &[other, other, other, owner], &mut rng);

    let (transfers, faults) = (scale("RDS_OPERATIONS", 100_000), scale("RDS_FAULTS", 200));
    let mut made = [0u64; 4];
    while let done = made.iter().sum::<u64>()
        && done < faults
    {
        // The other faults land in the recovery from the one before.
        if rng.u8(..4) > 0 {
            campaign.wait_for((transfers * done / faults).max(campaign.transfers() + 100));
        }
        thread::sleep(Duration::from_micros(rng.u64(..2000)));
        let (victim, kind) = (rng.usize(..2), rng.usize(..4));
        made[kind] += u64::from(inflict(&netns, &mut daemons, victim, kind));
    }
    campaign.wait_for(transfers);
    let totals = campaign.finish();
    println!("{totals:?} through {made:?} of {FAULTS:?}");
    assert!(made.iter().all(|&count| count > 0), "a kind of fault never took effect: {made:?}");
    for counters in daemons.iter().map(|daemon| report(daemon).counters) {
        assert_eq!((counters["sockets_cut_off"], counters["state_set_aside"]), (0, 0));
    }
}
