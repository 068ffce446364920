//! Options at `SOL_RDS`.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use libc::{c_int, socklen_t};
use rds_client::control::Request;
use rds_client::{OptionError, SendError, TransportKind};
use rustix::io::Errno;

use super::generic_options::{self, SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD};
use super::state::{Flag, Word};
use super::{address, ask, info, int_value, names, regions, report};
use crate::Result;
use crate::abi::*;
use crate::cause::because;
use crate::registry::Socket;
use crate::user::{Buffer, User};

/// Oracle's `struct rds_reset`: the ToS with its padding, the source and the destination.
type Reset = [[u8; 4]; 3];
/// The size of its `struct rds6_reset`, which is the same with addresses of 16 bytes.
const RESET6_LEN: usize = 36;
/// How many intervals of a message's receive path Linux can time.
const TRACES: u8 = 3;

pub fn set(socket: Socket<'_>, option: c_int, value: Buffer) -> Result<()> {
    let page = socket.endpoint.options();
    let on = || int_value(value).map(|number| number != 0);
    match option {
        RDS_CANCEL_SENT_TO => cancel_sent_to(socket, value)?,
        RDS_GET_MR | RDS_GET_MR_FOR_DEST | RDS_FREE_MR => {
            regions::set_option(socket, option, value)?
        }
        RDS_RECVERR => drop(socket.set_flag(Flag::ReceiveErrors, on()?)),
        RDS_CONG_MONITOR if on()? => page.monitor_congestion.store(1, SeqCst),
        RDS_CONG_MONITOR => {
            page.monitor_congestion.store(0, SeqCst);
            page.congestion_cleared.store(0, SeqCst);
        }
        SO_RDS_TRANSPORT if value.len == size_of::<Reset>() => {
            let [[tos, ..], source, destination]: Reset = value.start.cast().read()?;
            reset(socket, tos, source.into(), destination.into())?
        }
        RDS6_CONN_RESET if value.len == RESET6_LEN => {
            let ends: [[u8; 16]; 2] = value.start.field(4).read()?;
            let [source, destination] = ends.map(|end| IpAddr::from(end).to_canonical());
            reset(socket, value.start.read()?, source, destination)?
        }
        RDS6_CONN_RESET => return Err(Errno::INVAL),
        SO_RDS_INQ => drop(socket.set_flag(Flag::ReportUnread, on()?)),
        SO_RDS_TRANSPORT | ORACLE_SO_RDS_TRANSPORT => choose_transport(socket, value)?,
        SO_RDS_MSG_RXPATH_LATENCY => choose_traces(socket, value)?,
        SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW if value.len != size_of::<c_int>() => {
            return Err(Errno::FAULT);
        }
        SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW => generic_options::set(socket, option, value)?,
        RDSD_UNDELIVERED => page.report_undelivered.store(on()?.into(), SeqCst),
        RDSD_EXPIRY => set_expiry(socket, value)?,
        RDSD_PEER_NOTICES => socket.endpoint.set_peer_notices(on()?).map_err(option_errno)?,
        _ => return Err(unknown(option)),
    }
    Ok(())
}

/// Returns what the call does: zero, or for a query the size of a row.
pub fn get(
    socket: Socket<'_>,
    option: c_int,
    value: User<u8>,
    len: User<socklen_t>,
) -> Result<c_int> {
    let room = len.read()?;
    let number = match option {
        RDS_INFO_COUNTERS..=RDS6_INFO_CONN_PATHS => {
            return info::query(socket, option, value, len);
        }
        RDS_RECVERR => socket.has(Flag::ReceiveErrors).into(),
        SO_RDS_INQ => socket.has(Flag::ReportUnread).into(),
        SO_RDS_TRANSPORT | ORACLE_SO_RDS_TRANSPORT => names::transport(socket),
        RDSD_UNDELIVERED => {
            (socket.endpoint.options().report_undelivered.load(Relaxed) != 0).into()
        }
        RDSD_EXPIRY => socket.endpoint.expiry().map_or(0, |time| time.as_millis() as c_int),
        RDSD_PEER_NOTICES => socket.endpoint.peer_notices().into(),
        _ => return Err(unknown(option)),
    };
    if (room as usize) < size_of::<c_int>() {
        return Err(Errno::INVAL);
    }
    value.cast::<c_int>().write(number)?;
    len.write(size_of::<c_int>() as socklen_t).map(|()| 0)
}

fn unknown(option: c_int) -> Errno {
    because(Errno::NOPROTOOPT, format_args!("SOL_RDS has no option {option} for this call"))
}

fn option_errno(error: OptionError) -> Errno {
    because(Errno::from_raw_os_error(error.errno()), error)
}

fn set_expiry(socket: Socket<'_>, value: Buffer) -> Result<()> {
    let millis = u64::try_from(int_value(value)?)
        .map_err(|_| because(Errno::INVAL, "an expiry cannot be negative"))?;
    let expiry = (millis != 0).then(|| Duration::from_millis(millis));
    socket.endpoint.set_expiry(expiry).map_err(option_errno)
}

fn cancel_sent_to(socket: Socket<'_>, value: Buffer) -> Result<()> {
    socket.endpoint.local_addr().ok_or_else(|| socket.send_failure(SendError::NotBound))?;
    ask(socket, &Request::Cancel { to: Some(address::parse_by_length(value)?) }).map(drop)
}

fn choose_transport(socket: Socket<'_>, value: Buffer) -> Result<()> {
    if names::transport(socket) != RDS_TRANS_NONE {
        return Err(Errno::OPNOTSUPP);
    }
    if value.len != size_of::<c_int>() {
        return Err(Errno::INVAL);
    }
    let serves_iwarp = || {
        let listeners = report(socket, false)?.listeners;
        Ok(listeners.iter().any(|listener| listener.transport == TransportKind::Iwarp))
    };
    match int_value(value)? {
        // Linux has the number, but no longer the transport.
        RDS_TRANS_IWARP if !serves_iwarp()? => Err(Errno::NOPROTOOPT),
        number @ RDS_TRANS_IB..=RDS_TRANS_TCP => {
            socket.set(Word::Transport, number as u64 + 1);
            Ok(())
        }
        _ => Err(Errno::INVAL),
    }
}

/// Linux answers every mistake here with `EFAULT`.
fn choose_traces(socket: Socket<'_>, value: Buffer) -> Result<()> {
    let asked: [u8; 4] =
        if value.len == 4 { value.start.cast().read()? } else { Err(Errno::FAULT)? };
    let used = asked.get(..=asked[0].into()).ok_or(Errno::FAULT)?;
    let valid = used[1..].iter().all(|&position| position < TRACES);
    let mut word = [0; 8];
    if valid {
        word[..used.len()].copy_from_slice(used);
    }
    socket.set(Word::Traces, u64::from_ne_bytes(word));
    if valid { Ok(()) } else { Err(Errno::FAULT) }
}

/// Without a destination, it resets every connection from the source, in every lane.
fn reset(socket: Socket<'_>, tos: u8, local: IpAddr, destination: IpAddr) -> Result<()> {
    let remote = Some(destination).filter(|ip| !ip.is_unspecified());
    let request = Request::Reset { local, remote, tos: remote.and(Some(tos)) };
    match ask(socket, &request) {
        Ok(_) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::PERM) => Err(because(Errno::ACCESS, "a reset needs root or the daemon's user")),
        Err(errno) => Err(errno),
    }
}
