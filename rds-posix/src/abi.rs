//! The numbers of `<linux/rds.h>`, Oracle's additions, and rdsd's own.

use libc::c_int;

pub const AF_RDS: c_int = 21;
pub const SOL_RDS: c_int = 276;

pub const RDS_CANCEL_SENT_TO: c_int = 1;
pub const RDS_GET_MR: c_int = 2;
pub const RDS_FREE_MR: c_int = 3;
pub const RDS_RECVERR: c_int = 5;
pub const RDS_CONG_MONITOR: c_int = 6;
pub const RDS_GET_MR_FOR_DEST: c_int = 7;
/// With a value of 12 bytes, this is Oracle's `RDS_CONN_RESET`.
pub const SO_RDS_TRANSPORT: c_int = 8;
pub const ORACLE_SO_RDS_TRANSPORT: c_int = 9;
pub const SO_RDS_MSG_RXPATH_LATENCY: c_int = 10;
/// Oracle's, as is the next.
pub const RDS6_CONN_RESET: c_int = 11;
pub const SO_RDS_INQ: c_int = 12;
/// The option and its control message: "RD" in the high half, far from any kernel's numbers.
pub const RDSD_UNDELIVERED: c_int = 0x5244_0001;
/// The option, and the control message that follows `RDSD_UNDELIVERED` with one of the next two.
pub const RDSD_EXPIRY: c_int = 0x5244_0002;
pub const RDSD_EXPIRED: c_int = 1;
pub const RDSD_EXPIRED_IN_DOUBT: c_int = 2;
/// The option, and its control message: one of the next three, then the peer's `sockaddr`.
pub const RDSD_PEER_NOTICES: c_int = 0x5244_0003;
pub const RDSD_PEER_DOWN: c_int = 1;
pub const RDSD_PEER_UP: c_int = 2;
pub const RDSD_PEER_LOST_STATE: c_int = 3;

pub const RDS_TRANS_NONE: c_int = -1;
pub const RDS_TRANS_IB: c_int = 0;
pub const RDS_TRANS_IWARP: c_int = 1;
pub const RDS_TRANS_TCP: c_int = 2;
pub const RDS_TRANS_LOOP: c_int = 3;

pub const RDS_CMSG_RDMA_ARGS: c_int = 1;
pub const RDS_CMSG_RDMA_DEST: c_int = 2;
pub const RDS_CMSG_RDMA_MAP: c_int = 3;
pub const RDS_CMSG_RDMA_STATUS: c_int = 4;
pub const RDS_CMSG_CONG_UPDATE: c_int = 5;
pub const RDS_CMSG_ATOMIC_FADD: c_int = 6;
pub const RDS_CMSG_ATOMIC_CSWP: c_int = 7;
pub const RDS_CMSG_MASKED_ATOMIC_FADD: c_int = 8;
pub const RDS_CMSG_MASKED_ATOMIC_CSWP: c_int = 9;
/// Oracle's.
pub const RDS_CMSG_ASYNC_SEND: c_int = 10;
pub const RDS_CMSG_RXPATH_LATENCY: c_int = 11;
pub const RDS_CMSG_ZCOPY_COOKIE: c_int = 12;
/// Oracle's. It comes only from `recvmsg`, and the one above goes only to `sendmsg`.
pub const RDS_CMSG_INQ: c_int = 12;
pub const RDS_CMSG_ZCOPY_COMPLETION: c_int = 13;

/// In the flags of an operation: it is a write. `FENCE` and `INVALIDATE` ask for what always happens.
pub const RDS_RDMA_READWRITE: u64 = 1;
pub const RDS_RDMA_NOTIFY_ME: u64 = 0x20;
pub const RDS_RDMA_SILENT: u64 = 0x40;
/// In the flags of a region.
pub const RDS_RDMA_USE_ONCE: u64 = 8;

/// In the flags of `RDS_CMSG_ASYNC_SEND`: report success as well as failure.
pub const RDS_SEND_NOTIFY_ME: u64 = 0x100;

pub const RDS_INFO_COUNTERS: c_int = 10_000;
pub const RDS_INFO_CONNECTIONS: c_int = 10_001;
pub const RDS_INFO_SEND_MESSAGES: c_int = 10_003;
pub const RDS_INFO_RETRANS_MESSAGES: c_int = 10_004;
pub const RDS_INFO_RECV_MESSAGES: c_int = 10_005;
pub const RDS_INFO_SOCKETS: c_int = 10_006;
pub const RDS_INFO_TCP_SOCKETS: c_int = 10_007;
pub const RDS_INFO_IB_CONNECTIONS: c_int = 10_008;
pub const RDS6_INFO_CONNECTIONS: c_int = 10_011;
pub const RDS6_INFO_SEND_MESSAGES: c_int = 10_012;
pub const RDS6_INFO_RETRANS_MESSAGES: c_int = 10_013;
pub const RDS6_INFO_RECV_MESSAGES: c_int = 10_014;
pub const RDS6_INFO_SOCKETS: c_int = 10_015;
pub const RDS6_INFO_TCP_SOCKETS: c_int = 10_016;
pub const RDS6_INFO_IB_CONNECTIONS: c_int = 10_017;
/// Oracle's, as is the next.
pub const RDS_INFO_CONN_PATHS: c_int = 10_020;
pub const RDS6_INFO_CONN_PATHS: c_int = 10_021;

pub const SIOCRDSSETTOS: u32 = 0x89e0;
pub const SIOCRDSGETTOS: u32 = 0x89e1;

/// The most entries in an I/O vector, and the most messages in a batch.
pub const UIO_MAXIOV: usize = 1024;
/// Marks a 32-bit caller inside the kernel. The `*msg` calls refuse it.
pub const MSG_CMSG_COMPAT: c_int = c_int::MIN;
