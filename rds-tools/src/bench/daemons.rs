//! `--spawn`: daemons that live as long as the run.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::sys::statvfs::statvfs;
use nix::time::ClockId;
use nix::unistd::Pid;
use rds_client::Daemon;
use tempfile::TempDir;

use super::cli::{Cli, Spawn};
use super::site::Site;
use crate::interrupt::Interrupt;

/// Addresses for each value of the third byte, which keeps clear of `.0` and `.255`.
const HOSTS: usize = 250;

/// Dropping it ends the daemons and removes their state.
pub(super) struct Daemons {
    children: Vec<Child>,
    folder: TempDir,
}

impl Daemons {
    /// Also gives the senders' sites, followed by the receivers'.
    pub fn start(cli: &Cli, spawn: Spawn, interrupt: &Interrupt) -> Result<(Self, Vec<Site>)> {
        let senders = usize::from(cli.senders);
        let addresses = addresses(senders + usize::from(cli.receivers));
        let groups: Vec<&[IpAddr]> = match spawn {
            Spawn::One => vec![&addresses],
            Spawn::Two => vec![&addresses[..senders], &addresses[senders..]],
            Spawn::Each => addresses.chunks(1).collect(),
        };
        let (mut daemons, mut sites) = (Self { children: Vec::new(), folder: folder()? }, vec![]);
        for (index, group) in groups.into_iter().enumerate() {
            let daemon = daemons.folder.path().join(format!("{index}.sock"));
            daemons.launch(&daemon, group, cli, interrupt)?;
            sites.extend(group.iter().map(|&address| Site { address, daemon: daemon.clone() }));
        }
        Ok((daemons, sites))
    }

    fn launch(
        &mut self,
        socket: &Path,
        addresses: &[IpAddr],
        cli: &Cli,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let (log, mut command) = (socket.with_extension("log"), Command::new(program()));
        command.arg("--socket").arg(socket);
        command.args(addresses.iter().map(|address| format!("--listen={address}")));
        command.args(cli.set.iter().map(|assignment| format!("--set={assignment}")));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        tie_to_this_process(&mut command);
        let mut child = command.spawn().context("cannot run rdsd, from this folder or the PATH")?;
        let start = Instant::now();
        while Daemon::at(socket).is_err()
            && child.try_wait().is_ok_and(|status| status.is_none())
            && start.elapsed() < cli.patience
            && !interrupt.is_raised()
        {
            thread::sleep(Duration::from_millis(2));
        }
        self.children.push(child);
        ensure!(!interrupt.is_raised(), "interrupted");
        if let Err(error) = Daemon::at(socket).and_then(|mut daemon| daemon.report()) {
            let log = fs::read_to_string(log).unwrap_or_default();
            bail!("rdsd did not start: {}", log.lines().last().unwrap_or(&error.to_string()));
        }
        Ok(())
    }

    /// What the daemons and this process have used so far.
    pub fn cpu_time(&self) -> Option<Duration> {
        let pids = self.children.iter().map(|child| Pid::from_raw(child.id() as i32));
        let used = |pid| Some(Duration::from(ClockId::pid_cpu_clock_id(pid).ok()?.now().ok()?));
        pids.chain([Pid::this()]).map(used).sum()
    }
}

impl Drop for Daemons {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A random run of loopback addresses, away from 127.0.0.1, to avoid those of other daemons.
fn addresses(count: usize) -> Vec<IpAddr> {
    let (second, third) = (fastrand::u8(1..255), fastrand::usize(..256 - count / HOSTS));
    let nth = |n| Ipv4Addr::new(127, second, (third + n / HOSTS) as u8, (1 + n % HOSTS) as u8);
    (0..count).map(|n| nth(n).into()).collect()
}

/// On tmpfs, where a daemon's state belongs, unless that is a container's small one.
fn folder() -> Result<TempDir> {
    let roomy =
        statvfs("/dev/shm").is_ok_and(|fs| fs.blocks_available() * fs.fragment_size() > 1 << 29);
    let in_memory = roomy.then(|| TempDir::with_prefix_in("rds-bench-", "/dev/shm").ok()).flatten();
    let folder = in_memory.map_or_else(|| TempDir::with_prefix("rds-bench-"), Ok);
    folder.context("cannot make a folder for the daemons")
}

/// The `rdsd` that was built or installed with this program, or else whichever the PATH has.
fn program() -> PathBuf {
    let own = env::current_exe().unwrap_or_default();
    let near = [own.with_file_name("rdsd"), own.with_file_name("../sbin/rdsd")];
    near.into_iter().find(|path| path.is_absolute() && path.is_file()).unwrap_or("rdsd".into())
}

/// Gives the daemon its own process group, so that Ctrl-C does not end it before the stream has
/// drained, and has the kernel end it if this process is killed.
#[allow(unsafe_code)]
fn tie_to_this_process(command: &mut Command) {
    command.process_group(0);
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}
