//! The verbs that the C header defines inline, so that the library does not export them.

use libc::{EOPNOTSUPP, c_int};

use crate::generated::verbs::*;

/// Takes up to `count` completions, and returns how many, or a negative number.
///
/// # Safety
/// `cq` is live, and `into` has room for `count` entries.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, count: c_int, into: *mut ibv_wc) -> c_int {
    // SAFETY: a live queue has a live context; the rest is the caller's promise.
    unsafe { (*(*cq).context).ops.poll_cq.map_or(-EOPNOTSUPP, |poll| poll(cq, count, into)) }
}

/// Asks for an event at the next completion. Returns 0 or an errno.
///
/// # Safety
/// `cq` is live.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: a live queue has a live context.
    unsafe { (*(*cq).context).ops.req_notify_cq.map_or(EOPNOTSUPP, |arm| arm(cq, solicited_only)) }
}

/// Posts a list of sends. Returns 0, or an errno with the first that was refused in `bad`.
///
/// # Safety
/// `qp` is live, the list is well formed, and its buffers stay untouched until they complete.
#[inline]
pub unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: a live queue pair has a live context; the rest is the caller's promise.
    unsafe { (*(*qp).context).ops.post_send.map_or(EOPNOTSUPP, |post| post(qp, list, bad)) }
}

/// Posts a list of receives. Returns 0, or an errno with the first that was refused in `bad`.
///
/// # Safety
/// As for [`ibv_post_send`].
#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: a live queue pair has a live context; the rest is the caller's promise.
    unsafe { (*(*qp).context).ops.post_recv.map_or(EOPNOTSUPP, |post| post(qp, list, bad)) }
}

impl Verbs {
    /// A port's attributes, or an errno. The exported call fills in those up to `link_layer`.
    ///
    /// # Safety
    /// `context` is live.
    pub unsafe fn query_port(
        &self,
        context: *mut ibv_context,
        port: u8,
    ) -> Result<ibv_port_attr, c_int> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the structure that the call expects is a prefix of this one.
        match unsafe { self.ibv_query_port(context, port, (&raw mut attributes).cast()) } {
            0 => Ok(attributes),
            errno => Err(errno),
        }
    }
}
