//! A peer's side of operations. The frames follow `docs/wire.md`, not the daemon's code.

use std::collections::VecDeque;

use arbitrary::{Result, Unstructured};
use rds_ipc::rdma::Cookie;
use rds_proto::transport::LinkId;
use rds_proto::wire::{HEADER_LEN, Header};

use crate::network::Network;
use crate::observer::{Observer, payload};
use crate::stream::late_part;

const OPERATION: u8 = 0x20;
const DESCRIPTOR: usize = 64;
const READ: u8 = 1;
const WRITE: u8 = 2;
const FETCH_ADD: u8 = 3;
const COMPARE_SWAP: u8 = 4;
const ANSWER: u8 = 5;
const SILENT: u8 = 1;

/// A request of the daemon's.
#[derive(Clone, Copy, Default)]
struct Asked {
    id: [u8; 8],
    ports: (u16, u16),
    result_len: usize,
}

/// What the daemon has written of operations on one link.
#[derive(Default)]
pub struct Frames {
    /// The frame whose descriptor is not whole yet.
    current: Option<(Header, Vec<u8>)>,
    unanswered: VecDeque<Asked>,
}

impl Frames {
    /// Takes any header that the daemon has written.
    pub fn begin(&mut self, header: Header) {
        assert!(self.current.is_none(), "an operation has no descriptor");
        self.current = header.has(OPERATION).then(|| (header, Vec::new()));
    }

    /// Takes the next bytes of its payload.
    pub fn take(&mut self, bytes: &[u8], observer: &mut Observer) {
        let Some((_, start)) = &mut self.current else { return };
        start.extend(bytes.iter().take(DESCRIPTOR - start.len()));
        let Some((header, start)) = self.current.take_if(|(_, start)| start.len() == DESCRIPTOR)
        else {
            return;
        };
        let (kind, status, following) =
            (start[8], start[10], header.len.get() as usize - DESCRIPTOR);
        let len = u32::from_be_bytes(*start[24..].first_chunk().expect("it is whole")) as usize;
        let fits = match kind {
            ANSWER => following == len && (status == 0 || len == 0),
            WRITE => following >= len,
            _ => (READ..=COMPARE_SWAP).contains(&kind),
        };
        assert!(fits || observer.garbled, "the daemon wrote {start:?} before {following} bytes");
        observer.note(match (kind, status) {
            (ANSWER, 0) if len > 8 => "peer_got_data",
            (ANSWER, 0) => "peer_got_success",
            (ANSWER, _) => "peer_got_refusal",
            _ => "peer_got_request",
        });
        if kind != ANSWER {
            self.unanswered.push_back(Asked {
                id: *start.first_chunk().expect("it is whole"),
                ports: (header.destination.get(), header.source.get()),
                result_len: if kind == WRITE { 0 } else { len },
            });
        }
    }
}

fn descriptor(
    id: [u8; 8],
    [kind, flags, status]: [u8; 3],
    key: u32,
    address: u64,
    len: usize,
) -> Vec<u8> {
    let fields = [
        &id[..],
        &[kind, flags, status, 0],
        &key.to_be_bytes(),
        &address.to_be_bytes(),
        &(len as u32).to_be_bytes(),
        &[0; 4],
        &[1; 32],
    ];
    fields.concat()
}

/// Numbers a frame and sends it. Now and then its start is damaged, it is cut short, or its end is
/// late.
fn send(
    network: &mut Network,
    id: LinkId,
    mut header: Header,
    mut body: Vec<u8>,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    if script.ratio(1, 8)? {
        network.observer.garbled = true;
        let at = script.choose_index(DESCRIPTOR)?;
        match (script.ratio(1, 4)?, body.get_mut(at)) {
            (false, Some(byte)) => *byte = script.arbitrary()?,
            _ => body.truncate(at),
        }
    }
    let link = network.link(id);
    link.sent = link.sent.wrapping_add(1);
    (header.sequence, header.len) = (link.sent.into(), (body.len() as u32).into());
    header.ack = if script.ratio(3, 4)? { link.received } else { 0 }.into();
    network.feed(id, &[header.bytes(), &body].concat());
    let late = late_part(HEADER_LEN + body.len(), script)?;
    network.delay(id, late);
    Ok(())
}

/// A link, a socket's port there, and one of that socket's cookies.
type Target = (LinkId, u16, Option<Cookie>);

pub fn request(
    network: &mut Network,
    (link, port, cookie): Target,
    [len, message_len]: [usize; 2],
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let kind = *script.choose(&[READ, WRITE, READ, WRITE, FETCH_ADD, COMPARE_SWAP])?;
    let len = if kind > WRITE { 8 } else { len };
    let (silent, address) = (script.arbitrary()?, *script.choose(&[0, 0, 0, 8, 1, u64::MAX])?);
    let (flags, key) = (if silent { SILENT } else { 0 }, cookie.map_or(1, Cookie::key));
    let mut body = descriptor([7; 8], [kind, flags, 0], key, address, len);
    body.extend(payload(if kind == WRITE { len } else { 0 }));
    body.extend(payload(if silent { 0 } else { message_len }));
    send(network, link, Header { flags: OPERATION, ..Header::new(2, port, 0) }, body, script)
}

/// Usually it answers the oldest request, once, and as it should.
pub fn answer(network: &mut Network, link: LinkId, script: &mut Unstructured<'_>) -> Result<()> {
    let unanswered = &mut network.link(link).operations.unanswered;
    let asked = match script.int_in_range(0..=7)? {
        6 => unanswered.pop_back(),
        7 => unanswered.front().copied(),
        _ => unanswered.pop_front(),
    };
    let Asked { id, ports, result_len } = asked.unwrap_or_default();
    let status = *script.choose(&[0, 0, 0, 1, 3, 200])?;
    let len = if status == 0 { result_len } else { 0 } + usize::from(script.ratio(1, 8)?);
    let body = [&descriptor(id, [ANSWER, 0, status], 0, 0, len), payload(len)].concat();
    send(
        network,
        link,
        Header { flags: OPERATION, ..Header::new(ports.0, ports.1, 0) },
        body,
        script,
    )
}

/// A message with a kernel's extensions: a key that was used, a cookie, or both.
pub fn offer(
    network: &mut Network,
    (link, port, cookie): Target,
    script: &mut Unstructured<'_>,
) -> Result<()> {
    let key = cookie.map_or(1, Cookie::key).to_be_bytes();
    let (used, offered) = ([&[2][..], &key].concat(), [&[3][..], &key, &[0; 4]].concat());
    let list = script.choose(&[[&used[..], &[]], [&offered, &[]], [&used, &offered]])?.concat();
    let mut header = Header::new(2, port, 0);
    header.extensions[..list.len()].copy_from_slice(&list);
    send(network, link, header, payload(script.arbitrary::<u8>()?.into()).to_vec(), script)
}
