//! Words for whatever cannot go on. None of the text is escaped.

use rds_client::control::{DetailedConnection, DetailedReport};

/// What is wrong with the daemon as a whole.
pub(super) fn problem(report: &DetailedReport) -> Option<String> {
    report.daemon.details.problem.as_ref().map(|problem| format!("Problem: {problem}"))
}

/// What a connection waits for, or that it is dormant.
pub(super) fn note(connection: &DetailedConnection) -> Option<String> {
    obstacles(connection).or_else(|| connection.details.dormant.then(|| "dormant".into()))
}

/// A line for each stalled socket, then for each connection that waits.
pub(super) fn lines(report: &DetailedReport) -> impl Iterator<Item = String> {
    let sockets = report.sockets.iter().filter_map(|socket| {
        Some(format!("{} is stalled: {}", socket.bound?, socket.details.stalled.as_ref()?))
    });
    let connections =
        report.connections.iter().filter_map(|c| Some(format!("{}: {}", c.remote, obstacles(c)?)));
    sockets.chain(connections)
}

fn obstacles(connection: &DetailedConnection) -> Option<String> {
    let details = &connection.details;
    let paused = connection.paused.then(|| match details.paused_port {
        Some(port) => format!("paused for local port {port}"),
        // The first release does not say which.
        None => "paused".into(),
    });
    let waiting = (details.waiting_bytes > 0).then(|| {
        let ports: Vec<_> = details.waiting_ports.iter().map(u16::to_string).collect();
        let what = match &ports[..] {
            [] => "room".into(),
            [port] => format!("remote port {port}"),
            _ => format!("remote ports {}", ports.join(", ")),
        };
        format!("{} bytes wait for {what}", details.waiting_bytes)
    });
    [paused, waiting].into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
}
