//! Lets guest 1 run scripts in guest 2: a TCP connection carries a script there, and its
//! result back.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::Duration;

use super::Host;
use crate::{Finished, Process, shell};

const PORT: u16 = 7000;
/// The lab's own timeout comes first.
const LIMIT: Duration = Duration::from_secs(24 * 3600);

/// Guest 2, seen from guest 1.
pub struct Remote(IpAddr);

/// A script that is running in guest 2.
pub struct Job {
    script: String,
    stream: TcpStream,
}

impl Remote {
    pub(super) fn reach(host: &Host) -> Self {
        host.sync();
        Self(host.peer())
    }

    /// Starts a script as [`shell`] does. It runs until it ends or the guest does.
    pub fn spawn(&self, script: &str) -> Job {
        let mut stream = TcpStream::connect((self.0, PORT)).unwrap();
        stream.write_all(script.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        Job { script: script.into(), stream }
    }

    /// Runs a script, asserts that it succeeds, and gives its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.spawn(script).wait().success()
    }
}

impl Drop for Remote {
    /// An empty script ends the guest.
    fn drop(&mut self) {
        let _ = TcpStream::connect((self.0, PORT));
    }
}

impl Job {
    /// Waits for it to exit.
    pub fn wait(self) -> Finished {
        let (status, stdout, stderr) =
            serde_json::from_reader(std::io::BufReader::new(self.stream)).unwrap();
        let name = format!("guest 2: {}", self.script);
        Finished { name, status: ExitStatus::from_raw(status), stdout, stderr }
    }
}

pub(super) fn serve(host: &Host) {
    let listener = TcpListener::bind((host.address(), PORT)).unwrap();
    host.sync();
    for stream in listener.incoming() {
        let (mut stream, mut script) = (stream.unwrap(), String::new());
        stream.read_to_string(&mut script).unwrap();
        if script.is_empty() {
            return;
        }
        thread::spawn(move || {
            let end = Process::spawn(&mut shell(&script)).wait_within(LIMIT);
            let answer = serde_json::to_vec(&(end.status.into_raw(), end.stdout, end.stderr));
            // Guest 1 may have dropped the job.
            let _ = stream.write_all(&answer.unwrap());
        });
    }
}
