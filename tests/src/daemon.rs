//! A real `rdsd` with a folder and addresses of its own.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{fs, thread};

use nix::sys::signal::Signal;
use nix::sys::statvfs::statvfs;
use rds_client::RdsSocket;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Build, Finished, Netns, Process, address, address_pair};
use crate::{TIMEOUT, run, wait_for, wait_until};

/// How to start a [`Daemon`].
#[derive(Clone, Default)]
pub struct DaemonBuilder {
    addresses: Vec<IpAddr>,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    wrapper: Vec<String>,
    config: Option<String>,
    build: Build,
    clients: Build,
}

impl DaemonBuilder {
    /// Adds a `--listen` address. With none, the daemon gets a random loopback one.
    pub fn listen(mut self, address: IpAddr) -> Self {
        self.addresses.push(address);
        self
    }

    /// Adds `--set KEY=VALUE`.
    pub fn set(self, key: &str, value: impl Display) -> Self {
        self.arg("--set").arg(format!("{key}={value}"))
    }

    /// Adds `--transport`.
    pub fn transport(self, name: &str) -> Self {
        self.arg("--transport").arg(name)
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.args.push(arg.into());
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Gives it this text as its file, at [`Daemon::config_path`].
    pub fn config(mut self, toml: impl Into<String>) -> Self {
        self.config = Some(toml.into());
        self
    }

    /// Starts it through a program that ends by executing its arguments, such as `prlimit`.
    pub fn wrapper(mut self, words: &[&str]) -> Self {
        self.wrapper.extend(words.iter().map(|&word| word.to_owned()));
        self
    }

    /// Runs it in a namespace. Its clients can stay outside.
    pub fn netns(self, netns: &Netns) -> Self {
        self.wrapper(&["ip", "netns", "exec", netns.name()])
    }

    /// Chooses whose `rdsd` runs.
    pub fn build(self, build: Build) -> Self {
        Self { build, ..self }
    }

    /// Chooses whose programs [`Daemon::tool`] and [`Daemon::preloaded`] use.
    pub fn clients(self, clients: Build) -> Self {
        Self { clients, ..self }
    }

    /// Makes the folder, and leaves the daemon to [`Daemon::launch`].
    pub fn stopped(mut self) -> Daemon {
        if self.addresses.is_empty() {
            self.addresses.push(address());
        }
        let daemon = Daemon { process: None, previous: None, folder: folder(), options: self };
        fs::write(daemon.config_path(), daemon.options.config.as_deref().unwrap_or("")).unwrap();
        daemon
    }

    /// Starts the daemon and waits until it takes clients.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let mut daemon = self.stopped();
        daemon.launch();
        daemon
    }
}

/// State belongs on tmpfs, but a container's `/dev/shm` is too small for it.
fn folder() -> TempDir {
    let roomy = statvfs("/dev/shm").is_ok_and(|fs| fs.blocks() * fs.fragment_size() >= 1 << 30);
    let parent = if roomy { "/dev/shm".into() } else { std::env::temp_dir() };
    TempDir::with_prefix_in("rds-test-", parent).unwrap()
}

/// A daemon. Dropping it kills it, and shows its log if the test is failing.
pub struct Daemon {
    process: Option<Process>,
    previous: Option<Finished>,
    folder: TempDir,
    options: DaemonBuilder,
}

impl Daemon {
    /// For a daemon with options.
    pub fn builder() -> DaemonBuilder {
        DaemonBuilder::default()
    }

    /// Starts a daemon on a random loopback address.
    #[track_caller]
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// Starts two, the one with the lower address first.
    #[track_caller]
    pub fn pair() -> (Self, Self) {
        let (lower, higher) = address_pair();
        (Self::builder().listen(lower).start(), Self::builder().listen(higher).start())
    }

    /// Its first address.
    pub fn address(&self) -> IpAddr {
        self.options.addresses[0]
    }

    /// The folder that holds its socket, file and state. Tests may put their own files there.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Its Unix socket.
    pub fn socket(&self) -> PathBuf {
        self.folder().join("rdsd.sock")
    }

    /// Its configuration file, empty unless one was given.
    pub fn config_path(&self) -> PathBuf {
        self.folder().join("rdsd.toml")
    }

    /// The command line that starts it.
    pub fn command_line(&self) -> Command {
        let program = self.options.build.binary("rdsd");
        let mut words = self.options.wrapper.iter().map(OsString::from).chain([program.into()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).arg("--socket").arg(self.socket());
        command.arg("--config").arg(self.config_path());
        for address in &self.options.addresses {
            command.arg("--listen").arg(address.to_string());
        }
        command.args(&self.options.args).envs(self.options.env.iter().cloned());
        command
    }

    /// Starts it when it is not running, on whatever state it left, and waits until it takes
    /// clients.
    #[track_caller]
    pub fn launch(&mut self) {
        assert!(self.process.is_none(), "the daemon is already running");
        let socket = self.socket();
        let process = self.process.insert(Process::spawn(&mut self.command_line()));
        wait_until("the daemon's socket", || {
            assert!(process.is_running(), "the daemon exited as it started");
            UnixStream::connect(&socket).is_ok()
        });
    }

    /// Like [`Daemon::launch`], with this checkout's `rdsd` in place of a released one.
    #[track_caller]
    pub fn launch_upgraded(&mut self) {
        assert_eq!(self.options.build, Build::Released);
        self.options.build = Build::Current;
        self.launch();
    }

    /// Ends it with SIGTERM, and asserts that it exits with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        let status = self.wait();
        assert!(status.success(), "the daemon stopped with {status}");
    }

    /// Ends it with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let process = self.process.take().expect("the daemon is not running");
        self.previous.insert(process.wait()).status
    }

    /// Stops it cleanly and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.launch();
    }

    /// Sends it a signal, such as SIGSTOP or SIGCONT. It must not have died.
    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "the daemon is not running");
        self.process.as_mut().unwrap().signal(signal);
    }

    /// Sends it SIGSTOP, and waits until that has taken effect.
    #[track_caller]
    pub fn freeze(&mut self) {
        assert!(self.is_running(), "the daemon is not running");
        self.process.as_mut().unwrap().freeze();
    }

    /// Whether it was started and has not exited.
    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(Process::is_running)
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.as_ref().expect("the daemon is not running").id()
    }

    /// The output of the current run, or else of the last.
    pub fn log(&self) -> String {
        match (&self.process, &self.previous) {
            (Some(process), _) => process.stdout() + &process.stderr(),
            (None, Some(run)) => format!("{}{}", run.stdout, run.stderr),
            (None, None) => String::new(),
        }
    }

    /// A socket on its first address, whose calls give up after [`TIMEOUT`].
    #[track_caller]
    pub fn bind(&self, port: u16) -> RdsSocket {
        let socket = RdsSocket::bind_at(self.socket(), (self.address(), port)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TIMEOUT)).unwrap();
        socket
    }

    /// Any program, with `RDSD_SOCKET` pointing here.
    pub fn client(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("RDSD_SOCKET", self.socket());
        command
    }

    /// One of the workspace's tools, such as `rds-ping`, as a client.
    #[track_caller]
    pub fn tool(&self, name: &str) -> Command {
        self.client(self.options.clients.binary(name))
    }

    /// An `AF_RDS` program as a client, under the preload library.
    #[track_caller]
    pub fn preloaded(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.client(program);
        command.env("LD_PRELOAD", self.options.clients.binary("librds_preload.so"));
        command
    }

    /// A new connection to the control socket. In a lab guest it is far quicker than a tool.
    #[track_caller]
    pub fn control(&self) -> rds_client::Daemon {
        rds_client::Daemon::at(self.socket()).unwrap()
    }

    /// What `rds-info --json` says.
    #[track_caller]
    pub fn info(&self) -> Value {
        serde_json::from_str(&run(self.tool("rds-info").arg("--json"))).unwrap()
    }

    /// The first of [`Daemon::info`]'s connections to `remote`.
    #[track_caller]
    pub fn connection(&self, remote: IpAddr) -> Option<Value> {
        let (info, remote) = (self.info(), remote.to_string());
        info["connections"].as_array().unwrap().iter().find(|c| c["remote"] == remote).cloned()
    }

    /// Waits until the connection to `remote` is `up`, `connecting` or `down`, and gives it.
    #[track_caller]
    pub fn wait_for_state(&self, remote: IpAddr, state: &str) -> Value {
        wait_for(&format!("the connection to {remote} to be {state}"), || {
            self.connection(remote).filter(|connection| connection["state"] == state)
        })
    }

    /// Waits until the connection to `remote` has dropped for this reason, and gives it.
    #[track_caller]
    pub fn wait_for_drop(&self, remote: IpAddr, reason: &str) -> Value {
        wait_for(&format!("{reason} on the connection to {remote}"), || {
            self.connection(remote).filter(|c| c["drops"][reason].as_u64() > Some(0))
        })
    }

    /// Runs `rds-ctl reset` on the connection from its first address to `remote`.
    #[track_caller]
    pub fn reset(&self, remote: IpAddr) {
        let ends = [self.address(), remote].map(|address| address.to_string());
        run(self.tool("rds-ctl").arg("reset").args(ends));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(previous) = self.previous.as_ref().filter(|_| thread::panicking()) {
            eprintln!("{previous}");
        }
    }
}
