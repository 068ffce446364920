//! Many faults in a row, which must lose no message and leak nothing.

use rds_proto::DropReason::*;
use rds_tests::audit::Stream;
use rds_tests::lab::v4;
use rds_tests::{TIMEOUT, scale, wait_until, wait_within};

use super::node::{Node, builder, passive};
use super::{Device, Resources};

/// Waits until each node has received `count` more messages. Gives `false` if the streams end.
pub fn advances(nodes: &[&Node], count: u64, mut running: impl FnMut() -> bool) -> bool {
    let goals: Vec<_> = nodes.iter().map(|node| node.received() + count).collect();
    wait_until("the streams to advance", || {
        !running() || nodes.iter().zip(&goals).all(|(node, &goal)| node.received() >= goal)
    });
    running()
}

/// Every fault falls within audits both ways, which are started again until none is left.
pub fn at_random(mut nodes: [&mut Node; 2]) {
    let seed = scale("RDS_SEED", fastrand::u64(..));
    println!("RDS_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut faults: Vec<_> = (0..scale("RDS_FAULTS", 6)).map(|n| (n % 2, n / 2 % 3)).collect();
    random.shuffle(&mut faults);
    let mut port = 4000;
    while !faults.is_empty() {
        let mut audits = [(0, 1), (1, 0)].map(|(from, to)| {
            port += 1;
            Stream::start(nodes[from], nodes[to], port, 800, ["-m 65536 -r 200 -T 900", "-T 900"])
        });
        let mut running = || audits.iter_mut().all(Stream::is_running);
        while advances(&[nodes[0], nodes[1]], random.u64(5..40), &mut running)
            && let Some((node, fault)) = faults.pop()
        {
            let node = &mut nodes[node as usize];
            match fault {
                0 => node.kill(),
                1 => node.stop(),
                _ => node.reset_lane(0),
            }
            if !node.is_running() {
                node.launch();
            }
        }
        audits.into_iter().for_each(|audit| print!("{}", audit.finish()));
    }
}

pub fn reconnects(device: Device) {
    let count = scale("RDS_RECONNECTS", 25);
    let small =
        |host| builder(device, v4(host)).set("rdma.send_depth", 8).set("rdma.recv_depth", 8);
    let a = Node::start(small(1).set("reconnect.max_delay", "1ms"));
    let mut b = Node::start(passive(small(2)));
    let (sender, receiver) = (a.bind(0), b.bind(0));
    let deliver = |number: u64| {
        sender.send_to(&number.to_le_bytes(), receiver.local_addr().unwrap()).unwrap();
        assert_eq!(receiver.recv_with(|bytes, _| bytes.to_vec()).unwrap(), number.to_le_bytes());
    };
    deliver(0);
    let baseline = [a.id(), b.id()].map(Resources::steady);
    println!("{baseline:?}");
    let returns = |b: &Node, what| {
        deliver(0);
        wait_until(what, || [a.id(), b.id()].map(Resources::of) == baseline);
    };
    for number in 1..=count {
        a.reset_lane(0);
        deliver(number);
    }
    assert_eq!(a.drops(UserReset), count);
    returns(&b, "the baseline after successes");

    let fails = |reason| {
        let limit = TIMEOUT * (1 + count as u32 / 100);
        wait_within(limit, "the failed attempts", || (a.drops(reason) >= count / 2).then_some(()));
    };
    b.set(&["peers.allow=10.77.0.2/32"]);
    fails(IbConsumerDefinedRej);
    b.set(&["peers.allow=10.77.0.0/24"]);
    returns(&b, "the baseline after refusals");
    b.stop();
    fails(IbRejectedEvent);
    b.launch();
    returns(&b, "the baseline after attempts that nobody heard");
}
