//! The sockets that take part in RDMA operations.

use rds_client::control::DetailedReport;

use crate::table::{Table, row};

/// While no socket does, the table is shown only if it was `named`.
pub(super) fn render(report: &DetailedReport, named: bool) -> String {
    let rows = report.sockets.iter().filter_map(|socket| {
        let (bound, rdma) = (socket.bound?, socket.details.rdma.as_ref()?);
        let note = if rdma.unresponsive { " (does not answer)" } else { "" };
        Some(row![
            bound.ip(),
            bound.port(),
            rdma.regions,
            rdma.region_bytes,
            rdma.bounce_regions,
            rdma.in_flight,
            rdma.waiting,
            socket.pid,
            format!("{}{note}", socket.comm),
        ])
    });
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() && !named {
        return String::new();
    }
    let headings = "<BoundAddr BPort Regions Bytes Bounced InFlight Waiting Pid <Comm";
    Table::new("RDMA Regions", headings, rows).to_string()
}
