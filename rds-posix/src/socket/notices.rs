//! Notices. To the program, each is an empty message from nobody, with control messages.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;

use libc::c_int;
use rds_client::ipc::Item;
use rds_client::{Notice, PeerChange, UndeliveredCause};
use zerocopy::IntoBytes;

use super::address::{self, Name, V6_LEN};
use super::ancillary::Writer;
use super::completion;
use super::state::Word;
use crate::Result;
use crate::abi::*;
use crate::registry::Socket;
use crate::user::User;

/// Writes the control messages for an item that is not a message.
#[cold]
pub fn write(socket: Socket<'_>, item: Item<'_>, control: Option<&mut Writer>) -> Result<()> {
    let mut nowhere = Writer::new(User::NULL, 0);
    let control = control.unwrap_or(&mut nowhere);
    let name = |of: SocketAddr| Name::Of(address::scoped(of, || socket.get(Word::LocalScope)));
    match item {
        Item::CongestionCleared(ports) => {
            // In Linux even `MSG_PEEK` uses this one up.
            socket.endpoint.options().congestion_cleared.fetch_and(!ports, SeqCst);
            control.put(SOL_RDS, RDS_CMSG_CONG_UPDATE, ports.as_bytes())
        }
        Item::Notice(Notice::Undelivered { to, cause }) => undelivered(name(to), cause, control),
        Item::Notice(Notice::Peer { address, change }) => {
            peer(name((address, 0).into()), change, control)
        }
        Item::Notice(Notice::Completed { token, outcome, .. }) => {
            completion::write(token, completion::status_of(outcome), control)
        }
        Item::Status { token, status } => completion::write(token, status, control),
        _ => Ok(()),
    }
}

fn undelivered(to: Name, cause: UndeliveredCause, control: &mut Writer) -> Result<()> {
    to.encode(|raw| control.put(SOL_RDS, RDSD_UNDELIVERED, raw))?;
    let cause = match cause {
        UndeliveredCause::Expired => RDSD_EXPIRED,
        UndeliveredCause::ExpiredInDoubt => RDSD_EXPIRED_IN_DOUBT,
        _ => return Ok(()),
    };
    // A program that knows only the first message has room for only that, and may take
    // `MSG_CTRUNC` for an error.
    if control.has_room_for(size_of_val(&cause)) {
        control.put(SOL_RDS, RDSD_EXPIRY, cause.as_bytes())?;
    }
    Ok(())
}

fn peer(address: Name, change: PeerChange, control: &mut Writer) -> Result<()> {
    const CHANGE_LEN: usize = size_of::<c_int>();
    let change = match change {
        PeerChange::Down => RDSD_PEER_DOWN,
        PeerChange::Up => RDSD_PEER_UP,
        PeerChange::LostState => RDSD_PEER_LOST_STATE,
        _ => return Ok(()),
    };
    address.encode(|raw| {
        let mut data = [0; CHANGE_LEN + V6_LEN];
        let data = &mut data[..CHANGE_LEN + raw.len()];
        data[..CHANGE_LEN].copy_from_slice(change.as_bytes());
        data[CHANGE_LEN..].copy_from_slice(raw);
        control.put(SOL_RDS, RDSD_PEER_NOTICES, data)
    })
}
