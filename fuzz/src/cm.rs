//! An RDMA link from its first private data to the messages that it brings.

use arbitrary::{Result, Unstructured};
use rds_proto::cm::{KERNEL_FRAGMENT, MAX_FRAGMENT, PrivateData, Reject};
use rds_proto::transport::{Greeting, LinkId};
use rds_proto::wire::{HEADER_LEN, Header};
use rds_proto::{ConnKey, TransportKind};
use rds_transport_ib::framing::{Credits, Framing, Unpacker, buffer_len};

use crate::observer::payload;
use crate::rig::{LOCAL, PORTS, REMOTE, Rig};
use crate::{Counters, MAX_MOVES, application, literal, long_size, size, stream};

const DEPTH: u32 = 8;

/// The private data of requests, replies and rejects, and then SENDs on the link that it sets up.
pub fn cm(data: &[u8]) -> Counters {
    let script = &mut Unstructured::new(data);
    let bytes = literal(script).unwrap_or_default();
    let reject = Reject::parse(bytes);
    let text = reject.to_string();
    assert!(!text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{reject:?}");
    let explained = Reject::encode(&String::from_utf8_lossy(bytes));
    assert!(matches!(Reject::parse(&explained), Reject::Rdsd(_)));

    let [request, _] = [false, true].map(|ipv6| {
        let request = PrivateData::parse(bytes, ipv6).ok()?;
        assert_eq!(PrivateData::parse(&request.encode(), ipv6), Ok(request));
        let sizes = KERNEL_FRAGMENT..=MAX_FRAGMENT;
        assert!(request.rdsd_fragment.is_none_or(|n| n.is_power_of_two() && sizes.contains(&n)));
        request.answer().map(|_| request)
    });
    let Some(request) = request else { return Counters::new() };
    let mut rig = Rig::new();
    let _ = converse(&mut rig, request, script);
    rig.finish()
}

fn converse(rig: &mut Rig, request: PrivateData, script: &mut Unstructured<'_>) -> Result<()> {
    let (framing, greeting) = match request.rdsd_fragment {
        Some(size) => (Framing::Packed { size }, Greeting::Rdsd),
        None => (Framing::Kernel, Greeting::Kernel { ack: request.ack }),
    };
    // Messages may be waiting, for the request's acknowledgement to be held against.
    for _ in 0..script.int_in_range(0..=3)? {
        application::act(rig, script)?;
    }
    let key = ConnKey { local: LOCAL[1].0, remote: *script.choose(&REMOTE)?, tos: request.tos };
    rig.network.borrow_mut().answer = Some(greeting);
    rig.network.borrow_mut().knock(TransportKind::Ib, key);
    let Some(link) = rig.network.borrow().links.keys().last().copied() else { return Ok(()) };
    rig.settle();

    let mut pair = QueuePair {
        link,
        framing,
        unpacker: Unpacker::new(framing),
        credits: Credits::new(request.credits, DEPTH, DEPTH),
        buffer: vec![0; buffer_len(framing.fragment_size())],
        sends: 0,
        header: Header::new(0, 0, 0),
    };
    for _ in 0..MAX_MOVES {
        let (len, choice) = (size(script)?, script.int_in_range(0..=7)?);
        let continues = match choice {
            6 | 7 => pair.long_message(rig, script)?,
            _ => pair.any_send(rig, len, choice, script)?,
        };
        if !continues {
            break;
        }
        if pair.credits.allow_data() && script.arbitrary()? {
            pair.credits.spend();
        }
        rig.settle();
    }
    rig.network.borrow_mut().fail(link);
    Ok(())
}

/// The receiving end of a link. Its methods return whether the link has survived.
struct QueuePair {
    link: LinkId,
    framing: Framing,
    unpacker: Unpacker,
    credits: Credits,
    buffer: Vec<u8>,
    sends: u64,
    /// That of the last message.
    header: Header,
}

impl QueuePair {
    /// One SEND, which need not follow any rule.
    fn any_send(
        &mut self,
        rig: &Rig,
        len: usize,
        choice: i32,
        script: &mut Unstructured<'_>,
    ) -> Result<bool> {
        let room = self.framing.fragment_size() as usize;
        let (mut arrived, mut sent) = (HEADER_LEN + len.min(room), self.header);
        match choice {
            0 => sent = Header::new(0, 0, 0),
            // Another fragment of the same message.
            1 => {}
            2 => arrived = script.int_in_range(0..=HEADER_LEN + room)?,
            _ => {
                let len = if choice == 3 { size(script)? } else { len.min(room) };
                sent = Header::new(*script.choose(&PORTS)?, *script.choose(&PORTS)?, len as u32);
                (sent.sequence, sent.flags) = ((self.sends + 1).into(), script.arbitrary()?);
                self.header = sent;
            }
        }
        (sent.ack, sent.credits) =
            (u64::from(script.arbitrary::<u8>()?).into(), script.arbitrary()?);
        sent.seal();
        self.buffer[..HEADER_LEN].copy_from_slice(sent.bytes());
        let (at, bytes) = (*script.choose(&[HEADER_LEN, HEADER_LEN, 0])?, literal(script)?);
        self.buffer[at..at + bytes.len()].copy_from_slice(bytes);
        rig.garble();
        Ok(self.receive(rig, arrived))
    }

    /// The SENDs of a long message for an application, of which the last few may be missing.
    fn long_message(&mut self, rig: &mut Rig, script: &mut Unstructured<'_>) -> Result<bool> {
        let application = stream::application_at(rig, LOCAL[1].0, script)?;
        let (port, len) = (application.map_or(2, |(_, port)| port), rig.spend(long_size(script)?));
        self.header =
            Header { sequence: (self.sends + 2).into(), ..Header::new(2, port, len as u32) };
        let (bytes, room) = match self.framing {
            Framing::Kernel => (payload(len).to_vec(), KERNEL_FRAGMENT as usize),
            Framing::Packed { size } => {
                let greeting = if self.sends == 0 { stream::greeting(0) } else { Vec::new() };
                let frames = [&greeting, self.header.bytes(), payload(len)].concat();
                (frames, size as usize - HEADER_LEN)
            }
        };
        let missing = if script.ratio(1, 8)? { script.int_in_range(1..=3)? } else { 0 };
        if missing > 0 {
            rig.garble();
        }
        for part in bytes.chunks(room).take(bytes.len().div_ceil(room).saturating_sub(missing)) {
            let mut sent = self.header;
            if self.framing != Framing::Kernel {
                sent = Header::new(0, 0, part.len() as u32);
                sent.sequence = (self.sends + 1).into();
            }
            sent.seal();
            self.buffer[..HEADER_LEN].copy_from_slice(sent.bytes());
            self.buffer[HEADER_LEN..][..part.len()].copy_from_slice(part);
            if !self.receive(rig, HEADER_LEN + part.len()) {
                return Ok(false);
            }
            if self.sends.is_multiple_of(4 * u64::from(DEPTH)) {
                rig.settle();
            }
        }
        application.inspect(|&(index, _)| rig.receive(index, 1));
        Ok(true)
    }

    /// Takes the SEND that is in the buffer, as the transport would.
    fn receive(&mut self, rig: &Rig, arrived: usize) -> bool {
        let Ok(unpacked) = self.unpacker.unpack(&mut self.buffer, arrived) else { return false };
        self.sends += 1;
        self.credits.arrived(unpacked.credits);
        self.credits.posted(1);
        if self.credits.update_is_due() {
            self.credits.spend();
        }
        rig.network.borrow_mut().feed(self.link, &self.buffer[unpacked.stream]);
        true
    }
}
