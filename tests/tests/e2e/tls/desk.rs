//! Shell commands, as an operator would type them.

use std::path::PathBuf;

use rds_tests::{Finished, Process, binary, shell};
use tempfile::TempDir;

/// A folder to run commands in, with no daemon.
pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap()
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Finished {
        let programs = binary("rds-ctl").with_file_name("");
        let mut command = shell(script);
        command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
        command.env("RDSD_SOCKET", self.path().join("absent.sock")).current_dir(self.path());
        Process::spawn(&mut command).wait()
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).success()
    }
}
