//! Reading `TCP_INFO`.

use std::os::fd::AsRawFd;

use rds_proto::transport::TcpStats;
use socket2::Socket;

use crate::socket;

/// It still answers once the connection has been reset.
pub(crate) fn read(socket: &Socket) -> Option<TcpStats> {
    let (info, mut stats) = (tcp_info(socket)?, TcpStats::default());
    stats.retransmissions = info.tcpi_total_retrans;
    stats.timeouts = info.tcpi_retransmits;
    stats.round_trip_us = info.tcpi_rtt;
    stats.mss = info.tcpi_snd_mss;
    stats.path_mtu = info.tcpi_pmtu;
    stats.acknowledged_bytes = info.tcpi_bytes_acked;
    stats.unacknowledged_bytes = socket::unacknowledged(socket)? as u64;
    stats.received_bytes = info.tcpi_bytes_received;
    stats.out_of_order_packets = info.tcpi_rcv_ooopack;
    Some(stats)
}

/// The fields that the running kernel lacks are zero.
#[allow(unsafe_code)]
fn tcp_info(socket: &Socket) -> Option<libc::tcp_info> {
    // SAFETY: it has only integers, for which zero is a value.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes.
    let result = unsafe {
        libc::getsockopt(
            fd,
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        )
    };
    (result == 0).then_some(info)
}
