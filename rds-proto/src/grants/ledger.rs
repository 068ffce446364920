//! The receiver's half: what one port has promised to each connection, and who waits for more.
//!
//! A port takes no more promises once its unread bytes and its promises together reach its cap.
//! Half of the cap may go to wishes, in equal shares. The other half is then free for messages that
//! are waiting, however long the wishes stay unused.
//!
//! The first [`STANDING`] bytes promised to each connection are left out of that sum, so that short
//! messages never wait for a crowd of idle peers. A port can therefore come to hold its cap, one
//! more frame, and two standing grants for each connection.

use std::collections::{BTreeMap, VecDeque};

use super::{Ask, MAX_FRAME, STANDING};

/// How full a port is, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// What its socket has not read.
    pub unread: usize,
    /// Its hard cap.
    pub cap: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    /// Granted, and not arrived.
    promised: usize,
    waiting: bool,
}

/// `K` names a connection.
#[derive(Debug)]
pub struct Ledger<K> {
    accounts: BTreeMap<K, Account>,
    /// The sum of what each account is promised beyond [`STANDING`].
    reserved: usize,
    /// Requests in the order of their arrival. Each connection has at most one, for at most one
    /// frame's worth, so they take turns.
    queue: VecDeque<(K, Ask)>,
}

impl<K> Default for Ledger<K> {
    fn default() -> Self {
        Self { accounts: BTreeMap::new(), reserved: 0, queue: VecDeque::new() }
    }
}

impl Ask {
    /// The answer for a port with no socket, whose messages take no room.
    pub fn grant_unbound(self) -> u32 {
        self.need.min(MAX_FRAME as u32) + self.wish.min(STANDING as u32)
    }
}

impl<K: Copy + Ord> Ledger<K> {
    /// Whether some request has yet to be answered.
    #[inline]
    pub fn has_waiters(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Takes a request. Call [`Self::next_grant`] afterwards.
    pub fn ask(&mut self, who: K, ask: Ask) {
        if std::mem::replace(&mut self.accounts.entry(who).or_default().waiting, true) {
            return;
        }
        match ask.need {
            0 => self.queue.push_front((who, ask)),
            need => self.queue.push_back((who, Ask { need: need.min(MAX_FRAME as u32), ..ask })),
        }
    }

    /// The next grant to send. Call it until there is none, whenever there may be more room.
    pub fn next_grant(&mut self, Level { unread, cap }: Level) -> Option<(K, u32)> {
        let taken = unread + self.reserved;
        self.queue.front().filter(|(_, ask)| ask.need == 0 || taken < cap)?;
        // A sender that asks and never sends must not be able to take the whole port.
        let most = (cap / 2).max(MAX_FRAME + STANDING);
        let may_have = |(who, ask): &(K, Ask)| {
            ask.need == 0 || self.accounts.get(who).is_none_or(|account| account.promised < most)
        };
        let (who, ask) = self.queue.remove(self.queue.iter().position(may_have)?)?;
        let (need, others) = (ask.need as usize, self.accounts.len().max(2));
        let account = self.accounts.get_mut(&who)?;
        account.waiting = false;
        let promised = account.promised + need;

        let free = (cap / 2).saturating_sub(self.reserved).min(cap.saturating_sub(taken));
        let share = (cap / 2 / others).saturating_sub(promised).min(free.saturating_sub(need));
        let standing = if unread < cap { STANDING.saturating_sub(promised) } else { 0 };
        // Those who are waiting come before anybody's wishes.
        let extra = if self.queue.is_empty() { share.max(standing) } else { standing };
        let extra = extra.min(ask.wish as usize);
        self.change(who, |_| promised + extra);
        Some((who, (need + extra) as u32))
    }

    /// Frames of this many bytes have been delivered.
    #[inline]
    pub fn arrived(&mut self, who: K, bytes: usize) {
        self.change(who, |promised| promised.saturating_sub(bytes));
    }

    /// A connection has given back its room. Returns whether it still waits for more.
    pub fn release(&mut self, who: K) -> bool {
        self.change(who, |_| 0);
        let waiting = self.accounts.get(&who).is_some_and(|account| account.waiting);
        if !waiting {
            self.accounts.remove(&who);
        }
        waiting
    }

    /// A connection's link is gone.
    pub fn void(&mut self, who: K) {
        if self.release(who) {
            self.accounts.remove(&who);
            self.queue.retain(|&(other, _)| other != who);
        }
    }

    /// The requests that are unanswered when the port's socket closes.
    pub fn into_waiters(self) -> impl Iterator<Item = (K, Ask)> {
        self.queue.into_iter()
    }

    #[inline]
    fn change(&mut self, who: K, promise: impl FnOnce(usize) -> usize) {
        if let Some(Account { promised, .. }) = self.accounts.get_mut(&who) {
            self.reserved -= promised.saturating_sub(STANDING);
            *promised = promise(*promised);
            self.reserved += promised.saturating_sub(STANDING);
        }
    }
}
