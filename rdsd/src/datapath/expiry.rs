//! Finding the messages whose deadline has passed before they could be written.

use std::num::NonZeroU64;
use std::time::Duration;

use rds_proto::cursor::MAX_SEGMENTS;

use super::Context;
use crate::peers::{Conn, Place, Queue};
use crate::state::Segment;

/// After a search of all the queues, the next waits this long for each segment that it met. That
/// keeps searching to about a hundredth of the time.
const REST_PER_SEGMENT: Duration = Duration::from_micros(5);

/// The segments to discard now. Those that the next write or delivery could take are always looked
/// at, so an expired message never leaves; the others may be found a little late.
pub(crate) fn find(conn: &mut Conn, cx: &Context) -> Vec<Place> {
    let uptime = cx.clock.uptime();
    let has_passed = |deadline: NonZeroU64| Duration::from_millis(deadline.get()) <= uptime;
    let mut expiry = conn.expiry;
    let mut expired = Vec::new();
    if expiry.earliest.is_some_and(has_passed) {
        let searching = expiry.search_after <= cx.now;
        let (mut earliest, mut met) = (None, 0);
        let mut check = |(place, segment): (Place, Segment<'_>)| {
            met += 1;
            match segment.terms().deadline.filter(|_| segment.origin().is_some()) {
                None => {}
                Some(deadline) if !has_passed(deadline) => {
                    earliest = Some(earliest.map_or(deadline, |other| deadline.min(other)));
                }
                Some(_) if conn.has_left(place, &segment) => expiry.overdue = true,
                Some(_) => expired.push(place),
            }
        };
        if searching {
            conn.segments().for_each(&mut check);
            (expiry.earliest, expiry.search_after) = (earliest, cx.now + REST_PER_SEGMENT * met);
        } else {
            let reach = if conn.is_same_host() { usize::MAX } else { MAX_SEGMENTS + 1 };
            unwritten(conn).take(reach).for_each(&mut check);
        }
    }
    expiry.due = expiry.earliest.map(|deadline| {
        let left = Duration::from_millis(deadline.get()).saturating_sub(uptime);
        (cx.now + left).max(expiry.search_after)
    });
    conn.expiry = expiry;
    expired
}

fn unwritten(conn: &Conn) -> impl Iterator<Item = (Place, Segment<'_>)> {
    let segment = |at| Some((Place { queue: Queue::Log, at }, conn.log().segment(at)?));
    std::iter::successors(segment(conn.cursor().position()), move |(_, before)| {
        segment(before.next)
    })
}

/// The link has dropped, so what was written to it has not been written in time after all.
pub(crate) fn after_drop(conn: &mut Conn) {
    if std::mem::take(&mut conn.expiry.overdue) {
        conn.expiry.earliest = Some(NonZeroU64::MIN);
    }
}
