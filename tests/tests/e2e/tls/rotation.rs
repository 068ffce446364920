//! New files for a running daemon, and old ones that run out.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use rds_tests::certificates::{Authority, Identity};
use rds_tests::{Daemon, Process, Traffic, address, address_pair, run};

use super::{configure, reload, try_reload, wait_for_reason, wait_until_up};
use crate::hardening::support::wait_for_log;
use crate::metrics::{scrape, value};

const DAY: i64 = 24 * 60 * 60;

fn patient() -> rds_tests::DaemonBuilder {
    Daemon::builder().set("heartbeat.timeout", "1h")
}

#[test]
fn a_bad_file_is_refused_with_its_cause_and_the_old_one_stays() {
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    let good = authority.issue(&[lower]);
    let (host, peer) = (good.start(patient().listen(lower)), authority.start(patient(), higher));
    let stream = Traffic::start(&host, &peer);
    let serial = || wait_until_up(&peer, &host, true).details.tls.unwrap().peer.serial;
    let first = serial();

    let other = authority.issue(&[lower]);
    let with = |change: &dyn Fn(&mut Identity)| {
        let mut identity = good.clone();
        change(&mut identity);
        identity
    };
    let locked = good.key.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    fs::write(host.folder().join("foreign.crl"), Authority::new("ours").revoke(&[])).unwrap();
    for (identity, more, wanted) in [
        (with(&|i| i.certificate.clear()), "", "host.pem: it has no line -----BEGIN CERTIFICATE"),
        (with(&|i| i.certificate.truncate(200)), "", "host.pem: it is cut short or damaged"),
        (with(&|i| i.key = other.key.clone()), "", "host.key: it is not the key of certificate"),
        (with(&|i| i.key = locked.clone()), "", "host.key: the key has a passphrase"),
        (with(&|i| i.key += &other.key), "", "host.key: it has several keys"),
        (with(&|i| i.trusted = i.key.clone()), "", "ca.pem: it has no line"),
        (with(&|i| i.trusted = i.certificate.clone()), "", "is not a CA's"),
        (authority.issue_for(&[lower], -7200, -3600), "", "expired at"),
        (authority.issue_for(&[lower], 3600, 7200), "", "is not valid before"),
        (authority.issue(&[higher]), "", &format!("is not for {lower} but for {higher}")),
        (other.clone(), "crl = 'absent'", "absent: No such file"),
        (other.clone(), "crl = '.'", "it is not a file"),
        (other.clone(), "crl = 'foreign.crl'", "is not signed by a trusted CA"),
    ] {
        identity.install(host.folder());
        configure(&host, more);
        let refusal = try_reload(&host);
        assert!(
            !refusal.status.success() && refusal.stderr.contains(wanted),
            "{wanted}: {refusal}"
        );
    }
    let refusal = Process::spawn(host.tool("rds-ctl").args(["set", "tls.ca="])).wait();
    assert!(refusal.stderr.contains("TLS also needs tls.ca"), "{refusal}");
    // Other keys can be set without the files being read.
    run(host.tool("rds-ctl").args(["set", "socket.linger=1s"]));
    assert!(wait_until_up(&host, &peer, true).history.iter().all(|record| !record.was_up));
    host.reset(higher);
    stream.flows();
    assert_eq!(serial(), first);

    other.install(host.folder());
    configure(&host, "");
    let changed = reload(&host);
    assert!(
        changed.contains("tls.certificate")
            && changed.contains("tls.key")
            && !changed.contains("tls.ca ")
    );
    rds_tests::wait_until("the new certificate", || serial() != first);
    assert!(!reload(&host).contains("tls."));
    stream.finish();
}

#[test]
fn files_as_people_save_them_are_the_same_as_clean_ones() {
    let (authority, ip) = (Authority::new("ours"), address());
    let clean = authority.issue(&[ip]).trusting(&[&Authority::new("other"), &authority]);
    let host = clean.start(Daemon::builder().listen(ip));
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    type Saving<'a> = &'a dyn Fn(&str) -> Vec<u8>;
    let savings: [Saving<'_>; 5] = [
        &|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        &utf16,
        &|text| text.lines().map(|line| format!("    {line} \n\n")).collect::<String>().into(),
        &|text| text.replace("-----\n-----", "----------").trim_end().into(),
        &|text| [b"subject=caf\xe9\n", text.as_bytes(), b"# the end"].concat(),
    ];
    for save in savings {
        for (name, text) in
            [("host.pem", &clean.certificate), ("host.key", &clean.key), ("ca.pem", &clean.trusted)]
        {
            fs::write(host.folder().join(name), save(text)).unwrap();
        }
        assert_eq!(reload(&host).trim(), "nothing changed");
    }
}

#[test]
fn setting_a_file_to_the_path_that_it_has_reads_it_again() {
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    let other = authority.issue(&[higher]);
    let host = authority.start(Daemon::builder(), lower);
    let peer = other.start(Daemon::builder().listen(higher));
    host.bind(0).send_to(b"", (higher, 0)).unwrap();
    let path = host.folder().join("crl.pem");
    for revoked in [&[][..], &[&other]] {
        wait_until_up(&host, &peer, true);
        fs::write(&path, authority.revoke(revoked)).unwrap();
        let changed = host.control().set(&[format!("tls.crl={}", path.display())]).unwrap();
        assert_eq!(Vec::from_iter(changed.keys()), ["tls.crl"]);
    }
    assert!(wait_for_reason(&host, "tls_revoked").was_up);
}

#[test]
fn a_peer_is_dropped_when_it_is_revoked_or_its_ca_is_removed_and_loses_nothing() {
    let (ours, theirs, (lower, higher)) =
        (Authority::new("ours"), Authority::new("theirs"), address_pair());
    let (own, other) = (ours.issue(&[lower]), theirs.issue(&[higher]).trusting(&[&ours]));
    let both = own.clone().trusting(&[&ours, &theirs]);
    let (host, peer) = (both.start(patient().listen(lower)), other.start(patient().listen(higher)));
    fs::write(host.folder().join("crl.pem"), theirs.revoke(&[&other])).unwrap();
    let stream = Traffic::start(&peer, &host);
    for (identity, more, reason) in
        [(&both, "crl = 'crl.pem'", "tls_revoked"), (&own, "", "tls_unknown_issuer")]
    {
        stream.flows();
        identity.install(host.folder());
        configure(&host, more);
        reload(&host);
        assert!(wait_for_reason(&host, reason).was_up);
        wait_for_reason(&peer, reason);
        both.install(host.folder());
        configure(&host, "");
        reload(&host);
    }
    stream.finish();
}

#[test]
fn a_peer_is_dropped_when_its_certificate_expires() {
    let (authority, (lower, higher)) = (Authority::new("ours"), address_pair());
    let host = authority.start(patient(), lower);
    let peer = authority.start(patient(), higher);
    let stream = Traffic::start(&peer, &host);
    wait_until_up(&host, &peer, true);
    // On a busy machine the certificate can run out before it is used.
    for seconds in [2, 4, 8, 16, 32] {
        authority.issue_for(&[higher], -3600, seconds).install(peer.folder());
        try_reload(&peer);
        let is_dropped = |seconds| {
            std::thread::sleep(std::time::Duration::from_secs(seconds));
            let history = super::connections(&host).remove(0).base.history;
            history.iter().any(|drop| drop.was_up && drop.reason == "tls_expired")
        };
        if (0..seconds + 3).any(|_| is_dropped(1)) {
            authority.issue(&[higher]).install(peer.folder());
            reload(&peer);
            stream.finish();
            return;
        }
    }
    panic!("the connection outlived the certificate");
}

#[test]
fn expiry_is_a_metric_and_a_warning() {
    let (authority, ip) = (Authority::new("ours"), address());
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let (before, identity, after) = (now(), authority.issue_for(&[ip], -DAY, 3 * DAY), now());
    let host = identity
        .start(Daemon::builder().listen(ip).set("metrics.listen", format_args!("{ip}:9385")));
    let expiry = value(&scrape(ip), r#"rdsd_tls_expiry_timestamp_seconds{file="certificate"}"#);
    assert!((before..=after).contains(&(expiry - 3 * DAY as u64)), "{expiry}");
    wait_for_log(&host, "tls.certificate expires at");
    let checked = Process::spawn(host.command_line().arg("--check-config")).wait();
    assert!(
        checked.status.success() && checked.stderr.contains("tls.certificate expires at"),
        "{checked}"
    );
}

#[test]
fn a_bad_file_or_half_a_section_stops_a_start() {
    let daemon = Daemon::builder().stopped();
    for (text, wanted) in [
        ("[tls]\nkey = 'host.key'", "TLS also needs tls.certificate and tls.ca"),
        (rds_tests::certificates::TLS_SECTION, "host.pem: No such file"),
    ] {
        fs::write(daemon.config_path(), text).unwrap();
        for flags in [&[][..], &["--check-config"]] {
            let end = Process::spawn(daemon.command_line().args(flags)).wait();
            assert!(end.status.code() == Some(2) && end.stderr.contains(wanted), "{end}");
        }
    }
}
