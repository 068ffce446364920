//! Runs a test in QEMU guests that have kernel RDS, soft-RoCE and soft-iWARP.
//!
//! ```ignore
//! #[test]
//! fn both_ends() {
//!     Lab::new().pair(|host| {
//!         sh("rdma-up siw");
//!         let daemon = Daemon::builder().listen(host.address()).transport("iwarp").start();
//!         host.sync();
//!     });
//! }
//! ```
//!
//! A closure gets into a guest by running the same test there, so a test makes one such call,
//! and whatever comes before the call runs everywhere. The rest of the harness works in a guest.

mod remote;

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use remote::{Job, Remote};

use crate::{c_program, skip, source, target_dir, test_name};

/// Set for a test that is running in a guest.
const INSIDE: &str = "RDS_IN_GUEST";

/// One boot of one or two guests.
pub struct Lab {
    kernel: String,
    timeout: Duration,
    systemd: bool,
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

impl Lab {
    /// With the kernel that `LAB_KERNEL` names, or 6.12.
    pub fn new() -> Self {
        let kernel = env::var("LAB_KERNEL").unwrap_or("6.12".into());
        Self {
            kernel,
            timeout: Duration::from_secs(crate::scale("LAB_TIMEOUT", 600)),
            systemd: false,
        }
    }

    /// Chooses the kernel: `6.12`, `6.1` or `7`, which has no soft-iWARP.
    pub fn kernel(self, series: &str) -> Self {
        Self { kernel: series.into(), ..self }
    }

    /// Boots systemd as process 1, with no service but the journal.
    pub fn systemd(self) -> Self {
        Self { systemd: true, ..self }
    }

    /// Sets when the guests are killed.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs a bash script in one guest, from the repository's root and with the workspace's
    /// programs and `rds-audit` on its `PATH`. Gives its output, or `None` after a [`skip`].
    #[track_caller]
    pub fn script(self, script: &str) -> Option<String> {
        self.boot("vm", &["bash", "-c", &strict(script)])
    }

    /// Like [`Lab::script`] for two guests, which know their addresses as `$SELF` and `$PEER`.
    #[track_caller]
    pub fn scripts(self, first: &str, second: &str) -> Option<String> {
        self.boot("pair", &[&strict(first), &strict(second)])
    }

    /// Runs `body` in one guest, which has two processors and no network card.
    #[track_caller]
    pub fn guest(self, body: impl FnOnce()) {
        if in_guest() {
            body();
        } else if let Some(output) = self.script(&this_test()) {
            assert_eq!(output.matches("ok. 1 passed").count(), 1, "the guest ran no test");
        }
    }

    /// Runs `body` in each of two guests.
    #[track_caller]
    pub fn pair(self, body: impl FnOnce(&Host)) {
        if in_guest() {
            let number = env::var("LAB_HOST").unwrap().parse().unwrap();
            body(&Host { number, syncs: Cell::new(0) });
        } else if let Some(output) = self.scripts(&this_test(), &this_test()) {
            assert_eq!(output.matches("ok. 1 passed").count(), 2, "a guest ran no test");
        }
    }

    /// Runs `body` in guest 1, from where it commands guest 2 over the cable.
    #[track_caller]
    pub fn drive(self, body: impl FnOnce(&Host, &Remote)) {
        self.pair(|host| match host.number {
            1 => body(host, &Remote::reach(host)),
            _ => remote::serve(host),
        });
    }

    #[track_caller]
    fn boot(self, launcher: &str, args: &[&str]) -> Option<String> {
        if is_off() {
            return None;
        }
        let home = || Path::new(&env::var_os("HOME").unwrap_or_default()).join(".cache/rds-lab");
        let cache = env::var_os("LAB_CACHE").map_or_else(home, PathBuf::from);
        if !cache.join(&self.kernel).join("ready").exists() {
            skip(format_args!("needs the lab: on Debian, `make lab LAB_KERNEL={}`", self.kernel));
            return None;
        }
        let programs = [target_dir(), c_program("rds-audit").parent().unwrap().to_owned()];
        let path =
            programs.into_iter().chain(env::split_paths(&env::var_os("PATH")?).collect::<Vec<_>>());
        let out = target_dir().join("lab").join(test_name().replace("::", "."));
        let _ = fs::remove_dir_all(&out);

        let mut command = Command::new("bash");
        command.args(["-c", r#"exec "$@" 2>&1"#, "bash"]).arg(source("tests/lab").join(launcher));
        command.args(args).current_dir(source("")).env("PATH", env::join_paths(path).unwrap());
        command.env("LAB_KERNEL", &self.kernel).env("LAB_OUT", &out);
        command.env("LAB_TIMEOUT", self.timeout.as_secs().to_string());
        command.envs(self.systemd.then_some(("LAB_SYSTEMD", "1")));
        let (succeeded, output) = relay(&mut command);
        assert!(succeeded, "the test failed in the lab; dmesg and $OUT are in {}", out.display());
        Some(output)
    }
}

/// Prints each line as it comes, for `--nocapture` or a failure, and keeps it.
fn relay(command: &mut Command) -> (bool, String) {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let (start, mut output) = (Instant::now(), String::new());
    for line in BufReader::new(child.stdout.take().unwrap()).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap()).into_owned() + "\n";
        print!("{:6.1} {line}", start.elapsed().as_secs_f64());
        output += &line;
    }
    (child.wait().unwrap().success(), output)
}

/// Whether `LAB=off` leaves out the tests that boot guests, as `make check` does. Says so if it does.
pub fn is_off() -> bool {
    let off = env::var("LAB").as_deref() == Ok("off");
    if off {
        // The test runner would capture `eprintln!`.
        io::stderr().write_all(format!("NOT RUN {}: LAB=off\n", test_name()).as_bytes()).unwrap();
    }
    off
}

/// Whether this is the run of a test inside a guest.
pub fn in_guest() -> bool {
    env::var_os(INSIDE).is_some()
}

/// In a guest, the folder whose files are kept, under `target/PROFILE/lab/TEST/`.
pub fn out_dir() -> PathBuf {
    env::var_os("OUT").expect("not in a guest").into()
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Guests start with no environment; `CI` and the tests' own variables are passed on.
fn strict(script: &str) -> String {
    let passed = env::vars().filter(|(name, _)| name == "CI" || name.starts_with("RDS_"));
    let exports: String =
        passed.map(|(name, value)| format!("export {name}={}\n", quote(&value))).collect();
    format!("set -euo pipefail\n{exports}{script}")
}

fn this_test() -> String {
    let program = quote(env::current_exe().unwrap().to_str().unwrap());
    let name = quote(&test_name());
    format!("{INSIDE}=1 exec {program} --exact {name} --include-ignored --nocapture --color never")
}

/// One guest of a pair, seen from inside.
pub struct Host {
    /// 1 or 2. Number 1 has the lower addresses.
    pub number: u8,
    syncs: Cell<u32>,
}

/// 10.77.0.N, on the cable's subnet.
pub fn v4(number: u8) -> IpAddr {
    Ipv4Addr::new(10, 77, 0, number).into()
}

/// fd77::N, on the cable's subnet.
pub fn v6(number: u8) -> IpAddr {
    Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, number.into()).into()
}

impl Host {
    /// This guest's IPv4 address, on `eth0`.
    pub fn address(&self) -> IpAddr {
        v4(self.number)
    }

    /// The other guest's IPv4 address.
    pub fn peer(&self) -> IpAddr {
        v4(3 - self.number)
    }

    /// This guest's IPv6 address.
    pub fn address6(&self) -> IpAddr {
        v6(self.number)
    }

    /// The other guest's IPv6 address.
    pub fn peer6(&self) -> IpAddr {
        v6(3 - self.number)
    }

    /// Waits until the other guest has called this as often. It does not need the cable.
    #[track_caller]
    pub fn sync(&self) {
        let count = self.syncs.get() + 1;
        self.syncs.set(count);
        File::create(shared(&format!("sync.{count}.{}", self.number))).unwrap();
        loop {
            let gone = self.peer_has_exited();
            if shared(&format!("sync.{count}.{}", 3 - self.number)).exists() {
                return;
            }
            assert!(!gone, "the other guest ended before sync {count}");
            thread::sleep(Duration::from_millis(30));
        }
    }

    fn peer_has_exited(&self) -> bool {
        shared(&format!("exited.{}", 3 - self.number)).exists()
    }
}

/// A file that both guests of a pair see.
pub fn shared(name: &str) -> PathBuf {
    Path::new(&env::var_os("SHARED").expect("not in a pair of guests")).join(name)
}
