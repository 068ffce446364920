//! Requests that applications post in their sockets' shared memory. They reach the engine by the
//! same calls as those on the control socket.

use rds_ipc::control::{Refusal, RefusalCode, Request, mailbox};

use super::{Engine, SocketNumber, exposing};
use crate::datapath::commit;
use crate::table::SocketId;

/// Answers each socket that has asked for something.
#[inline]
pub(super) fn serve(engine: &mut Engine) {
    while let Some(id) = engine.tables.sockets.next_asker() {
        answer(engine, id);
    }
}

#[cold]
fn answer(engine: &mut Engine, id: SocketId) {
    let Some(socket) = engine.tables.sockets.get(id) else { return };
    let Some((ticket, words)) = socket.request() else { return };
    let number = SocketNumber(socket.number);
    let outcome = match mailbox::ServiceRequest::decode(words) {
        Some(request) => {
            exposing::carry_out(&mut engine.tables, &mut engine.txn, &mut engine.cx, id, request)
        }
        None if socket.service.is_some() => carry_out(engine, number, None),
        None => carry_out(engine, number, mailbox::decode(words)),
    };
    let committed = commit(&mut engine.tables, &mut engine.txn, &mut engine.cx);
    if let Some(socket) = engine.tables.sockets.get(id) {
        socket.answer(&committed, ticket, outcome);
    }
}

fn carry_out(
    engine: &mut Engine,
    socket: SocketNumber,
    request: Option<Request>,
) -> Result<(), Refusal> {
    match request {
        Some(Request::Bind { address, transport }) => {
            engine.bind(socket, address, transport).map(drop)
        }
        Some(Request::SetBuffers { send, receive }) => engine.set_buffers(socket, send, receive),
        Some(Request::Cancel { to }) => engine.cancel(socket, to),
        Some(Request::Route { to }) => engine.check_route(socket, to),
        _ => Err(RefusalCode::Invalid.because("this rdsd does not know that request")),
    }
}
