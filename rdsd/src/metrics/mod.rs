//! Prometheus metrics: a view of the same [`DetailedReport`] that `rds-info` shows.

pub mod http;

use std::collections::BTreeMap;
use std::fmt;
use std::time::UNIX_EPOCH;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use rds_ipc::control::{
    ConnectionState, DetailedConnection, DetailedReport, PortState, Report, SocketReport,
};
use rds_proto::{DropReason, Reason};
use rds_text::escape;
use strum::IntoEnumIterator;

use crate::events::{Failures, Totals};

/// [`render_detailed`], with every detail at its default.
pub fn render(report: Report, totals: Totals) -> String {
    let exact = |counts: BTreeMap<DropReason, u64>| {
        counts.into_iter().map(|(reason, count)| (reason.into(), count)).collect()
    };
    let failures =
        Failures { drops: exact(totals.drops), failed_connects: exact(totals.failed_connects) };
    render_detailed(report.into(), failures)
}

/// The text of one scrape.
pub fn render_detailed(report: DetailedReport, failures: Failures) -> String {
    let mut registry = Registry::with_prefix("rdsd");
    registry.register_collector(Box::new(Snapshot { report, failures }));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).expect("a String takes any text");
    text
}

type Labels = Vec<(&'static str, String)>;
type Column<T> = (&'static str, MetricType, &'static str, fn(&T) -> Option<f64>);

#[rustfmt::skip]
const PER_CONNECTION: &[Column<DetailedConnection>] = &[
    ("connection_up", Gauge, "Whether the connection carries messages.", |c| flag(c.state == ConnectionState::Up)),
    ("connection_encrypted", Gauge, "Whether TLS protects it, while it has a link.", |c| c.link.as_ref().and(flag(c.details.tls.is_some()))),
    ("connection_paused", Gauge, "Whether reading is paused for an overrun port.", |c| flag(c.paused)),
    ("connection_congested_ports", Gauge, "The peer's congested ports.", |c| Some(c.congested_ports.into())),
    ("connection_queued_bytes", Gauge, "Bytes not yet acknowledged.", |c| amount(c.queued_bytes)),
    ("connection_waiting_bytes", Gauge, "Bytes that wait for room at the peer.", |c| amount(c.details.waiting_bytes)),
    ("connection_round_trip_seconds", Gauge, "The latest heartbeat's round trip.", |c| Some(c.round_trip_us? as f64 / 1e6)),
    ("connection_sent_messages", Counter, "Messages taken from sockets.", |c| amount(c.sent_messages)),
    ("connection_sent_bytes", Counter, "Payload taken from sockets.", |c| amount(c.sent_bytes)),
    ("connection_received_messages", Counter, "Messages received, without duplicates.", |c| amount(c.received_messages)),
    ("connection_received_bytes", Counter, "Payload received, without duplicates.", |c| amount(c.received_bytes)),
    ("connection_retransmitted_messages", Counter, "Messages written again after a drop.", |c| amount(c.retransmitted_messages)),
];

/// Sockets come and go too fast to have a series each, so these are summed.
#[rustfmt::skip]
const OVER_SOCKETS: &[Column<SocketReport>] = &[
    ("sockets", Gauge, "Open sockets.", |s| flag(!s.lingering)),
    ("sockets_lingering", Gauge, "Closed sockets with messages on their way.", |s| flag(s.lingering)),
    ("sockets_congested", Gauge, "Sockets whose senders are told to wait.", |s| flag(s.congested)),
    ("sockets_send_queued_bytes", Gauge, "Bytes sent and not acknowledged.", |s| amount(s.send_queued)),
    ("sockets_receive_queued_bytes", Gauge, "Bytes delivered and not read.", |s| amount(s.receive_queued)),
];

fn flag(set: bool) -> Option<f64> {
    Some(set.into())
}

fn amount(number: u64) -> Option<f64> {
    Some(number as f64)
}

fn unix_seconds(date: &str) -> Option<f64> {
    Some(humantime::parse_rfc3339(date).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
}

/// Path 0 has no label for that, so a connection's series stay the same when it gains paths.
fn labels_of(connection: &DetailedConnection) -> Labels {
    let path = connection.details.path;
    let mut labels = vec![
        ("local", connection.local.to_string()),
        ("remote", connection.remote.to_string()),
        ("tos", connection.tos.to_string()),
        ("transport", connection.transport.to_string()),
    ];
    labels.extend((path > 0).then(|| ("path", path.to_string())));
    labels
}

struct Output<'a>(DescriptorEncoder<'a>);

impl Output<'_> {
    fn family<L: AsRef<[(&'static str, String)]>>(
        &mut self,
        (name, kind, help): (&str, MetricType, &str),
        samples: impl IntoIterator<Item = (L, f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in samples {
            let labels = labels.as_ref();
            let mut sample = family.encode_family(&labels)?;
            match kind {
                Counter => sample.encode_counter::<NoLabelSet, _, u64>(&(value as u64), None)?,
                _ => sample.encode_gauge(&value)?,
            }
        }
        Ok(())
    }

    fn single(&mut self, about: (&str, MetricType, &str), value: Option<f64>) -> fmt::Result {
        self.family(about, value.map(|value| ([], value)))
    }

    /// Reasons that have not happened are 0, or `increase()` would miss the first of each.
    fn by_reason(&mut self, name: &str, help: &str, counts: &BTreeMap<Reason, u64>) -> fmt::Result {
        let sample = |reason: Reason| {
            ([("reason", reason.to_string())], counts.get(&reason).map_or(0.0, |&n| n as f64))
        };
        self.family((name, Counter, help), Reason::iter().map(sample))
    }
}

#[derive(Debug)]
struct Snapshot {
    report: DetailedReport,
    failures: Failures,
}

impl Collector for Snapshot {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let out = &mut Output(encoder);
        self.daemon(out)?;
        self.connections(out)?;
        self.bonding(out)?;
        OVER_SOCKETS.iter().try_for_each(|&(name, kind, help, value)| {
            let sum = self
                .report
                .sockets
                .iter()
                .filter_map(|socket| value(socket))
                .fold(0.0, |sum, n| sum + n);
            out.single((name, kind, help), Some(sum))
        })
    }
}

impl Snapshot {
    fn daemon(&self, out: &mut Output<'_>) -> fmt::Result {
        let DetailedReport { daemon, counters, listeners, .. } = &self.report;
        let version = [("version", daemon.version.clone())];
        out.family(("build_info", Gauge, "The daemon's release."), [(version, 1.0)])?;
        let started = unix_seconds(&daemon.started_at);
        out.single(("start_time_seconds", Gauge, "When the daemon started."), started)?;
        let expiries = daemon.details.tls.iter().flat_map(|tls| &tls.expires_at);
        let expiries =
            expiries.filter_map(|(file, at)| Some(([("file", file.clone())], unix_seconds(at)?)));
        let about = "When the certificate or its CA expires, or the revocation list is due.";
        out.family(("tls_expiry_timestamp_seconds", Gauge, about), expiries)?;
        let samples = listeners.iter().map(|listener| {
            let labels = [
                ("local", listener.address.to_string()),
                ("transport", listener.transport.to_string()),
            ];
            (labels, listener.waiting.is_none().into())
        });
        out.family(("listener_up", Gauge, "Whether the address takes connections."), samples)?;
        out.by_reason("drops", "Drops of connections that were up.", &self.failures.drops)?;
        out.by_reason(
            "failed_connects",
            "Failed attempts to connect.",
            &self.failures.failed_connects,
        )?;
        counters.iter().try_for_each(|(name, &value)| {
            out.single(
                (name, Counter, &format!("The counter {name} of rds-info -c.")),
                amount(value),
            )
        })
    }

    fn bonding(&self, out: &mut Output<'_>) -> fmt::Result {
        let (mut ports, mut addresses) = (Vec::new(), Vec::new());
        for group in &self.report.bonding {
            let name = ("group", escape(&group.name).into_owned());
            ports.extend(group.ports.iter().map(|port| {
                let labels = [name.clone(), ("port", escape(&port.interface).into_owned())];
                (labels, f64::from(port.state == PortState::Up))
            }));
            addresses.extend(group.addresses.iter().map(|bonded| {
                let labels = [name.clone(), ("local", bonded.address.to_string())];
                (labels, f64::from(matches!(&bonded.on[..], [on] if *on == bonded.home)))
            }));
        }
        out.family(("bonded_port_up", Gauge, "Whether the port can take addresses."), ports)?;
        out.family(("bonded_address_home", Gauge, "Whether it is on its home port."), addresses)
    }

    fn connections(&self, out: &mut Output<'_>) -> fmt::Result {
        let connections: Vec<_> =
            self.report.connections.iter().map(|c| (labels_of(c), c)).collect();
        for &(name, kind, help, value) in PER_CONNECTION {
            let samples = connections.iter().filter_map(|(labels, c)| Some((labels, value(c)?)));
            out.family((name, kind, help), samples)?;
        }
        let drops = connections.iter().flat_map(|(labels, connection)| {
            connection.drops.iter().map(|(reason, &count)| {
                ([labels, &[("reason", reason.clone())][..]].concat(), count as f64)
            })
        });
        out.family(("connection_drops", Counter, "Drops and failed attempts."), drops)
    }
}
