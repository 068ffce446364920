//! Drops: their history, their sums, and what to do about them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use rds_client::Reason;
use rds_client::control::{DetailedReport, DropRecord, FailedPeer};
use serde_json::json;
use strum::IntoEnumIterator;

use super::label;
use crate::table::{Table, optional, row};
use crate::{output, text};

/// What to check for the reason of this name.
pub(crate) fn advice(reason: &str) -> &'static str {
    reason.parse().map_or("This reason is newer than this command.", Reason::advice)
}

/// The reason with its detail. It is not escaped.
pub(crate) fn cause(drop: &DropRecord) -> String {
    with_detail(&drop.reason, &drop.detail)
}

pub(super) fn with_detail(reason: &str, detail: &str) -> String {
    if detail.is_empty() { reason.into() } else { format!("{reason} ({detail})") }
}

/// A drop, and whose it is. A listener's own failure has no peer.
pub(super) struct Entry<'a> {
    pub local: IpAddr,
    pub remote: Option<IpAddr>,
    pub tos: u8,
    /// Only in a report that [`label::has_paths`].
    pub path: Option<u8>,
    pub drop: &'a DropRecord,
}

impl Entry<'_> {
    /// Its peer, lane and path.
    pub fn peer(&self) -> Option<String> {
        Some(label::peer(self.remote?, self.tos, self.path))
    }
}

/// Leaves each listener only the failures that no row of `failed_peers` has, so that the tables show
/// none twice.
pub(super) fn count_once(report: &mut DetailedReport) {
    for listener in &mut report.listeners {
        let rows = report.failed_peers.iter().filter(|row| row.local == listener.address);
        for FailedPeer { failure, .. } in rows {
            let count = listener.failures.entry(failure.reason.clone()).or_default();
            *count = count.saturating_sub(failure.count.into());
            listener.last_failure.take_if(|last| last.at == failure.at);
        }
        listener.failures.retain(|_, count| *count > 0);
    }
}

/// Every drop that the daemon remembers, oldest first.
pub(super) fn entries(report: &DetailedReport) -> Vec<Entry<'_>> {
    let has_paths = label::has_paths(report);
    let of_connections = report.connections.iter().flat_map(|c| {
        c.history.iter().map(|drop| Entry {
            local: c.local,
            remote: Some(c.remote),
            tos: c.tos,
            path: has_paths.then_some(c.details.path),
            drop,
        })
    });
    let of_peers =
        report.failed_peers.iter().map(|FailedPeer { local, remote, failure, .. }| Entry {
            local: *local,
            remote: Some(*remote),
            tos: 0,
            path: None,
            drop: failure,
        });
    let of_listeners = report.listeners.iter().filter_map(|listener| {
        let drop = listener.last_failure.as_ref()?;
        Some(Entry { local: listener.address, remote: None, tos: 0, path: None, drop })
    });
    let mut entries: Vec<_> = of_connections.chain(of_peers).chain(of_listeners).collect();
    entries.sort_by_key(|entry| &entry.drop.at);
    entries
}

pub(super) fn history(report: &DetailedReport) -> String {
    let has_paths = label::has_paths(report);
    let rows = entries(report).into_iter().map(|Entry { local, remote, tos, path, drop }| {
        let what = if drop.was_up { "drop" } else { "attempt" };
        let down = optional(drop.down_ms.map(text::span_ms));
        let mut row = row![drop.at, local, optional(remote), tos];
        row.extend(has_paths.then(|| optional(path)));
        row.extend(row![what, drop.count, down, drop.reason, drop.detail]);
        row
    });
    let path = if has_paths { " P" } else { "" };
    let headings = format!("<At <LocalAddr <RemoteAddr Tos{path} <What Times Down <Reason <Detail");
    Table::new("Drop History", &headings, rows).to_string()
}

pub(super) fn summary(report: &DetailedReport) -> String {
    let of_connections = report.connections.iter().map(|c| (Some(c.remote), &c.drops));
    let of_listeners = report.listeners.iter().map(|listener| (None, &listener.failures));
    let mut sums = BTreeMap::<_, u64>::new();
    for (peer, counts) in of_connections.chain(of_listeners) {
        for (reason, count) in counts {
            *sums.entry((reason, peer)).or_default() += count;
        }
    }
    for FailedPeer { remote, failure, .. } in &report.failed_peers {
        *sums.entry((&failure.reason, Some(*remote))).or_default() += u64::from(failure.count);
    }
    let entries = entries(report);
    let latest: BTreeMap<_, _> =
        entries.iter().map(|entry| ((&entry.drop.reason, entry.remote), &entry.drop.at)).collect();
    let rows = sums.iter().map(|(key @ (reason, peer), sum)| {
        row![reason, optional(*peer), sum, optional(latest.get(key))]
    });
    let mut text = Table::new("Drops", "<Reason <RemoteAddr Count <Latest", rows).to_string();
    if let Some(entry @ Entry { local, drop, .. }) = entries.last() {
        let whose = entry.peer().map_or(format!("on {local}"), |peer| format!("{local} -> {peer}"));
        let latest = format!("Latest: {whose}, {}", cause(drop));
        text += &format!("\n{}\nAdvice: {}\n", rds_text::escape(&latest), advice(&drop.reason));
    }
    text
}

/// `--reasons`.
pub(super) fn print_reasons(json: bool) -> Result<()> {
    if json {
        let list = Reason::iter().map(|reason| {
            json!({
                "code": reason.code(),
                "name": reason.name(),
                "group": reason.group(),
                "text": reason.text(),
                "advice": reason.advice(),
            })
        });
        return output::json(&list.collect::<Vec<_>>());
    }
    let entry = |r: Reason| format!("{:3} {r}: {}\n    {}\n", r.code(), r.text(), r.advice());
    output::print(&Reason::iter().map(entry).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::super::sample::{add_drop, connection, multipath, report, words};
    use super::*;

    #[test]
    fn the_history_names_each_drops_path_and_the_sums_span_paths() {
        let wanted = [
            "At LocalAddr RemoteAddr Tos P What Times Down Reason Detail",
            "2030-01-02T03:04:01.000Z 10.0.0.1 10.0.0.2 0 1 drop 1 12ms user_reset -",
            "2030-01-02T03:04:02.000Z 10.0.0.1 10.0.0.2 0 2 drop 1 12ms user_reset -",
        ];
        assert_eq!(words(&history(&multipath()))[1..], wanted);
        let wanted = [
            "user_reset 10.0.0.2 2 2030-01-02T03:04:02.000Z",
            "",
            "Latest: 10.0.0.1 -> 10.0.0.2 path 2, user_reset",
        ];
        assert_eq!(words(&summary(&multipath()))[2..5], wanted);
        assert!(words(&history(&report([])))[1].contains("Tos What"));
    }

    #[test]
    fn sums_span_local_addresses_and_the_advice_is_for_the_latest() {
        let mut all =
            [("10.0.0.1", "10.0.0.9"), ("10.0.0.2", "10.0.0.9"), ("10.0.0.1", "10.0.0.8")]
                .map(|(local, remote)| connection(local, remote));
        add_drop(&mut all[0], "user_reset", "", 1);
        add_drop(&mut all[0], "hb_timeout", "\x1b[2J", 9);
        add_drop(&mut all[1], "user_reset", "", 2);
        add_drop(&mut all[2], "user_reset", "", 3);
        let wanted = format!(
            "Drops:\n\
             Reason      RemoteAddr  Count  Latest\n\
             hb_timeout  10.0.0.9        1  2030-01-02T03:04:09.000Z\n\
             user_reset  10.0.0.8        1  2030-01-02T03:04:03.000Z\n\
             user_reset  10.0.0.9        2  2030-01-02T03:04:02.000Z\n\n\
             Latest: 10.0.0.1 -> 10.0.0.9, hb_timeout (\\u{{1b}}[2J)\n\
             Advice: {}\n",
            Reason::HbTimeout.advice()
        );
        assert_eq!(summary(&report(all)), wanted);
    }
}
