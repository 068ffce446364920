//! `docs/socket-api.md` lists every socket option.

use std::collections::BTreeSet;
use std::fs;

use rds_tests::probe::PYTHON;
use rds_tests::{Daemon, run, source};

fn read(path: &str) -> String {
    fs::read_to_string(source(path)).unwrap()
}

/// The manual's section on options.
fn manual() -> String {
    let manual = read("docs/socket-api.md");
    manual.split("\n## ").find(|section| section.starts_with("Socket options")).unwrap().into()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

#[track_caller]
fn assert_listed<'a>(names: impl Iterator<Item = &'a str>, at_least: usize) {
    let (names, manual): (BTreeSet<_>, _) = (names.collect(), manual());
    assert!(names.len() >= at_least, "found only {names:?}");
    let missing: Vec<_> = names.iter().filter(|&&name| words(&manual).all(|w| w != name)).collect();
    assert!(missing.is_empty(), "docs/socket-api.md lacks {missing:?}");
}

#[test]
fn it_has_exactly_the_numbers_that_the_library_answers_at_sol_rds() {
    let script = "
import errno, socket
sock = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
def is_known(call, *args):
    try: call(276, *args)
    except OSError as error: return error.errno != errno.ENOPROTOOPT
    return True
for first in 0, 9900, 0x52440000:
    for option in range(first, first + 256):
        if is_known(sock.setsockopt, option, b'') or is_known(sock.getsockopt, option): print(option)";
    let answered = run(Daemon::start().preloaded(PYTHON).args(["-c", script]));
    let answered: BTreeSet<u32> = answered.lines().map(|line| line.parse().unwrap()).collect();

    let manual = manual();
    let tables = ["Options at `SOL_RDS`", "Queries"]
        .map(|title| manual.split("\n### ").find(|part| part.starts_with(title)).unwrap());
    let cells = tables.iter().flat_map(|t| t.lines()).filter_map(|row| row.split('|').nth(2));
    let number = |word: &str| match word.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    };
    let listed: BTreeSet<u32> = cells.flat_map(words).filter_map(number).collect();
    assert!(answered.len() > 30, "{answered:?}");
    assert_eq!(listed, answered);
}

#[test]
fn it_names_every_option_and_ioctl_that_the_library_handles() {
    let files = ["generic_options", "rds_options", "ioctl", "info/mod"];
    let code = files.map(|file| read(&format!("rds-posix/src/socket/{file}.rs"))).concat();
    let prefixes = ["SO_", "RDS_", "RDS6_", "RDSD_", "SIOC", "FION"];
    let is_option = |word: &&str| {
        prefixes.iter().any(|prefix| word.starts_with(prefix))
            && !(word.ends_with('_') || word.starts_with("RDS_TRANS_"))
    };
    let names = words(&code).filter(is_option);
    assert_listed(names.map(|name| name.trim_end_matches("_OLD").trim_end_matches("_NEW")), 50);
}

#[test]
fn it_names_every_setter_of_the_rust_sockets() {
    let files = ["options", "socket", "tokio"];
    let code = files.map(|file| read(&format!("rds-client/src/{file}.rs"))).concat();
    let functions = code.split("pub fn ").skip(1).filter_map(|rest| words(rest).next());
    assert_listed(functions.filter(|name| name.starts_with("set_")), 9);
}
