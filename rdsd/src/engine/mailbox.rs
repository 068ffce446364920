//! Requests that applications post in their sockets' shared memory.

use rds_ipc::control::{Refusal, RefusalCode, Request, mailbox};

use super::{Engine, SocketNumber};
use crate::datapath::commit;

impl Engine {
    /// Answers each socket that has asked for something.
    #[inline]
    pub(super) fn answer_requests(&mut self) {
        while let Some(id) = self.tables.sockets.next_asker() {
            let Some(socket) = self.tables.sockets.get(id) else { continue };
            let Some((ticket, words)) = socket.request() else { continue };
            let outcome = self.carry_out(SocketNumber(socket.number), mailbox::decode(words));
            let committed = commit(&mut self.tables, &mut self.txn, &mut self.cx);
            if let Some(socket) = self.tables.sockets.get(id) {
                socket.answer(&committed, ticket, outcome);
            }
        }
    }

    #[cold]
    fn carry_out(&mut self, socket: SocketNumber, request: Option<Request>) -> Result<(), Refusal> {
        match request {
            Some(Request::Bind { address, transport }) => {
                self.bind(socket, address, transport).map(drop)
            }
            Some(Request::SetBuffers { send, receive }) => self.set_buffers(socket, send, receive),
            Some(Request::Cancel { to }) => self.cancel(socket, to),
            Some(Request::Route { to }) => self.check_route(socket, to),
            _ => Err(RefusalCode::Invalid.because("this rdsd does not know that request")),
        }
    }
}
