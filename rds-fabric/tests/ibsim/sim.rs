//! Runs ibsim, and programs attached to it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const FABRIC: &str = env!("CARGO_BIN_EXE_rds-fabric");

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let status = output.status.code().or(output.status.signal().map(|n| -n)).unwrap();
        Self { status, stdout, stderr }
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}{}", self.stdout, self.stderr);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The lines of output, with single spaces and without GUIDs.
    pub fn rows(&self) -> Vec<String> {
        let row = |line: &str| {
            line.split_whitespace()
                .filter(|word| !word.starts_with("0x"))
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.stdout.lines().map(row).collect()
    }

    #[track_caller]
    pub fn has_row(&self, row: &str) {
        assert!(self.rows().iter().any(|line| line == row), "no {row:?} in:\n{}", self.stdout);
    }
}

/// Nodes as (GUID, type, description), and links as two (GUID, port), a width and a speed.
#[derive(Debug, Default, PartialEq)]
pub struct Topology {
    pub nodes: BTreeSet<(u64, String, String)>,
    pub links: BTreeSet<([(u64, u64); 2], String)>,
}

impl Topology {
    fn add_link(&mut self, a: (u64, u64), b: (u64, u64), rate: String) -> bool {
        self.links.insert(([a.min(b), a.max(b)], rate))
    }

    pub fn from_json(json: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let guid = |of: &Value| u64::from_str_radix(&text(&of["guid"])[2..], 16).unwrap();
        let end = |end: &Value| (guid(end), end["port"].as_u64().unwrap());
        let mut found = Self::default();
        for node in json["nodes"].as_array().unwrap() {
            let new =
                found.nodes.insert((guid(node), text(&node["type"]), text(&node["description"])));
            assert!(new, "listed twice: {node}");
        }
        for link in json["links"].as_array().unwrap() {
            let rate = format!("{}x{}", link["width"], text(&link["speed"]));
            assert!(found.add_link(end(&link["a"]), end(&link["b"]), rate), "listed twice: {link}");
        }
        found
    }

    fn from_ibnetdiscover(output: &str) -> Self {
        let number = |text: &str| text.split(['[', ']']).nth(1).unwrap().parse().unwrap();
        let (mut found, mut node) = (Self::default(), 0);
        for line in output.lines().filter(|line| line.contains('"')) {
            let parts: Vec<_> = line.split('"').collect();
            let guid = u64::from_str_radix(&parts[1][2..], 16).unwrap();
            if line.starts_with('[') {
                let rate = line.split_whitespace().last().unwrap().to_owned();
                found.add_link((node, number(parts[0])), (guid, number(parts[2])), rate);
            } else {
                let kind = match &line[..2] {
                    "Sw" => "switch",
                    "Rt" => "router",
                    _ => "adapter",
                };
                found.nodes.insert((guid, kind.into(), parts[3].into()));
                node = guid;
            }
        }
        assert!(!found.nodes.is_empty(), "no node in:\n{output}");
        found
    }
}

/// Says so past the test runner's capture, and in the list that `make test` ends with.
fn skipped() {
    let line =
        b"SKIPPED rds-fabric's tests under ibsim: install ibsim-utils and infiniband-diags\n";
    io::stderr().write_all(line).unwrap();
    if let Some(list) = std::env::var_os("RDS_SKIPPED") {
        File::options().create(true).append(true).open(list).unwrap().write_all(line).unwrap();
    }
}

pub struct Sim {
    process: Child,
    folder: TempDir,
    name: String,
}

impl Sim {
    /// Programs attach to the first node of `net`. `None` means that the test is skipped.
    pub fn start(net: impl AsRef<[u8]>) -> Option<Self> {
        let folder = TempDir::new().unwrap();
        let name = format!("rds-fabric{}", folder.path().file_name().unwrap().display());
        fs::write(folder.path().join("net"), net).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new("ibsim");
        command.args(["-s", "net"]).env("IBSIM_SOCKNAME", &name).current_dir(&folder);
        let spawned =
            command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        if spawned.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            assert!(std::env::var("CI").as_deref() != Ok("true"), "ibsim is not installed");
            skipped();
            return None;
        }
        let mut sim = Self { process: spawned.unwrap(), folder, name };
        sim.console("Verbose");
        Some(sim)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Gives ibsim a command, and waits until it has been carried out.
    pub fn console(&mut self, line: &str) {
        let path = self.path("log");
        let log = || String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        // A prompt follows each command, and one comes before the first.
        let prompts = log().matches("sim> ").count().max(1);
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{line}\n").as_bytes()).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while log().matches("sim> ").count() <= prompts {
            let alive = self.process.try_wait().unwrap().is_none();
            assert!(alive && Instant::now() < deadline, "ibsim did not take {line:?}:\n{}", log());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ibsim-run");
        command.arg(program).env("IBSIM_SOCKNAME", &self.name).current_dir(&self.folder);
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin").env_remove("LD_PRELOAD");
        command
    }

    /// ibsim hands back at once what it drops, so a long timeout only guards against a busy host.
    pub fn fabric(&self, args: &[&str]) -> Ran {
        Ran::of(self.command(FABRIC).args(["--timeout", "30s"]).args(args))
    }

    pub fn ibnetdiscover(&self) -> Topology {
        let ran = Ran::of(self.command("ibnetdiscover").args(["-t", "30000"]));
        Topology::from_ibnetdiscover(&ran.exits(0).stdout)
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
