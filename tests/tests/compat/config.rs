//! Files and flags that the release loads must give the same settings in this checkout.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use rds_tests::Build::{self, Current, Released};
use rds_tests::{Daemon, Process, run};
use tempfile::NamedTempFile;

use crate::support::{tool, with_old_clients};

type Settings = BTreeMap<String, String>;

/// The keys of the first release.
const KEYS: usize = 33;

/// Each of those keys, away from its default.
const EVERY_KEY: &str = r#"# Réglages
listen = ["10.0.0.1", { address = "fd00::1", transport = "iwarp" }]
transport = "ib"

[socket]
path = "/run/other/rdsd.sock"
mode = "0660"
group = "0"
send_buffer = "2MiB"
receive_buffer = "3MiB"
linger = "90s"

[tcp]
port = 16400

[heartbeat]
interval = "500ms"
timeout = "2s"

[reconnect]
min_delay = "2ms"
max_delay = "4s"
timeout = "5s"

[peers]
allow = ["10.0.0.0/24", "fd00::2"]

[limits]
sockets_per_user = 100
memory_per_user = "1GiB"
clients_per_user = 200
connections = 300
pending_handshakes = 400
max_buffer = "8MiB"
receive_overrun = "4MiB"

[rdma]
send_depth = 32
recv_depth = 256
fragment_size = "8KiB"

[bonding]
groups = [{ name = "a", ports = [{ interface = "ib0", addresses = ["10.0.0.1/24"] }, "ib1"] }]
hold_down = "20s"

[spin]
max = "off"

[events]
queue = 10
timeout = "1m"

[metrics]
listen = "127.0.0.1:9385"

[log]
level = "debug"
format = "json"
"#;

/// What `--check-config` prints, or its complaint.
fn check(build: Build, file: &[u8], flags: &[&str]) -> Result<String, String> {
    let saved = NamedTempFile::new().unwrap();
    fs::write(&saved, file).unwrap();
    let mut command = Command::new(build.binary("rdsd"));
    command.arg("--check-config").arg("--config").arg(saved.path()).args(flags);
    let end = Process::spawn(&mut command).wait();
    if end.status.success() { Ok(end.stdout) } else { Err(end.stderr) }
}

/// The values in such output by dotted key.
fn parse(printed: &str) -> Settings {
    let (mut section, mut settings) = (String::new(), Settings::new());
    for line in printed.lines() {
        if let Some((key, value)) = line.split_once(" = ") {
            settings.insert(format!("{section}{key}"), value.to_owned());
        } else if let Some(name) = line.strip_prefix('[') {
            section = name.replace(']', ".");
        }
    }
    assert!(settings.len() >= KEYS, "{printed}");
    settings
}

#[track_caller]
fn assert_kept(old: &Settings, new: &Settings, case: &str) {
    for (key, value) in old {
        assert_eq!(new.get(key), Some(value), "{case}: {key}");
    }
}

/// Asserts that both builds load this, and to the same values. Gives them.
#[track_caller]
fn load_in_both(case: &str, file: impl AsRef<[u8]>, flags: &[&str]) -> Settings {
    let [old, new] = [Released, Current].map(|build| {
        let printed = check(build, file.as_ref(), flags);
        parse(&printed.unwrap_or_else(|error| panic!("{case}: {build:?} says {error}")))
    });
    assert_kept(&old, &new, case);
    old
}

#[test]
fn every_key_keeps_its_default_and_its_meaning() {
    let defaults = load_in_both("an empty file", "", &[]);
    let changed = load_in_both("every key", EVERY_KEY, &[]);
    assert_eq!(changed.iter().filter(|(key, value)| defaults[*key] != **value).count(), KEYS);
}

#[test]
fn the_files_that_the_release_ships_and_prints_load() {
    let packaged = fs::read_to_string(Released.source("packaging/rdsd.toml")).unwrap();
    let defaults = load_in_both("the packaged file", &packaged, &[]);
    let setting = |line: &str| {
        let text = line.strip_prefix('#').filter(|text| text.starts_with(char::is_alphabetic));
        format!("{}\n", text.unwrap_or(line))
    };
    let uncommented: String = packaged.lines().map(setting).collect();
    assert_eq!(packaged.len() - uncommented.len(), defaults.len(), "one # for each key");
    assert_eq!(load_in_both("the packaged file, uncommented", uncommented, &[]), defaults);

    for file in ["", EVERY_KEY] {
        let printed = check(Released, file.as_bytes(), &[]).unwrap();
        assert_eq!(load_in_both("--check-config's output", &printed, &[]), parse(&printed));
    }
}

#[test]
fn files_load_however_they_were_saved() {
    let clean = load_in_both("UTF-8", EVERY_KEY, &[]);
    let (marked, crlf) = (format!("\u{feff}{EVERY_KEY}"), EVERY_KEY.replace('\n', "\r\n"));
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(unit).collect()
    };
    let files: [(&str, Vec<u8>); 13] = [
        ("a byte-order mark", marked.clone().into()),
        ("two marks", format!("\u{feff}{marked}").into()),
        ("two marked files, joined", marked.replace("[log]", "\u{feff}[log]").into()),
        ("CRLF", crlf.clone().into()),
        ("CR", EVERY_KEY.replace('\n', "\r").into()),
        ("mixed line endings", EVERY_KEY.replace("\n\n", "\r\n\r").into()),
        ("no last line ending", EVERY_KEY.trim_end().into()),
        ("no-break spaces", EVERY_KEY.replace(" = ", "\u{a0}=\u{a0}").into()),
        ("Latin-1", EVERY_KEY.chars().map(|c| c as u8).collect()),
        ("UTF-16LE", utf16(&crlf, u16::to_le_bytes)),
        ("UTF-16BE", utf16(EVERY_KEY, u16::to_be_bytes)),
        ("UTF-16 with two marks", utf16(&marked, u16::to_le_bytes)),
        ("UTF-16 and a shell's newline", [utf16(&crlf, u16::to_le_bytes), vec![b'\n']].concat()),
    ];
    for (case, file) in files {
        assert_eq!(load_in_both(case, file, &[]), clean, "{case}");
    }
}

#[test]
fn files_load_however_they_were_spelled() {
    for file in [
        "Heartbeat.Interval = '500 MS'",
        "[SOCKET]\nSend-Buffer = '2 mib'",
        "socket = { send_buffer = 2_097_152, mode = 0o660 }",
        "socket.mode = '660'",
        "socket.group = 0",
        "socket.send_buffer = '2M'",
        "socket.send_buffer = '1.5MiB'",
        "socket.send_buffer = '64 kB'",
        "socket.linger = 0",
        "socket.linger = '1m 30s'",
        "socket.linger = '2 hours'",
        "heartbeat.interval = ' 0.5 S '",
        "heartbeat.interval = '500000µs'",
        "tcp.port = '16400'",
        "tcp.port = 0x4010",
        "'tcp.port' = 16400",
        "transport = 'RoCE'",
        "spin.max = 0",
        "log.level = 'WARN'",
        "metrics.listen = '[::1]:9385'",
        "listen = '10.0.0.1, 10.0.0.2'",
        "listen = ['::ffff:10.0.0.1']",
        "[[listen]]\naddress = '10.0.0.1'\ntransport = 'IB'",
        "peers.allow = '10.0.0.7/24, FD00::2/128'",
        "peers.allow = ['::ffff:10.0.0.0/120']",
        "peers.allow = []",
        "[log]\n[tcp]\nport = 1 # a comment",
    ] {
        assert_ne!(load_in_both(file, file, &[]), parse(&check(Released, b"", &[]).unwrap()));
    }
}

#[test]
fn flags_keep_their_meaning_and_their_order() {
    let file = "listen = ['10.0.0.9']\ntransport = 'iwarp'";
    let alone = load_in_both("no flags", file, &[]);
    for flags in [
        &["--socket", "/run/other/rdsd.sock"][..],
        &["--listen", "10.0.0.1", "--listen=fd00::1"],
        &["--listen", "10.0.0.1,10.0.0.2"],
        &["--transport", "IB"],
        &["--set=transport=ib", "--transport=tcp"],
        &["--set", "tcp.port=1", "--set", "TCP.Port = 2"],
        &["--set", "peers.allow=10.0.0.0/24,fd00::2"],
        &["--set", "listen=[{ address = '10.0.0.1', transport = 'ib' }]"],
        &["--set", "heartbeat.interval=\"500ms\""],
    ] {
        assert_ne!(load_in_both(&flags.join(" "), file, flags), alone, "{flags:?}");
    }
}

#[test]
fn a_running_daemon_has_the_values_that_the_release_had() {
    let values = |daemon: &Daemon| parse(&run(&mut tool(daemon, "rds-ctl get")));
    let file = "\u{feff}[socket]\r\nsend_buffer = '2MiB'\r\n[peers]\r\nallow = '127.0.0.0/8'\r\n";
    let mut daemon = with_old_clients(Released).config(file).start();
    let old = values(&daemon);
    assert_eq!(old["socket.send_buffer"], "2MiB");
    daemon.stop();
    daemon.launch_upgraded();
    assert_kept(&old, &values(&daemon), "rds-ctl get");
}
