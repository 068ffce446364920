//! Clients of the Unix socket, served by the daemon's own tasks.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use rds_ipc::control::{self, Event, Frame, MAX_REQUEST, RefusalCode, Reply, Request};
use rds_ipc::shm::LAYOUT;
use rdsd::cli::Cli;
use rdsd::config::{Config, KEYS};
use rdsd::control::Services;
use rdsd::live::Live;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio::task::{LocalSet, spawn_local, yield_now};

use crate::application::destination;
use crate::observer::payload;
use crate::rig::{LOCAL, PORTS, Rig};
use crate::{Counters, MAX_MOVES, literal, long_size, peer, size, stream};

const MAX_CLIENTS: usize = 4;
/// The send buffer of a resumable socket, which one message can fill.
const RESUMABLE_BUFFER: usize = 4096;
/// Enough turns for the longest frame to go to the daemon and come back.
const LONG_TURNS: usize = 40;

struct Client {
    stream: UnixStream,
    /// What it has written since the last whole frame, and likewise read.
    written: Vec<u8>,
    read: Vec<u8>,
    /// What the socket has had no room for.
    unsent: Vec<u8>,
    /// The address that the daemon last said it has bound.
    bound: Option<SocketAddr>,
}

/// Requests, datagrams, descriptors and garbage on several connections at once.
pub fn control(data: &[u8]) -> Counters {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let (runtime, mut rig) = (runtime.expect("a runtime can be made"), Rig::new());
    let (script, tasks) = (&mut Unstructured::new(data), LocalSet::new());
    tasks.block_on(&runtime, async {
        let (engine, hub) = (rig.engine.clone(), rig.hub.clone());
        let live = Live::start(Cli::default(), engine.clone(), hub.clone()).expect("no metrics");
        let listener = UnixListener::bind(rig.socket()).expect("the folder is new");
        spawn_local(rdsd::control::serve(listener, Services { engine, hub, live: Rc::new(live) }));
        let (mut clients, mut descriptors) = (Vec::new(), Vec::new());
        for _ in 0..MAX_MOVES / 2 {
            if script.is_empty() || act(&mut rig, &mut clients, &mut descriptors, script).is_err() {
                break;
            }
            // Sometimes the next move comes in the middle of a long frame.
            for _ in 0..*script.choose(&[LONG_TURNS, LONG_TURNS, 1]).unwrap_or(&1) {
                serve(&rig).await;
                if !move_long_frames(&rig, &mut clients, &mut descriptors) {
                    break;
                }
            }
        }
        clients.iter_mut().for_each(|client| drop(client.read(&rig, &mut descriptors)));
        drop((clients, descriptors));
        serve(&rig).await;
        rig.restore_limits();
        let mut last = Client::new(&rig);
        last.write(&json(&Request::Get { key: None }), None);
        for _ in 0..1000 {
            serve(&rig).await;
            if let Some(reply) = last.read(&rig, &mut Vec::new()) {
                return assert!(matches!(reply, Reply::Values { .. }), "{reply:?}");
            }
        }
        panic!("a new client gets no answer");
    });
    drop((tasks, runtime));
    rig.finish()
}

async fn serve(rig: &Rig) {
    for _ in 0..2 {
        yield_now().await;
        yield_now().await;
        rig.pass(Duration::ZERO);
    }
}

/// Whether some client is in the middle of a frame that is too long for its socket, and got on.
fn move_long_frames(rig: &Rig, clients: &mut [Client], descriptors: &mut Vec<OwnedFd>) -> bool {
    let mut moved = false;
    for (index, client) in clients.iter_mut().enumerate() {
        let before = (client.unsent.len(), client.read.len());
        client.flush(None);
        if reads(index) {
            client.read(rig, descriptors);
        }
        moved |= before != (client.unsent.len(), client.read.len());
    }
    moved
}

/// Some clients never read.
fn reads(index: usize) -> bool {
    index != MAX_CLIENTS - 1
}

fn json(request: &Request) -> Vec<u8> {
    let mut bytes = Vec::new();
    Frame::encode_json(request, &mut bytes);
    bytes
}

impl Client {
    fn new(rig: &Rig) -> Self {
        let stream = UnixStream::connect(rig.socket()).expect("the daemon listens");
        stream.set_nonblocking(true).expect("it is a socket");
        Self { stream, written: Vec::new(), read: Vec::new(), unsent: Vec::new(), bound: None }
    }

    /// Writes as much as fits and keeps the rest for later, unless that would make the daemon open a real port.
    fn write(&mut self, bytes: &[u8], attached: Option<&OwnedFd>) {
        let all = [&self.written, bytes].concat();
        if frames(&all).any(|(frame, _)| opens_a_port(frame)) {
            return;
        }
        let whole: usize = frames(&all).map(|(_, size)| size).sum();
        self.written = all[whole..].to_vec();
        self.unsent.extend(bytes);
        self.flush(attached);
    }

    fn flush(&mut self, attached: Option<&OwnedFd>) {
        if !self.unsent.is_empty() {
            let (socket, attached) = (self.stream.as_fd(), attached.map(AsFd::as_fd));
            let sent = control::send_with_descriptors(socket, &self.unsent, attached.as_slice());
            self.unsent.drain(..sent.unwrap_or(0));
        }
    }

    /// Checks that all it is sent is well formed, and returns the last reply.
    fn read(&mut self, rig: &Rig, descriptors: &mut Vec<OwnedFd>) -> Option<Reply> {
        let mut space = [0; 16 << 10];
        let mut receive = |into: &mut [u8]| -> io::Result<usize> {
            let mut attached = Vec::new();
            let count = control::receive_with_descriptors(self.stream.as_fd(), into, &mut attached);
            descriptors.extend(attached.into_iter().take(1));
            count
        };
        while let Ok(count @ 1..) = receive(&mut space) {
            self.read.extend(&space[..count]);
        }
        let (mut reply, observer) = (None, &mut rig.network.borrow_mut().observer);
        while let Some((frame, size)) = Frame::parse(&self.read, usize::MAX).expect("a bad frame") {
            match frame {
                Frame::Datagram { payload, .. } => observer.check("plain_client", payload),
                Frame::Json(body) => {
                    reply = serde_json::from_slice(body).ok();
                    match &reply {
                        Some(Reply::Bound { address }) => self.bound = Some(*address),
                        Some(Reply::Refused(refusal)) if refusal.code == RefusalCode::TooLarge => {
                            observer.note("client_sent_too_much");
                        }
                        Some(_) => {}
                        None => {
                            let other: Value = serde_json::from_slice(body).expect("bad JSON");
                            match other["reply"].as_str() {
                                Some("blocked") => observer.note("plain_client_blocked"),
                                Some("flushed") => observer.note("plain_client_flushed"),
                                Some("unblocked") => {}
                                _ => assert!(serde_json::from_value::<Event>(other).is_ok()),
                            }
                        }
                    }
                }
            }
            self.read.drain(..size);
        }
        reply
    }
}

fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Frame<'_>, usize)> {
    std::iter::from_fn(move || {
        let (frame, size) = Frame::parse(bytes, MAX_REQUEST).ok()??;
        bytes = &bytes[size..];
        Some((frame, size))
    })
}

/// Transports are scripted and bonding is not started, which leaves only the metrics server.
fn opens_a_port(frame: Frame<'_>) -> bool {
    let Frame::Json(body) = frame else { return false };
    let Ok(Request::Set { assignments }) = serde_json::from_slice(body) else { return false };
    let mut config = Config::default();
    assignments.iter().any(|text| config.assign(text).is_ok() && config.metrics.listen.is_some())
}

fn act(
    rig: &mut Rig,
    clients: &mut Vec<Client>,
    descriptors: &mut Vec<OwnedFd>,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let choice = script.int_in_range(0..=35)?;
    if clients.is_empty() || (choice == 0 && clients.len() < MAX_CLIENTS) {
        clients.push(Client::new(rig));
    }
    let index = script.choose_index(clients.len())?;
    let (client, mut bytes) = (&mut clients[index], Vec::new());
    match choice {
        0 => return Ok(()),
        1 => drop(clients.remove(index)),
        2 => drop(client.stream.shutdown(*script.choose(&[Shutdown::Read, Shutdown::Write])?)),
        3 | 4 => return peer::act(rig, script),
        5 => return rig.act(script),
        6 => {
            rig.garble();
            bytes.extend(literal(script)?);
        }
        7 => Frame::Json(literal(script)?).encode(&mut bytes),
        8..=11 => {
            let peer = match script.ratio(1, 8)? {
                true => (script.arbitrary::<[u8; 16]>()?, script.arbitrary()?).into(),
                false => destination(script)?,
            };
            let payload = payload(size(script)?);
            Frame::Datagram { peer, wait: script.arbitrary()?, payload }.encode(&mut bytes);
        }
        12..=19 => bytes = json(&request(script)?),
        20..=23 => return stream::act(rig, script),
        30..=35 => {
            let request = resumable_request(client.bound.is_some(), script)?;
            if request["op"] == "resume" {
                client.read(rig, descriptors);
                *client = Client::new(rig);
            }
            Frame::encode_json(&request, &mut bytes);
            if script.arbitrary()? {
                let (peer, payload) = (destination(script)?, payload(RESUMABLE_BUFFER));
                Frame::Datagram { peer, wait: true, payload }.encode(&mut bytes);
            }
        }
        _ => {
            let payload = payload(rig.spend(long_size(script)?));
            let peer = match client.bound {
                Some(own) if script.arbitrary()? => own,
                Some(_) => destination(script)?,
                None => {
                    let bind = (script.choose(&LOCAL)?.0, script.int_in_range(2..=9)?).into();
                    let (send_buffer, report_undelivered) = (Some(2 << 20), false);
                    let receive_buffer = *script.choose(&[None, send_buffer])?;
                    let plain =
                        Request::Plain { bind, send_buffer, receive_buffer, report_undelivered };
                    (*client, bytes) = (Client::new(rig), json(&plain));
                    bind
                }
            };
            Frame::Datagram { peer, wait: script.arbitrary()?, payload }.encode(&mut bytes);
        }
    }
    if !bytes.is_empty() {
        if script.ratio(1, 8)? {
            rig.garble();
            let at = script.choose_index(bytes.len().min(256))?;
            bytes[at] = script.arbitrary()?;
        }
        let (client, attached) = (&mut clients[index], script.arbitrary::<u8>()? % 4);
        if reads(index) {
            client.read(rig, descriptors);
        }
        let stranger = std::fs::File::open("/dev/null").ok().map(OwnedFd::from);
        let known = descriptors.iter().rev().chain(&stranger).nth(attached.into());
        client.write(&bytes, known);
    }
    Ok(())
}

/// What the client of a resumable socket asks, with counts that are small enough to be right at times.
fn resumable_request(is_bound: bool, script: &mut Unstructured<'_>) -> Result<Value> {
    let [frames, items] = [(); 2].map(|()| *script.choose(&[0, 0, 1, 2, u64::MAX]).unwrap_or(&0));
    let bind = SocketAddr::new(script.choose(&LOCAL)?.0, *script.choose(&PORTS)?);
    Ok(match script.int_in_range(0..=7)? {
        _ if !is_bound => {
            json!({"op": "plain", "bind": bind, "resumable": true, "send_buffer": RESUMABLE_BUFFER})
        }
        0..=3 => json!({"op": "resume", "frames": frames, "items": items}),
        4 | 5 => json!({"op": "read", "items": items}),
        6 => json!({"op": "watch_flush"}),
        _ => json!({"op": "close"}),
    })
}

fn request(script: &mut Unstructured<'_>) -> Result<Request> {
    let address = (script.choose(&LOCAL)?.0, *script.choose(&PORTS)?).into();
    let layout = LAYOUT + u32::from(script.ratio(1, 16)?);
    Ok(match script.int_in_range(0..=16)? {
        0 | 1 => Request::Open { layout },
        2 => Request::Attach { layout },
        3 => {
            Request::Bind { address, transport: script.choose(&[None, Some(LOCAL[1].1)]).copied()? }
        }
        4 => Request::SetBuffers { send: script.arbitrary()?, receive: script.arbitrary()? },
        5 => Request::Cancel {
            to: if script.arbitrary()? { Some(destination(script)?) } else { None },
        },
        6 => Request::Route { to: destination(script)?.ip() },
        7 | 8 => Request::Plain {
            bind: address,
            send_buffer: script.arbitrary::<Option<u16>>()?.map(u32::from),
            receive_buffer: script.arbitrary::<Option<u16>>()?.map(u32::from),
            report_undelivered: script.arbitrary()?,
        },
        9 => Request::Flush,
        10 => Request::Info { queues: script.arbitrary()? },
        11 => Request::Reset { local: address.ip(), remote: None, tos: script.arbitrary()? },
        12 => Request::Get { key: Some(String::from_utf8_lossy(literal(script)?).into()) },
        13 => Request::Reload,
        14 => Request::Subscribe,
        _ => {
            let (key, text) =
                (script.choose(KEYS)?.name, String::from_utf8_lossy(literal(script)?));
            let likely = ["1", "1ms", "4KiB", "1MiB", "24h", "192.0.2.128/25", "[]"];
            let value = if text.len() < likely.len() { likely[text.len()] } else { text.trim() };
            Request::Set { assignments: vec![format!("{key}={value}")] }
        }
    })
}
