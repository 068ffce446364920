//! What each user's sockets hold, against the limits.

use rds_ipc::control::{Refusal, RefusalCode};
use rustc_hash::FxHashMap;

use crate::config::Limits;

#[derive(Clone, Copy, Debug, Default)]
struct User {
    sockets: u32,
    /// Unacknowledged bytes, and the pages of receive rings.
    memory: u64,
}

#[derive(Debug)]
pub(crate) struct Users {
    by_uid: FxHashMap<u32, User>,
    limit: User,
}

impl Users {
    pub(super) fn new(limits: &Limits) -> Self {
        let mut users = Self { by_uid: FxHashMap::default(), limit: User::default() };
        users.set_limits(limits);
        users
    }

    pub(super) fn set_limits(&mut self, limits: &Limits) {
        self.limit = User { sockets: limits.sockets_per_user, memory: limits.memory_per_user };
    }

    pub(super) fn add_socket(&mut self, uid: u32) {
        self.by_uid.entry(uid).or_default().sockets += 1;
    }

    pub(super) fn remove_socket(&mut self, uid: u32, memory: u64) {
        self.change_memory(uid, memory, 0);
        self.by_uid.entry(uid).and_modify(|user| user.sockets -= 1);
        self.by_uid.retain(|_, user| user.sockets > 0);
    }

    /// One of the user's sockets has gone from holding `before` to holding `after`.
    #[inline]
    pub(super) fn change_memory(&mut self, uid: u32, before: u64, after: u64) {
        if let Some(user) = self.by_uid.get_mut(&uid) {
            user.memory = user.memory.wrapping_sub(before).wrapping_add(after);
        }
    }

    #[inline]
    pub(crate) fn is_over_memory(&self, uid: u32) -> bool {
        self.by_uid.get(&uid).is_some_and(|user| user.memory >= self.limit.memory)
    }

    /// Whether the user may have a larger buffer.
    pub(crate) fn check_memory(&self, uid: u32) -> Result<(), Refusal> {
        if self.is_over_memory(uid) {
            let limit = bytesize::ByteSize(self.limit.memory);
            let why = format!("user {uid} has reached limits.memory_per_user ({limit})");
            return Err(RefusalCode::Limit.because(why));
        }
        Ok(())
    }

    /// Whether the user may have one more socket.
    pub(crate) fn check_new_socket(&self, uid: u32) -> Result<(), Refusal> {
        let limit = self.limit.sockets;
        if self.by_uid.get(&uid).is_some_and(|user| user.sockets >= limit) {
            let why = format!("user {uid} has reached limits.sockets_per_user ({limit})");
            return Err(RefusalCode::Limit.because(why));
        }
        self.check_memory(uid)
    }

    /// The user with the most sockets, and how many that is.
    pub(crate) fn most_sockets(&self) -> Option<(u32, u32)> {
        self.by_uid.iter().map(|(&uid, user)| (uid, user.sockets)).max_by_key(|&(_, count)| count)
    }
}
