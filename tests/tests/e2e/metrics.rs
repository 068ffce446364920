//! The metrics and the example alert rules, as Prometheus's own tool judges them.

use std::fs;
use std::net::IpAddr;
use std::process::Command;

use rds_tests::{Daemon, Traffic, address, run, sh, skip, source};

const RULES: &str = "packaging/alerts.yml";

fn has_promtool() -> bool {
    let found = Command::new("promtool").arg("--version").output().is_ok();
    if !found {
        skip("needs promtool, from the package prometheus");
    }
    found
}

pub(crate) fn scrape(at: IpAddr) -> String {
    run(Command::new("curl").args(["-sSf", "--noproxy", "*", &format!("http://{at}:9385/metrics")]))
}

#[track_caller]
pub(crate) fn value(scrape: &str, series: &str) -> u64 {
    let found = scrape.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    found.unwrap_or_else(|| panic!("no {series} in {scrape}")).parse::<f64>().unwrap() as u64
}

#[test]
fn a_scrape_counts_what_happened_and_has_all_that_the_rules_use() {
    if !has_promtool() {
        return;
    }
    let (here, patient) = (address(), || Daemon::builder().set("heartbeat.timeout", "1h"));
    let a = patient().listen(here).set("metrics.listen", format_args!("{here}:9385")).start();
    let b = patient().start();
    let resets = r#"rdsd_drops_total{reason="user_reset"}"#;
    assert_eq!(value(&scrape(here), resets), 0);

    let stream = Traffic::start(&a, &b);
    stream.flows();
    a.reset(b.address());
    let sent = stream.finish() + 1;
    let text = scrape(here);
    let labels = format!(r#"local="{here}",remote="{}",tos="0",transport="tcp""#, b.address());
    for (series, wanted) in [
        (resets.to_owned(), 1),
        (format!(r#"rdsd_connection_drops_total{{{labels},reason="user_reset"}}"#), 1),
        (format!("rdsd_connection_up{{{labels}}}"), 1),
        (format!("rdsd_connection_waiting_bytes{{{labels}}}"), 0),
        (format!("rdsd_connection_sent_messages_total{{{labels}}}"), sent),
        ("rdsd_send_messages_total".to_owned(), sent),
    ] {
        assert_eq!(value(&text, &series), wanted, "{series}");
    }

    let saved = a.folder().join("scrape");
    fs::write(&saved, &text).unwrap();
    sh(&format!("promtool check metrics <{}", saved.display()));
    let rules = fs::read_to_string(source(RULES)).unwrap();
    let words = rules.split(|c: char| !c.is_alphanumeric() && c != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("rdsd_")).collect();
    assert!(names.len() >= 5, "the rules use only {names:?}");
    for name in names {
        assert!(text.contains(&format!("# TYPE {name} ")), "the rules use {name}, which is absent");
    }
}

#[test]
fn the_rules_fire_for_trouble_and_not_for_routine() {
    if has_promtool() {
        run(Command::new("promtool").args(["check", "rules"]).arg(source(RULES)));
        run(Command::new("promtool").args(["test", "rules"]).arg(source("tests/alerts-test.yml")));
    }
}
