//! The table of RDMA links, and the columns that `-v` and `-o` add to it.

use rds_client::control::{DetailedConnection, DetailedReport};
use rds_proto::transport::LinkInfo;

use crate::table::{Table, row};

/// An optional column: its name for `-o`, its heading, and its cell.
pub(super) type Field = (&'static str, &'static str, fn(&DetailedConnection) -> String);

/// Oracle's, in its order, so that a script finds each where it expects. Most count something
/// inside its kernel, and are empty here.
const FIELDS: &[Field] = &[
    ("cache_allocs", "Cache_allocs", empty),
    ("recv_alloc_ctr", "Recv_alloc_ctr", empty),
    ("recv_free_ctr", "Recv_free_ctr", empty),
    ("send_alloc_ctr", "Send_alloc_ctr", empty),
    ("send_free_ctr", "Send_free_ctr", empty),
    ("send_bytes", "Send_bytes(KiB)", |c| kibibytes(c.sent_bytes)),
    ("recv_bytes", "Recv_bytes(KiB)", |c| kibibytes(c.received_bytes)),
    ("r_read_bytes", "R_read_bytes(KiB)", empty),
    ("r_write_bytes", "R_write_bytes(KiB)", empty),
    ("tx_poll_ts", "Tx_poll_ts_ms", empty),
    ("rx_poll_ts", "Rx_poll_ts_ms", empty),
    ("tx_poll_cnt", "Tx_poll_cnt", empty),
    ("rx_poll_cnt", "Rx_poll_cnt", empty),
    ("scq_vector", "Scq_vector", empty),
    ("rcq_vector", "Rcq_vector", empty),
];

fn empty(_: &DetailedConnection) -> String {
    String::new()
}

fn kibibytes(bytes: u64) -> String {
    format!("{:.2}", bytes as f64 / 1024.0)
}

/// The columns for `-o`, or else for `-v`, and the names that match none. Names may be in either
/// case, with any punctuation between them.
pub(super) fn choose(names: Option<&str>, verbose: bool) -> (Vec<Field>, Vec<&str>) {
    let Some(names) = names else {
        return (if verbose { FIELDS.to_vec() } else { Vec::new() }, Vec::new());
    };
    let names = names.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|n| !n.is_empty());
    let is = |field: &Field, name: &str| name.eq_ignore_ascii_case(field.0);
    let chosen = FIELDS.iter().filter(|field| names.clone().any(|name| is(field, name)));
    let unknown = names.clone().filter(|name| !FIELDS.iter().any(|field| is(field, name)));
    (chosen.copied().collect(), unknown.collect())
}

pub(super) fn render(report: &DetailedReport, fields: &[Field]) -> String {
    let rows = report.connections.iter().filter_map(|c| {
        let Some(LinkInfo::Rdma(link)) = &c.link else { return None };
        let mut row = row![
            c.local,
            c.remote,
            c.tos,
            link.service_level,
            link.local_gid,
            link.remote_gid,
            link.local_qp,
            link.remote_qp,
        ];
        row.extend(fields.iter().map(|field| field.2(c)));
        Some(row)
    });
    let fixed = "<LocalAddr <RemoteAddr Tos SL <LocalDev <RemoteDev SrcQPNo DstQPNo";
    let headings: Vec<_> = [fixed].into_iter().chain(fields.iter().map(|field| field.1)).collect();
    Table::new("RDS IB Connections", &headings.join(" "), rows).to_string()
}

#[cfg(test)]
mod tests {
    use super::super::sample::{connection, report, words};
    use super::*;

    #[test]
    fn optional_columns_come_in_oracles_order_and_o_overrides_v() {
        let mut link = connection("10.0.0.1", "10.0.0.2");
        link.link = Some(LinkInfo::Rdma(Default::default()));
        (link.sent_bytes, link.received_bytes) = (1536, 2048);
        let (fields, unknown) = choose(Some("RECV_BYTES, nope,scq_vector send_bytes"), true);
        assert_eq!(unknown, ["nope"]);
        let table = words(&render(&report([link]), &fields));
        assert!(table[1].ends_with("DstQPNo Send_bytes(KiB) Recv_bytes(KiB) Scq_vector"));
        assert_eq!(table[2], "10.0.0.1 10.0.0.2 0 0 - - 0 0 1.50 2.00 -");
        assert_eq!([false, true].map(|verbose| choose(None, verbose).0.len()), [0, 15]);
    }
}
