//! The drop reasons against Oracle's list, and their page in the manual.

use std::fmt::Write;
use std::{env, fs};

use rds_client::{DropReason, Reason};
use strum::IntoEnumIterator;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/drop-reasons.md");
const MARK: &str = "<!-- Generated from rds-proto/src/reason.rs. -->\n";

#[test]
fn the_kernels_reasons_keep_their_codes_names_and_texts() {
    let rows: Vec<_> = include_str!("drop-reasons.tsv").lines().skip(1).collect();
    assert_eq!(rows.len(), 57);
    for row in rows {
        let [code, name, _, text] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let reason = DropReason::from_repr(code.parse().unwrap()).expect(name);
        assert_eq!((reason.name(), reason.text()), (name, text));
        assert_eq!(name.parse(), Ok(reason));
        assert_eq!(serde_json::to_value(reason).unwrap(), name);
    }
}

#[test]
fn codes_have_no_gaps_and_every_reason_has_advice() {
    for (code, reason) in (0..).zip(Reason::iter()) {
        assert_eq!(reason.code(), code);
        assert!(GROUPS.iter().any(|&(group, _)| group == reason.group()), "{reason}");
        assert!(reason.advice().ends_with('.'), "{reason}");
    }
}

const GROUPS: [(&str, &str); 8] = [
    ("core", "Any transport"),
    ("ib_connect", "InfiniBand and RoCE: setting up"),
    ("ib_event", "RDMA connection manager events"),
    ("ib_data", "InfiniBand and RoCE: sending and receiving"),
    ("ib_device", "Devices and bonding"),
    ("iwarp", "iWARP"),
    ("tcp", "TCP"),
    ("tls", "TLS"),
];

fn tables() -> String {
    let mut page = String::new();
    for (group, title) in GROUPS {
        let headings = "| Code | Name | Text | What to check |\n|---|---|---|---|";
        writeln!(page, "\n## {title}\n\n{headings}").unwrap();
        for reason in Reason::iter().filter(|reason| reason.group() == group) {
            let (code, text) = (reason.code(), reason.text());
            let unreachable =
                reason.nearest().why_unreachable().map(|why| format!("**Unreachable.** {why}"));
            let advice = unreachable.unwrap_or(reason.advice().into());
            writeln!(page, "| {code} | `{reason}` | {text} | {advice} |").unwrap();
        }
    }
    page
}

#[test]
fn the_manual_is_current() {
    let found = fs::read_to_string(PAGE).unwrap();
    let wanted = format!("{}{MARK}{}", found.split_once(MARK).unwrap().0, tables());
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(PAGE, wanted).unwrap();
    }
    assert!(found == wanted, "{PAGE} is out of date; run this test with UPDATE_DOCS=1");
}
