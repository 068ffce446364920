//! Child processes that cannot outlive their test.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{TIMEOUT, wait_until, wait_within};

/// Lines of each stream that a failing test shows.
const SHOWN_LINES: usize = 100;

/// A running program. Dropping it kills it, and shows its output if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    stdout: File,
    stderr: File,
}

/// What a program left behind.
#[derive(Debug)]
pub struct Finished {
    /// The command line.
    pub name: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Process {
    /// Starts `command` with no input, and collects its output.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let name = format!("{command:?}");
        let (stdout, stderr) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        match command.stdin(Stdio::null()).spawn() {
            Ok(child) => Self { name, child, stdout, stderr },
            Err(error) => panic!("cannot start {name}: {error}"),
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether it has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends it a signal, unless it has exited.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill(Pid::from_raw(self.id() as i32), signal).unwrap();
        }
    }

    /// Sends it SIGSTOP, and waits until every thread has stopped.
    #[track_caller]
    pub fn freeze(&mut self) {
        self.signal(Signal::SIGSTOP);
        let threads = format!("/proc/{}/task", self.id());
        wait_until(&format!("{} to stop", self.name), || {
            fs::read_dir(&threads).unwrap().all(|thread| {
                let status = fs::read_to_string(thread.unwrap().path().join("status"));
                status.is_ok_and(|status| status.contains("stopped"))
            })
        });
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits until either stream contains `text`.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        wait_until(&format!("{text:?} from {}", self.name), || {
            self.stdout().contains(text) || self.stderr().contains(text)
        });
    }

    /// Waits for it to exit.
    #[track_caller]
    pub fn wait(self) -> Finished {
        self.wait_within(TIMEOUT)
    }

    /// Like [`Process::wait`], with another limit.
    #[track_caller]
    pub fn wait_within(mut self, limit: Duration) -> Finished {
        let what = format!("the exit of {}", self.name);
        let status = wait_within(limit, &what, || self.child.try_wait().unwrap());
        self.finished(status)
    }

    fn finished(&self, status: ExitStatus) -> Finished {
        Finished { name: self.name.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if let Ok(status) = self.child.wait()
            && thread::panicking()
        {
            eprintln!("{}", self.finished(status));
        }
    }
}

impl Finished {
    /// Asserts that it exited with 0, and gives its standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self}");
        self.stdout
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "---- {} ({})", self.name, self.status)?;
        for stream in [&self.stdout, &self.stderr] {
            let hidden = stream.lines().count().saturating_sub(SHOWN_LINES);
            if hidden > 0 {
                writeln!(f, "({hidden} earlier lines)")?;
            }
            stream.lines().skip(hidden).try_for_each(|line| writeln!(f, "{line}"))?;
        }
        Ok(())
    }
}

/// Reads by position, because the child shares the file's offset.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Runs `command`, asserts that it succeeds, and gives its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    Process::spawn(command).wait().success()
}

/// A bash script that stops at its first error.
pub fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]);
    command
}

/// Runs a [`shell`] script as [`run`] does.
#[track_caller]
pub fn sh(script: &str) -> String {
    run(&mut shell(script))
}
