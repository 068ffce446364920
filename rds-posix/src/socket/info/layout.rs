//! Which rows a query has. Linux and Oracle's kernel give some lists the same number, but Oracle's
//! rows have more fields at their end.

use crate::socket::dialect::Dialect;

/// What a query lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Counters,
    Connections,
    Paths,
    Unsent,
    Unacknowledged,
    Unread,
    Sockets,
    TcpLinks,
    QueuePairs,
}

/// Whether a query lists only IPv4, or both families with addresses of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    V4,
    V6,
}

/// The size of a row's structure.
pub fn row_len(subject: Subject, width: Width, dialect: Dialect) -> usize {
    let [narrow, wide] = match (subject, dialect) {
        (Subject::Counters, _) => [40, 40],
        (Subject::Connections, Dialect::Linux) => [42, 65],
        (Subject::Connections, Dialect::Oracle) => [42, 66],
        (Subject::Paths, _) => [346, 346],
        (Subject::Unsent | Subject::Unacknowledged | Subject::Unread, _) => [26, 50],
        (Subject::Sockets, Dialect::Linux) => [28, 52],
        (Subject::Sockets, Dialect::Oracle) => [36, 60],
        (Subject::TcpLinks, Dialect::Linux) => [41, 64],
        (Subject::TcpLinks, Dialect::Oracle) => [40, 64],
        (Subject::QueuePairs, Dialect::Linux) => [68, 92],
        (Subject::QueuePairs, Dialect::Oracle) => [176, 200],
    };
    if width == Width::V4 { narrow } else { wide }
}
