//! What a frame is, in a few words, for a trace.

use crate::grants::{Ask, Frame};
use crate::wire::{DIAL_REQUEST, Extensions, Header, PING_PORT, flag};

/// The kind of a frame, such as `message` or `grant`, and what its extensions say.
///
/// It goes by the header alone, and reads the flags as two rdsd do.
pub fn summarize(header: &Header) -> (&'static str, Option<String>) {
    if header.is_bare() {
        return summarize_bare(header);
    }
    let kind = match () {
        () if header.is_map() => "map",
        () if header.is_probe() || header.is_probe_answer() => {
            let Extensions { rdsd, generation, .. } = Extensions::parse(&header.extensions);
            let generation = rdsd.map(|identity| identity.generation).or(generation);
            let kind = if rdsd.is_some() { "greeting" } else { "probe" };
            return (kind, generation.map(|number| format!("generation {number:#x}")));
        }
        () if header.is_bundle() => "bundle",
        () if header.has(flag::OPERATION) => "operation",
        () if header.has(flag::UNDELIVERED) => "undelivered",
        () if header.destination == PING_PORT => "ping",
        () if header.source == PING_PORT => "pong",
        () => "message",
    };
    (kind, None)
}

fn summarize_bare(header: &Header) -> (&'static str, Option<String>) {
    if let Some([lane, path]) = header.extension(DIAL_REQUEST) {
        return ("dial_request", Some(format!("tos {lane} path {path}")));
    }
    match Frame::read(header) {
        Some(Frame::Ask(port, Ask { need, wish })) => {
            ("ask", Some(format!("port {port} need {need} wish {wish}")))
        }
        Some(Frame::Grant(port, bytes)) => ("grant", Some(format!("port {port} bytes {bytes}"))),
        Some(Frame::Release(port)) => ("release", Some(format!("port {port}"))),
        None if header.has(flag::HEARTBEAT_PING) => ("heartbeat", None),
        None if header.has(flag::HEARTBEAT_PONG) => ("heartbeat_answer", None),
        None => ("ack", None),
    }
}
