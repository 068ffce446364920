//! Making captures, and reading what tshark and the dissector make of them.

use std::collections::BTreeMap;
use std::fs;
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rds_tests::{Netns, Process, Signal, run, skip, source, wait_until};
use serde_json::Value;
use tempfile::TempDir;

const NOBODY: u32 = 65534;

/// One RDS frame: the values of each field, by its name without `rdsd.`. The packet's `ip.src` and
/// `tcp.stream` are among them.
#[derive(Debug, Default)]
pub struct Frame(BTreeMap<String, Vec<String>>);

impl Frame {
    fn collect(&mut self, name: &str, value: &Value) {
        match value {
            Value::Object(fields) => fields.iter().for_each(|(name, one)| self.collect(name, one)),
            Value::Array(values) => values.iter().for_each(|one| self.collect(name, one)),
            _ => {
                let values = self.0.entry(name.trim_start_matches("rdsd.").into()).or_default();
                values.push(value.as_str().unwrap().into());
            }
        }
    }

    pub fn all(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    /// Whether it has each of these `name=value`, or for a bare name the field.
    pub fn has(&self, fields: &str) -> bool {
        fields.split_whitespace().all(|field| match field.split_once('=') {
            Some((name, value)) => self.all(name).iter().any(|found| found == value),
            None => self.0.contains_key(field),
        })
    }

    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let [text] = self.all(name) else { panic!("no single {name} in {self:?}") };
        text.strip_prefix("0x")
            .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
            .unwrap()
    }

    /// The sequence and the bytes of each message.
    pub fn messages(&self) -> Vec<(u64, Vec<u8>)> {
        let mut data = self.all("message.data").iter();
        let lengths = self.all("message.len").iter().map(|len| len.parse::<usize>().unwrap());
        let payloads = lengths.map(|len| {
            let bytes = if len == 0 { Vec::new() } else { unhex(data.next().unwrap()) };
            assert_eq!(bytes.len(), len);
            bytes
        });
        self.all("message.seq").iter().map(|text| text.parse().unwrap()).zip(payloads).collect()
    }
}

pub fn unhex(text: &str) -> Vec<u8> {
    text.split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect()
}

/// The frames that [have](Frame::has) these fields.
pub fn having<'a>(frames: &'a [Frame], fields: &str) -> Vec<&'a Frame> {
    frames.iter().filter(|frame| frame.has(fields)).collect()
}

/// tshark, for a user who has nothing but a home folder. Some builds run no Lua for root.
pub struct Tshark {
    home: TempDir,
}

impl Tshark {
    /// Without the dissector. Gives `None` after a [`skip`].
    pub fn bare() -> Option<Self> {
        if Command::new("tshark").arg("--version").output().is_err() {
            skip("needs tshark");
            return None;
        }
        Some(Self { home: tempfile::tempdir().unwrap() })
    }

    /// With this checkout's dissector among the user's plugins.
    pub fn new() -> Option<Self> {
        let tshark = Self::bare()?;
        let plugin = tshark.prefix().join("lib/wireshark/plugins/rdsd.lua");
        run(Command::new("install").arg("-D").arg(source("wireshark/rdsd.lua")).arg(plugin));
        Some(tshark)
    }

    /// The user's `~/.local`.
    pub fn prefix(&self) -> PathBuf {
        self.home.path().join(".local")
    }

    /// The capture that it reads.
    pub fn file(&self) -> PathBuf {
        self.home.path().join("capture.pcap")
    }

    /// Captures the TCP traffic in a namespace while `traffic` runs.
    pub fn capture<R>(&self, netns: &Netns, traffic: impl FnOnce() -> R) -> R {
        const END: &[u8] = b"the end of the capture";
        let mut tcpdump = netns.command("tcpdump");
        tcpdump.args(["-Z", "root", "-i", "lo", "-U", "-B", "131072", "-w"]);
        let mut tcpdump = Process::spawn(tcpdump.arg(self.file()));
        tcpdump.wait_for_output("listening on");
        let result = traffic();
        let marker = netns.enter(|| UdpSocket::bind("127.0.0.1:0").unwrap());
        marker.send_to(END, marker.local_addr().unwrap()).unwrap();
        wait_until("the capture to catch up", || {
            fs::read(self.file()).unwrap().windows(END.len()).rev().any(|part| part == END)
        });
        tcpdump.signal(Signal::SIGINT);
        assert!(tcpdump.wait().stderr.contains("\n0 packets dropped"));
        result
    }

    /// Makes a capture with a link for each list of segments, of which at most `snap` bytes are kept.
    pub fn compose(&self, links: &[Vec<&[u8]>], snap: usize) {
        const RAW_IP: u32 = 101;
        let mut file =
            [0xa1b2_c3d4, 0x0002_0004, 0, 0, 65535, RAW_IP].map(u32::to_be_bytes).concat();
        for (port, segments) in (40000..).zip(links) {
            let mut sequence = 1;
            for segment in segments {
                let (len, kept) = (segment.len() as u32, &segment[..snap.min(segment.len())]);
                let record = [0, 0, 40 + kept.len() as u32, 40 + len];
                let ip = [0x4500_0028 + len, 0, 0x4006_0000, 0x7f00_0001, 0x7f00_0002];
                let tcp = [port << 16 | 16385, sequence, 1, 0x5010_ffff, 0];
                file.extend(
                    record.iter().chain(&ip).chain(&tcp).flat_map(|word| word.to_be_bytes()),
                );
                file.extend(kept);
                sequence += len;
            }
        }
        fs::write(self.file(), file).unwrap();
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        run(Command::new("chmod").args(["-R", "a+rX"]).arg(self.home.path()));
        let mut command = Command::new("tshark");
        command.env_clear().env("PATH", "/usr/bin:/usr/local/bin").env("HOME", self.home.path());
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        // Loopback can reorder packets.
        command.args(["-o", "tcp.reassemble_out_of_order:TRUE"]);
        command.current_dir("/").arg("-nr").arg(self.file()).args(arguments);
        let finished = Process::spawn(&mut command).wait();
        assert_eq!(finished.stderr, "");
        finished.success()
    }

    /// The capture's frames, in order. The dissector may raise no error.
    pub fn frames(&self, arguments: &[&str]) -> Vec<Frame> {
        let json = self.run(
            &[&["-T", "json", "--no-duplicate-keys", "-J", "ip tcp rdsd"], arguments].concat(),
        );
        assert!(!json.contains("_ws.lua.error") && !json.contains("Lua Error"), "a Lua error");
        let packets: Vec<Value> = serde_json::from_str(&json).unwrap();
        let mut frames = Vec::new();
        for layers in packets.iter().map(|packet| &packet["_source"]["layers"]) {
            let trees = match &layers["rdsd"] {
                Value::Array(several) => &several[..],
                Value::Null => &[],
                one => std::slice::from_ref(one),
            };
            for tree in trees {
                let mut frame = Frame::default();
                frame.collect("", tree);
                frame.collect("ip.src", &layers["ip"]["ip.src"]);
                frame.collect("tcp.stream", &layers["tcp"]["tcp.stream"]);
                frames.push(frame);
            }
        }
        frames
    }
}
