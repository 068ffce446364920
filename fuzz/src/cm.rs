//! An RDMA link from its first private data to the messages that it brings.

use arbitrary::{Result, Unstructured};
use rds_proto::cm::{KERNEL_FRAGMENT, MAX_FRAGMENT, PrivateData, Reject};
use rds_proto::transport::Greeting;
use rds_proto::wire::{HEADER_LEN, Header};
use rds_proto::{ConnKey, TransportKind};
use rds_transport_ib::framing::{Credits, Framing, Unpacker, buffer_len};

use crate::rig::{LOCAL, PORTS, REMOTE, Rig};
use crate::{Counters, MAX_MOVES, application, literal, size};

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

    let (mut unpacker, mut credits) =
        (Unpacker::new(framing), Credits::new(request.credits, DEPTH, DEPTH));
    let mut buffer = vec![0; buffer_len(framing.fragment_size())];
    let room = HEADER_LEN + framing.fragment_size() as usize;
    let mut header = Header::new(0, 0, 0);
    for serial in (1..).take(MAX_MOVES) {
        let mut arrived = (HEADER_LEN + size(script)?).min(room);
        let len = (arrived - HEADER_LEN) as u32;
        let mut sent = header;
        match script.int_in_range(0..=5)? {
            0 => sent = Header::new(0, 0, 0),
            // Another fragment of the same message.
            1 => {}
            2 => arrived = script.int_in_range(0..=room)?,
            choice => {
                let len = if choice == 3 { size(script)? as u32 } else { len };
                header = Header::new(*script.choose(&PORTS)?, *script.choose(&PORTS)?, len);
                (header.sequence, header.flags) = (serial.into(), script.arbitrary()?);
                sent = header;
            }
        }
        (sent.ack, sent.credits) =
            (u64::from(script.arbitrary::<u8>()?).into(), script.arbitrary()?);
        sent.seal();
        buffer[..HEADER_LEN].copy_from_slice(sent.bytes());
        let (at, bytes) = (*script.choose(&[HEADER_LEN, HEADER_LEN, 0])?, literal(script)?);
        buffer[at..at + bytes.len()].copy_from_slice(bytes);

        let Ok(unpacked) = unpacker.unpack(&mut buffer, arrived) else { break };
        credits.arrived(unpacked.credits);
        credits.posted(1);
        if credits.update_is_due() || (credits.allow_data() && script.arbitrary()?) {
            credits.spend();
        }
        rig.network.borrow_mut().feed(link, &buffer[unpacked.stream]);
        rig.settle();
    }
    rig.network.borrow_mut().fail(link);
    Ok(())
}
