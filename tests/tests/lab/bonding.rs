//! Active bonding between two guests, on each transport.

use std::fs;
use std::net::IpAddr;

use rds_client::RdsSocket;
use rds_tests::audit::figure;
use rds_tests::bonding::{
    self, PLUG, UNPLUG, connection, drops, hold_down, wait_for_home, wait_on,
};
use rds_tests::lab::{Lab, Remote, out_dir};
use rds_tests::{Daemon, Process, preload_library, sh, shell, wait_until};

/// Messages a second. A guest on a busy machine must keep up and have time to spare.
const RATE: u64 = 20;

/// One transport's daemons. The peer's address lies between the two that move, so that each
/// side dials one connection.
struct Case<'a> {
    transport: &'a str,
    remote: &'a Remote,
    daemon: Daemon,
    moving: [IpAddr; 2],
    staying: IpAddr,
    peer: IpAddr,
}

impl<'a> Case<'a> {
    fn start(remote: &'a Remote, transport: &'a str, subnet: u8) -> Self {
        let [low, peer, high, staying] =
            [11, 20, 31, 40].map(|n| IpAddr::from([10, 77, subnet, n]));
        // A starved guest must not be taken for a dead one, so that every drop is the test's.
        remote.sh(&format!(
            "ip addr add {peer}/24 dev eth0
             rdsd --socket /tmp/{transport}/s --listen {peer} --transport {transport} \
                 --set heartbeat.timeout=60s --set spin.max=off >$OUT/{transport}.log 2>&1 &
             echo $! >/tmp/daemon
             until RDSD_SOCKET=/tmp/{transport}/s rds-info -l; do sleep 0.1; done"
        ));
        let builder = bonding::daemon(&[low, high], &[staying]).transport(transport);
        let daemon = builder.set("heartbeat.timeout", "60s").set("spin.max", "off").start();
        wait_on(&daemon, 2, "p0");
        Self { transport, remote, daemon, moving: [low, high], staying, peer }
    }

    fn drops(&self, reason: &str) -> [u64; 2] {
        self.moving.map(|local| drops(&self.daemon, local, self.peer, reason))
    }

    /// Runs an audited stream each way across `steps`, with traffic before and after each.
    fn audit(&self, what: &str, steps: &[&dyn Fn()]) {
        let ([low, high], peer) = (self.moving, self.peer);
        let script = |receive: String, send: String| {
            let audit = format!("LD_PRELOAD={} rds-audit", preload_library().display());
            format!(
                "{audit} recv {receive} 1000000 -u -i 100 -T 500 & receiver=$!
                 {audit} send {send} 1000000 -r {RATE} -m 1000 -T 500 & echo $! >/tmp/sender
                 wait $!; wait $receiver"
            )
        };
        let far = script(format!("{peer} 4000"), format!("{peer} {high} 4001"));
        let far =
            self.remote.spawn(&format!("export RDSD_SOCKET=/tmp/{}/s; {far}", self.transport));
        let near = script(format!("{high} 4001"), format!("{low} {peer} 4000"));
        let near = Process::spawn(shell(&near).env("RDSD_SOCKET", self.daemon.socket()));

        let counts = || {
            let (out, back) =
                (connection(&self.daemon, low, peer), connection(&self.daemon, high, peer));
            let sent = out["sent_messages"].as_u64().filter(|_| out["state"] == "up");
            [sent, back["received_messages"].as_u64()].map(|count| count.unwrap_or(0))
        };
        let flows = || {
            let start = counts();
            wait_until("traffic", || counts().iter().zip(start).all(|(&n, start)| n > start + 8));
        };
        flows();
        for step in steps {
            step();
            flows();
        }
        let end = "kill -USR1 $(</tmp/sender)";
        self.remote.sh(end);
        sh(end);
        let [here, there] = [near.wait().success(), far.wait().success()];
        assert_eq!(figure(&here, "sent"), figure(&there, "received"));
        assert_eq!(figure(&there, "sent"), figure(&here, "received"));
        let [inward, outward] = [here, there].map(|report| figure(&report, "max_gap_ms"));
        println!("pause: {}, {what}: {outward} ms outward, {inward} ms inward", self.transport);
    }

    fn fail_back(&self) {
        hold_down(&self.daemon, "100ms");
        wait_on(&self.daemon, 2, "p0");
        hold_down(&self.daemon, "1h");
    }

    fn ten_flaps(&self) {
        let (socket, low) = (self.daemon.socket(), self.moving[0]);
        let ends = [low, self.staying].map(|ip| RdsSocket::bind_at(&socket, (ip, 9)).unwrap());
        for (from, to) in [(0, 1), (1, 0)] {
            ends[from].send_to(b"same host", ends[to].local_addr().unwrap()).unwrap();
            ends[to].recv(&mut [0; 16]).unwrap();
        }
        let fail = || {
            sh(UNPLUG);
            wait_on(&self.daemon, 2, "p1");
        };
        let flap_and_return = || {
            let flaps =
                format!("for _ in {{1..9}}; do echo {PLUG}; sleep 0.03; echo {UNPLUG}; done");
            sh(&format!("({flaps}; echo {PLUG}) | sed -u 's/^ip //' | ip -batch -"));
            wait_for_home(&self.daemon, "up");
            self.fail_back();
        };
        self.audit("carrier lost and back", &[&fail, &flap_and_return]);
        assert_eq!(self.drops("ib_active_bond_failover"), [1; 2]);
        assert_eq!(self.drops("ib_active_bond_failback"), [1; 2]);
        assert_eq!(drops(&self.daemon, self.staying, low, "ib_loopback_conn_drop"), 2);
    }

    /// The link stays up, and only RDMA fails.
    fn device_removed(&self, driver: &str) {
        let fail = || {
            sh(&format!("rdma link delete {driver}-p0"));
            wait_on(&self.daemon, 2, "p1");
        };
        let restore = || {
            sh(&format!("rdma link add {driver}-p0 type {driver} netdev p0"));
            self.fail_back();
        };
        self.audit("device removed and back", &[&fail, &restore]);
        assert_eq!(self.drops("ib_active_bond_failback"), [2; 2]);
    }

    fn address_removed(&self) {
        let low = self.moving[0];
        let remove = || {
            sh(&format!("ip addr del {low}/24 dev p0"));
            wait_until("the drop", || self.drops("ib_addr_change")[0] > 0);
        };
        self.audit("address removed by something else", &[&remove]);
        wait_on(&self.daemon, 2, "p0");
    }
}

impl Drop for Case<'_> {
    fn drop(&mut self) {
        let _ = fs::write(out_dir().join(format!("{}.log", self.transport)), self.daemon.log());
    }
}

#[test]
fn audited_streams_survive_failover_and_failback() {
    Lab::new().drive(|_, remote| {
        sh("modprobe -a macvlan rdma_ucm ib_uverbs rdma_rxe siw");
        sh(bonding::PORTS);
        sh("echo 1 >/proc/sys/net/ipv4/conf/all/promote_secondaries");
        Case::start(remote, "tcp", 1).ten_flaps();
        for (transport, driver, subnet) in [("ib", "rxe", 2), ("iwarp", "siw", 3)] {
            remote.sh(&format!("rdma-up {driver}"));
            sh(&format!("for port in p0 p1; do rdma link add {driver}-$port type {driver} netdev $port; done"));
            let case = Case::start(remote, transport, subnet);
            case.ten_flaps();
            if transport == "ib" {
                case.device_removed(driver);
                case.address_removed();
            }
            drop(case);
            remote.sh(&format!("kill $(</tmp/daemon); rdma link delete {driver}0"));
            sh(&format!("for port in p0 p1; do rdma link delete {driver}-$port; done"));
        }
    });
}
