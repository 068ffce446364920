//! This host's certificate, and what protects each link.

use rds_client::control::{CertificateReport, ConnectionState, DetailedReport};

use crate::table::{Table, optional, row};

/// While TLS is off, the tables are shown only if they were `named`.
pub(super) fn render(report: &DetailedReport, named: bool) -> String {
    let own = report.daemon.details.tls.as_ref().map(|tls| &tls.certificate);
    if own.is_none() && !named {
        return String::new();
    }
    let up = report.connections.iter().filter(|c| c.state == ConnectionState::Up);
    let links = up.filter(|c| c.link.is_some()).map(|c| {
        let tls = c.details.tls.as_ref();
        let cipher = tls.map_or("plain", |tls| &tls.cipher);
        let mut row = row![c.local, c.remote, c.tos, c.details.path, cipher];
        row.extend(cells(tls.map(|tls| &tls.peer)));
        row
    });
    let certificate = "<Expires <Serial <Subject <Issuer";
    let own = Table::new("TLS Certificate", certificate, own.map(|own| cells(Some(own))));
    let headings = format!("<LocalAddr <RemoteAddr Tos P <Cipher {certificate}");
    format!("{own}\n{}", Table::new("TLS Links", &headings, links))
}

fn cells(certificate: Option<&CertificateReport>) -> Vec<String> {
    let fields = certificate.map(|c| [&c.expires_at, &c.serial, &c.subject, &c.issuer]);
    (0..4).map(|column| optional(fields.map(|fields| fields[column]))).collect()
}
