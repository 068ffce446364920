//! Having sockets choose their connections again.

use rds_ipc::shm::address;
use rds_proto::ConnKey;

use super::Sockets;

impl Sockets {
    /// The next message of each socket between these two addresses asks for its route.
    pub(crate) fn forget_routes(&mut self, key: ConnKey) {
        let remote = u128::from_ne_bytes(address::to_bytes(key.remote));
        for socket in self.rows.values_mut() {
            if socket.address.is_some_and(|bound| bound.ip() == key.local) {
                for slot in &mut socket.send.slots {
                    slot.route.take_if(|route| route.address == remote);
                }
            }
        }
    }
}
