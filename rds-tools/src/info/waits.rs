//! Words for whatever cannot go on. Only [`render`] escapes them.

use std::net::SocketAddr;

use rds_client::Reason;
use rds_client::control::{
    ConnectionPaths, ConnectionState, DetailedConnection, DetailedReport, DetailedSocket,
    SocketWait, WaitCause,
};

use super::label;
use crate::text;

/// What is wrong with the daemon as a whole.
pub(super) fn problem(report: &DetailedReport) -> Option<String> {
    report.daemon.details.problem.as_ref().map(|problem| format!("Problem: {problem}"))
}

/// What a connection's paths wait for, and which are down while others are up; or else that it is
/// dormant.
pub(super) fn note(connection: &ConnectionPaths<'_>) -> Option<String> {
    let (paths, is_up) = (connection.paths(), connection.state() == ConnectionState::Up);
    let notes = paths.iter().filter_map(|path| {
        let is_missed = is_up && path.state != ConnectionState::Up && !path.details.dormant;
        let note = is_missed.then(|| "down".into()).or_else(|| obstacles(path))?;
        Some(if paths.len() > 1 { format!("path {}: {note}", path.details.path) } else { note })
    });
    let dormant = paths.iter().all(|path| path.details.dormant).then(|| "dormant".into());
    notes.reduce(|first, second| format!("{first}; {second}")).or(dormant)
}

/// A line for each stalled socket, for each thing that a socket waits for, and for each path that waits.
pub(super) fn lines(report: &DetailedReport) -> impl Iterator<Item = String> {
    let sockets = report.sockets.iter().filter_map(|socket| {
        Some(format!("{} is stalled: {}", socket.bound?, socket.details.stalled.as_ref()?))
    });
    let senders = report.sockets.iter().flat_map(move |socket| {
        socket.details.waits.iter().filter_map(move |wait| {
            let (waited, cause) = (text::span_ms(wait.waited_ms), cause(report, wait));
            let since = text::clock(&wait.since);
            Some(format!(
                "{} ({}) for {waited}, since {since}: {cause}",
                socket.bound?,
                owner(socket)
            ))
        })
    });
    let has_paths = label::has_paths(report);
    let connections = report.connections.iter().filter_map(move |c| {
        obstacles(c).map(|obstacles| format!("{}: {obstacles}", label::row(c, has_paths)))
    });
    sockets.chain(senders).chain(connections)
}

fn owner(socket: &DetailedSocket) -> String {
    format!("{}, pid {}", socket.comm, socket.pid)
}

fn cause(report: &DetailedReport, wait: &SocketWait) -> String {
    let port = wait.address.zip(wait.port).map(SocketAddr::from);
    match (wait.cause, wait.address, port) {
        (WaitCause::CongestedPort, _, Some(port)) => {
            let reader = report.sockets.iter().find(|s| s.bound == Some(port) && !s.lingering);
            let reader = reader.map(|reader| format!(" ({})", owner(reader))).unwrap_or_default();
            let doubt = if wait.guessed { "perhaps " } else { "" };
            format!("{doubt}{port} is congested, as its reader{reader} is behind")
        }
        (WaitCause::RoomAtPort, _, Some(port)) => {
            format!("the send buffer is full, as {port} grants no room")
        }
        (WaitCause::PeerDown, Some(peer), _) => {
            format!("the send buffer is full, as the connection to {peer} is down")
        }
        (WaitCause::PeerSlow, Some(peer), _) => {
            format!("the send buffer is full, as {peer} has yet to acknowledge it")
        }
        (WaitCause::SocketTotal, ..) => "it is at its limit over all destinations".into(),
        _ => "a cause that is newer than this command".into(),
    }
}

/// The [`lines`] under a heading, or nothing if there are none.
pub(super) fn render(report: &DetailedReport) -> String {
    let has_black_hole = report.connections.iter().any(|c| c.details.mtu_black_hole);
    let advice = has_black_hole.then(|| format!("Advice: {}", Reason::TcpMtuBlackHole.advice()));
    let text: String =
        lines(report).chain(advice).map(|line| format!("{}\n", rds_text::escape(&line))).collect();
    if text.is_empty() { text } else { format!("Waiting:\n{text}") }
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
    let hole = Reason::TcpMtuBlackHole;
    let hole = details.mtu_black_hole.then(|| format!("{hole}: {}", hole.text()));
    [hole, paused, waiting]
        .into_iter()
        .flatten()
        .reduce(|first, second| format!("{first}; {second}"))
}
