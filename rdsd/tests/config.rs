//! The configuration as people write it, and the documents generated from the table of keys.

use std::path::Path;
use std::time::Duration;

use clap::Parser;
use rds_proto::TransportKind;
use rdsd::cli::Cli;
use rdsd::config::{Config, ExtendedConfig, KEYS, reference};

const CLEAN: &str = r#"# café
listen = ["10.0.0.1", { address = "fd00::1", transport = "iwarp" }]
transport = "ib"
[heartbeat]
interval = "500ms"
[socket]
send_buffer = "2MiB"
mode = "0660"
[peers]
allow = ["10.0.0.0/24", "fd00::2"]
"#;

fn load(file: impl AsRef<[u8]>, flags: &[&str]) -> Result<Config, String> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let path = saved.path().to_str().unwrap();
    let cli = Cli::try_parse_from(["rdsd", "--config", path].iter().chain(flags)).unwrap();
    cli.load().map_err(|error| error.to_string().replace(path, "FILE"))
}

#[test]
fn a_clean_file_gives_its_values() {
    let config = load(CLEAN, &[]).unwrap();
    let address = |text: &str| text.parse().unwrap();
    assert_eq!(
        config.listeners().collect::<Vec<_>>(),
        [(address("10.0.0.1"), TransportKind::Ib), (address("fd00::1"), TransportKind::Iwarp)]
    );
    assert_eq!(config.heartbeat.interval, Duration::from_millis(500));
    assert_eq!((config.socket.send_buffer, config.socket.mode), (2 << 20, 0o660));
    for (peer, allowed) in
        [("10.0.0.9", true), ("::ffff:10.0.0.9", true), ("10.0.1.9", false), ("fd00::3", false)]
    {
        assert_eq!(config.peers.allows(address(peer)), allowed, "{peer}");
    }
}

#[test]
fn other_spellings_load_the_same() {
    let clean = load(CLEAN, &[]);
    for (from, to) in [
        ("# café", "\u{feff}# café"),
        ("[peers]", "\u{feff}[peers]"),
        ("\n", "\r\n"),
        ("\n", "\r"),
        (" = ", "\u{a0}=\t"),
        ("500ms", "500 ms"),
        ("500ms", " 0.5 S "),
        ("500ms", "500000µs"),
        ("2MiB", "2 mib"),
        ("\"2MiB\"", "2_097_152"),
        ("\"0660\"", "0o660"),
        ("\"ib\"", "\"IB\""),
        ("\"ib\"", "'RoCE'"),
        ("send_buffer", "Send-Buffer"),
        ("[heartbeat]\ninterval", "heartbeat.interval"),
        ("[\"10.0.0.0/24\", \"fd00::2\"]", "\"10.0.0.7/24, FD00::2/128\""),
        ("10.0.0.0/24", "::ffff:10.0.0.0/120"),
    ] {
        assert!(CLEAN.contains(from));
        assert_eq!(load(CLEAN.replace(from, to), &[]), clean, "{to:?}");
    }
}

#[test]
fn every_encoding_loads_the_same() {
    let clean = load(CLEAN, &[]).unwrap();
    let utf16 = |bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{CLEAN}# ").encode_utf16().flat_map(bytes).collect()
    };
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for (name, bytes) in [
        ("Latin-1", CLEAN.chars().map(|c| c as u8).collect()),
        ("UTF-8, cut short in a comment", [CLEAN.as_bytes(), b"# \xe2\x82"].concat()),
        ("UTF-16LE", little.clone()),
        ("UTF-16BE", big),
        ("UTF-16 with a lone surrogate", [&little[..], b"\x00\xd8\n\x00"].concat()),
        ("UTF-16 with a one-byte newline added", [&little[..], b"\n\x00\n"].concat()),
    ] {
        assert_eq!(load(bytes, &[]).as_ref(), Ok(&clean), "{name}");
    }
    let error = load(b"socket.path = '/caf\xe9'", &[]).unwrap_err();
    assert_eq!(
        error,
        "FILE, line 1: socket.path = /caf\u{fffd}: must be UTF-8 without control characters"
    );
}

#[test]
fn loose_forms_give_their_values() {
    let group = r#"[{ name = "a+b", ports = [{ addresses = ["10.0.0.1/24", "10.0.0.2/8"], interface = "a" }, { addresses = [], interface = "b" }] }]"#;
    for (file, key, value) in [
        ("", "tcp.port", "16385"),
        ("tcp.port = ' 80 '", "tcp.port", "80"),
        ("tcp.port = 80.0", "tcp.port", "80"),
        ("tcp = { port = 0x50 }", "tcp.port", "80"),
        ("'tcp.port' = 80", "tcp.port", "80"),
        ("spin.max = 0", "spin.max", "0s"),
        ("socket.linger = '1m 30s'", "socket.linger", "90s"),
        ("socket.group = 100", "socket.group", "100"),
        ("socket.send_buffer = '1.5 MB'", "socket.send_buffer", "1500000"),
        ("metrics.listen = 'localhost:1'", "metrics.listen", "127.0.0.1:1"),
        ("metrics.listen = 'OFF'", "metrics.listen", "off"),
        ("log.level = 'Warning'", "log.level", "warn"),
        ("listen = '[10.0.0.1 ::2]'", "listen", r#"["10.0.0.1", "::2"]"#),
        ("[listen]\nAddress = '10.0.0.1'", "listen", r#"["10.0.0.1"]"#),
        (
            "listen = '10.0.0.1,10.0.0.2'\n[bonding.groups]\n\
             Ports = [{ interface = 'a', address = '10.0.0.1/24', addresses = '10.0.0.2/8' }, 'b']",
            "bonding.groups",
            group,
        ),
    ] {
        assert_eq!(load(file, &[]).unwrap().get(key).unwrap(), value, "{file}");
    }
}

#[test]
fn errors_name_the_line_the_key_the_value_and_the_limit() {
    for (file, wanted) in [
        (
            "\n[heartbeat]\nintervall = 1",
            "FILE, line 3: unknown key `heartbeat.intervall`; the nearest known key is `heartbeat.interval`",
        ),
        (
            "[hartbeat]\r\ntimeout = 1",
            "line 2: unknown key `hartbeat.timeout`; the nearest known key is `heartbeat.timeout`",
        ),
        ("[log]\nlisten = []", "`listen`, which goes above the first [section]"),
        ("heartbeat = 1", "its keys are heartbeat.interval, heartbeat.timeout"),
        ("heartbeat.interval = 5", "line 1: heartbeat.interval = 5: needs a unit"),
        ("heartbeat.interval = 500ms", "go in quotes"),
        ("heartbeat.interval = “1s”", "use straight quotes"),
        ("heartbeat.interval = '0'", "must be at least 1ms"),
        (
            "heartbeat.interval = '5s'",
            "heartbeat.timeout = 3s: must be longer than heartbeat.interval (5s)",
        ),
        ("reconnect.min_delay = '2s'", "must be at most reconnect.max_delay (1s)"),
        ("limits.max_buffer = '1GiB'", "limits.max_buffer = 1GiB: must be at most 16MiB"),
        (
            "limits.max_buffer = '64KiB'",
            "socket.send_buffer = 1MiB: must be at most limits.max_buffer (64KiB)",
        ),
        ("tcp.port = 65536", "tcp.port = 65536: must be at most 65535"),
        ("tcp.port = 1\nTCP.port = 2", "line 2: `tcp.port` is set twice"),
        ("socket.mode = 440", "octal permissions in quotes"),
        ("transport = 'loop'", "expected one of tcp, ib, iwarp"),
        ("listen = '::'\ntransport = 'ib'", ":: is served only over tcp"),
        ("listen = ['10.0.0.1', 'eth0']", "an interface goes in interfaces.listen"),
        ("interfaces.listen = 'eth0:1'", "no slash, colon or space"),
        ("[[interfaces.listen]]\ntransport = 'ib'", "`name` is missing"),
        ("listen = '224.0.0.1'", "must be a unicast address"),
        ("listen = ['10.0.0.1', '::ffff:10.0.0.1']", "10.0.0.1 is listed twice"),
        ("[[listen]]\naddres = '10.0.0.1'", "unknown key `addres`"),
        ("log.level = \"\\u001b[2J\"", "log.level = \\u{1b}[2J: expected one of off, error, warn,"),
    ] {
        let error = load(file, &[]).unwrap_err();
        assert!(error.contains(wanted), "{file:?} gave: {error}");
    }
}

#[test]
fn flags_override_the_file_and_set_overrides_flags() {
    let flags = [
        "--set=transport=iwarp",
        "--transport=TCP",
        "--listen=127.0.0.2",
        "--listen=::1",
        "--set=metrics.listen=[::1]:9385",
        "--set=spin.max = off",
        "--set=peers.allow=[10.1.0.0/16, 10.2.0.1]",
    ];
    let config = load(CLEAN, &flags).unwrap();
    for (key, value) in [
        ("transport", "iwarp"),
        ("listen", r#"["127.0.0.2", "::1"]"#),
        ("metrics.listen", "[::1]:9385"),
        ("spin.max", "0s"),
        ("peers.allow", r#"["10.1.0.0/16", "10.2.0.1/32"]"#),
        ("heartbeat.interval", "500ms"),
    ] {
        assert_eq!(config.get(key).unwrap(), value);
    }
}

#[test]
fn what_is_printed_reads_back() {
    let odd =
        ["--set=socket.linger=90.000001s", "--set=socket.receive_buffer=1MB", "--socket=/a b"];
    let config = load(CLEAN, &odd).unwrap();
    assert_eq!(load(reference::file(&config), &[]).as_ref(), Ok(&config));
    let mut copy = Config::default();
    assert_eq!(copy.differences(&config).len(), 9);
    for key in KEYS {
        copy.set(key.name, &key.text(&config)).unwrap();
    }
    assert_eq!(copy, config);
}

#[test]
fn a_key_that_was_added_later_is_kept_or_refused_and_never_dropped() {
    let mut all = ExtendedConfig::default();
    all.assign("tcp.paths = 8").unwrap();
    assert_eq!((all.added.tcp.paths, all.get("tcp.paths").unwrap()), (8, "8".into()));
    let file = reference::extended_file(&all);
    assert!(file.contains("[tcp]\nport = 16385\npaths = 8\n"), "{file}");
    assert_eq!(load(file, &[]), Err("tcp.paths needs an ExtendedConfig".into()));
    for (count, limit) in [("0", "at least 1"), ("9", "at most 8")] {
        assert!(all.set("tcp.paths", count).unwrap_err().to_string().ends_with(limit));
    }
}

const RULES: &str = r#"
[[ports.rules]]
ports = "7000-7009"
users = ["root", 1001]
groups = ["root"]

[[ports.rules]]
ports = 80
users = []
"#;

fn load_rules(file: &str) -> Result<String, String> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, file).unwrap();
    let config = ExtendedConfig::read(saved.path()).map_err(|error| error.to_string())?;
    Ok(config.get("ports.rules").unwrap())
}

#[test]
fn port_rules_load_the_same_in_other_spellings_and_read_back() {
    let printed = r#"[{ groups = [], ports = "80", users = [] }, { groups = ["root"], ports = "7000-7009", users = ["root", 1001] }]"#;
    for (from, to) in [
        ("\n", "\r\n"),
        ("7000-7009", " 7000 - 7009 "),
        ("7000-7009", "7000–7009"),
        ("80", "'80'"),
        ("80", "'80-80'"),
        ("1001", "'1001'"),
        (r#"["root", 1001]"#, "'root, 1001'"),
        (r#"["root"]"#, "'root'"),
        ("users = []", "Groups = []"),
    ] {
        assert!(RULES.contains(from));
        assert_eq!(load_rules(&RULES.replace(from, to)).as_deref(), Ok(printed), "{to:?}");
    }
    assert_eq!(load_rules(&(reference::example() + RULES)).as_deref(), Ok(printed));
    let mut config = ExtendedConfig::default();
    config.set("ports.rules", printed).unwrap();
    assert_eq!(load_rules(&reference::extended_file(&config)).as_deref(), Ok(printed));
    config.set("ports.rules", "").unwrap();
    assert_eq!(config, ExtendedConfig::default());
}

#[test]
fn mistakes_in_port_rules_are_named() {
    for (from, to, wanted) in [
        ("7000-7009", "7009-7000", "the range 7009-7000 is reversed; write 7000-7009"),
        ("7000-7009", "7000-70090", "70090 is no port; they go from 1 to 65535"),
        ("7000-7009", "7000-", "expected one port or one range"),
        ("7000-7009", "7000,7009", "expected one port or one range"),
        (r#""7000-7009""#, "[7000, 7009]", "expected one port or one range"),
        (r#""7000-7009""#, "7000-7009", "go in quotes"),
        ("80", "0", "0 is no port"),
        ("80", "7005", "the rules for 7000-7009 and 7005 overlap"),
        ("80", "'1-7000'", "the rules for 1-7000 and 7000-7009 overlap"),
        ("ports = 80", "", "a rule needs `ports`"),
        ("ports = 80", "ports = 80\nPorts = 81", "is set twice"),
        ("users = []", "", "a rule needs `users` or `groups`"),
        ("users = []", "user = []", "unknown key `user`; use `ports`, `users` and `groups`"),
        ("1001", "'no-such'", "there is no user `no-such`"),
        (r#"["root"]"#, "['no-such']", "there is no group `no-such`"),
        ("1001", "-1", "a user's number is from 0 to 4294967294"),
        ("1001", "4294967295", "a user's number is from 0 to 4294967294"),
        ("1001", "true", "expected a user's name or number"),
        ("1001", r#""a\u0000b""#, "without control characters"),
        ("ports.rules", "port.rules", "the nearest known key is `ports.rules`"),
    ] {
        assert!(RULES.contains(from));
        let error = load_rules(&RULES.replace(from, to)).unwrap_err();
        assert!(error.contains(wanted), "{to:?} gave: {error}");
    }
    let unquoted = ExtendedConfig::default().set("ports.rules", "[{ports=7-9, users=[root]}]");
    assert!(unquoted.unwrap_err().to_string().contains("expected TOML, with its quotes"));
}

#[test]
fn the_example_shows_the_defaults() {
    let example = reference::example();
    let uncommented = example.replace("\n#\n", "\n").replace("\n# ", "\n## ").replace("\n#", "\n");
    assert_eq!(
        uncommented.lines().filter(|l| l.starts_with(char::is_alphabetic)).count(),
        KEYS.len()
    );
    assert_eq!(load(uncommented, &[]), Ok(Config::default()));
    assert_eq!(load(example, &[]), Ok(Config::default()));
}

fn assert_current(path: &str, update: impl Fn(&str) -> String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    let found = std::fs::read_to_string(&path).unwrap_or_default();
    let wanted = update(&found);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, wanted).unwrap();
    }
    assert!(found == wanted, "{} is out of date; run this test with UPDATE_DOCS=1", path.display());
}

#[test]
fn the_manual_and_the_example_are_current() {
    const MARK: &str = "<!-- Generated from rdsd/src/config/keys.rs. -->\n";
    assert_current("packaging/rdsd.toml", |_| reference::example());
    assert_current("docs/configuration.md", |page| {
        format!("{}{MARK}{}", page.split_once(MARK).unwrap().0, reference::markdown())
    });
}
