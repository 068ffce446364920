//! Finding service sockets, and the gates that their jobs have in other sockets.

use std::net::SocketAddr;

use rds_ipc::shm::Head;
use rds_ipc::shm::service::{Listing, OperationId, RegionTable};
use rds_proto::operation::Descriptor;

use super::Sockets;
use super::gates::{Gate, JobName, Mark, PLACEHOLDER};
use super::service::{Queued, Service};
use crate::state::Txn;
use crate::table::SocketId;

impl Sockets {
    /// Every service socket that is open.
    pub(crate) fn services(&self) -> Vec<SocketId> {
        self.services.iter().collect()
    }

    /// The service part of a socket that is known to have one.
    pub(crate) fn service(&self, id: SocketId) -> &Service {
        self.rows[id].service.as_deref().expect("it is a service socket")
    }

    /// The same, for changes to what is stored.
    pub(crate) fn edit_service(&mut self, id: SocketId, txn: &mut Txn) -> &mut Service {
        txn.add_socket(id);
        self.service_mut(id)
    }

    /// The same, for changes to what is not.
    pub(crate) fn service_mut(&mut self, id: SocketId) -> &mut Service {
        self.rows[id].service.as_deref_mut().expect("it is a service socket")
    }

    /// The socket that a service socket serves, unless that is gone.
    pub(crate) fn served_by(&self, service: SocketId) -> Option<SocketId> {
        self.numbered(self.service(service).serves).filter(|&id| self.rows[id].service.is_none())
    }

    pub(super) fn link_service(&mut self, id: SocketId) {
        self.services.add(id);
        self.served_by(id).into_iter().for_each(|served| self.rows[served].services.push(id));
    }

    pub(super) fn unlink_service(&mut self, id: SocketId) {
        self.services.remove(id);
        if let Some(served) = self.served_by(id) {
            self.rows[served].services.retain(|&other| other != id);
        }
    }

    /// The service through which a socket has started an operation.
    pub(crate) fn service_of_operation(
        &self,
        socket: SocketId,
        id: OperationId,
    ) -> Option<SocketId> {
        let mut services = self.rows[socket].services.iter().copied();
        services.find(|&service| self.rows[service].number as u32 == id.tag())
    }

    /// The service that has a region, for a request that was sent to a socket. It may be that of
    /// another socket with the same address and user. No stranger can then hold the first one up.
    pub(crate) fn owner_of(&self, key: u32, sent_to: SocketId) -> Option<(SocketId, Listing)> {
        let socket = &self.rows[sent_to];
        let ip = |id: SocketId| self.rows[id].address.map(|bound| bound.ip());
        let is_neighbour = |&id: &SocketId| {
            self.rows[id].uid == socket.uid && self.served_by(id).and_then(ip) == ip(sent_to)
        };
        let mut candidates =
            socket.services.iter().copied().chain(self.services.iter().filter(is_neighbour));
        candidates.find_map(|id| Some((id, RegionTable(&self.rows[id].client).get(key)?)))
    }

    /// The service whose job a request or an answer for this address would be.
    pub(crate) fn service_for(&self, to: SocketAddr, descriptor: &Descriptor) -> Option<SocketId> {
        let socket = self.bound_to(to)?;
        match descriptor.is_answer() {
            true => self.service_of_operation(socket, OperationId(descriptor.id.get())),
            false => self.owner_of(descriptor.key.get(), socket).map(|(service, _)| service),
        }
    }

    /// Stages a gate at a socket's head, and returns where that is.
    pub(crate) fn close_gate(
        &mut self,
        id: SocketId,
        txn: &mut Txn,
        job: JobName,
        bytes: usize,
    ) -> Mark {
        txn.add_words(2);
        let receive = self.edit(id, txn).receive;
        let at = receive.mark();
        receive.add_gate(Gate { job, at, bytes });
        at
    }

    /// Stages the opening of a gate. `kind` is for the job's own record, if it has one.
    pub(crate) fn open_gate(
        &mut self,
        id: SocketId,
        txn: &mut Txn,
        job: JobName,
        kind: Option<u16>,
    ) {
        txn.add_words(2);
        let socket = self.edit(id, txn);
        socket.receive.open_gate(socket.page, job, kind);
    }

    /// Has the next commit serve the requests for room that wait at a socket's port.
    pub(crate) fn review_waiters(&mut self, id: SocketId, txn: &mut Txn) {
        let receive = self.edit(id, txn).receive;
        receive.arrived |= receive.ledger.has_waiters();
    }

    /// After a take-over has found every socket: puts back the gates of the services' jobs.
    pub(crate) fn recover_gates(&mut self) {
        for id in self.services() {
            let (service, number) = (self.service(id), self.rows[id].number);
            let jobs: Vec<_> =
                service.jobs.iter().filter(|job| service.holds_gate(job)).copied().collect();
            for Queued { serial, job, len, .. } in jobs {
                let at = Mark { head: Head(job.head.get()), delivered: job.delivered.get() };
                let Some(held) = self.numbered(job.holds.get()) else { continue };
                let receive = &mut self.rows[held].receive;
                if receive.may_have_gate_at(at) {
                    receive.add_gate(Gate { job: (number, serial), at, bytes: len });
                }
            }
        }
    }

    /// After that: stages the release of what no job holds back in a socket.
    pub(crate) fn release_unheld(&mut self, id: SocketId, txn: &mut Txn) {
        if !self.rows[id].receive.gates.is_empty() {
            self.open_gate(id, txn, PLACEHOLDER, None);
        }
    }
}
