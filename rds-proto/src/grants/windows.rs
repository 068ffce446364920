//! The sender's half: the room that one connection has at each of its peer's ports.

use rustc_hash::FxHashMap;

use super::{Ask, Frame, MAX_FRAME, STANDING};

/// The most room that a sender wishes for: the largest send buffer, twice.
const MAX_WISH: usize = 32 << 20;

#[derive(Clone, Copy, Debug)]
struct Window {
    room: usize,
    /// The room that it last wished to have. Each request doubles it.
    wish: usize,
    /// With less room than this it asks ahead, so that a stream never has to wait.
    low: usize,
    /// A request is unanswered. There is one at a time.
    asking: bool,
    /// The peer has set room aside for it.
    granted: bool,
    /// Bytes spent since the last review.
    spent: usize,
    /// The sequence of the last message.
    last: u64,
}

impl Window {
    const fn with(room: usize) -> Self {
        let (wish, low) = (STANDING, STANDING / 2);
        Self { room, wish, low, asking: false, granted: false, spent: 0, last: 0 }
    }

    fn ask(&mut self, port: u16, need: usize) -> Frame {
        self.wish = (2 * self.wish).max(4 * need).min(MAX_WISH);
        self.asking = true;
        let wish = self.wish.saturating_sub(self.room + need);
        Frame::Ask(port, Ask { need: need as u32, wish: wish as u32 })
    }

    /// Keeps no more than the standing grant.
    fn give_up(&mut self) {
        *self = Self { asking: self.asking, ..Self::with(self.room.min(STANDING)) };
    }
}

/// A port that is not listed has the standing grant.
#[derive(Debug, Default)]
pub(crate) struct Windows {
    /// The port that was used last. Most connections have only one, and keeping it out of the map
    /// saves a daemon with many connections two cache misses for each.
    latest: Option<(u16, Window)>,
    others: FxHashMap<u16, Window>,
}

impl Windows {
    #[inline]
    fn at(&mut self, port: u16) -> &mut Window {
        if let Some((other, window)) = self.latest.take_if(|(latest, _)| *latest != port) {
            self.others.insert(other, window);
        }
        let listed = || (port, self.others.remove(&port).unwrap_or(Window::with(STANDING)));
        &mut self.latest.get_or_insert_with(listed).1
    }

    fn listed(&mut self, port: u16) -> Option<&mut Window> {
        match &mut self.latest {
            Some((latest, window)) if *latest == port => Some(window),
            _ => self.others.get_mut(&port),
        }
    }

    #[inline]
    fn get(&self, port: u16) -> Option<&Window> {
        match &self.latest {
            Some((latest, window)) if *latest == port => Some(window),
            _ => self.others.get(&port),
        }
    }

    #[inline]
    pub(crate) fn room(&self, port: u16) -> usize {
        self.get(port).map_or(STANDING, |window| window.room)
    }

    pub(crate) fn is_asking(&self, port: u16) -> bool {
        self.get(port).is_some_and(|window| window.asking)
    }

    /// Takes room for messages up to the sequence `last`. If it `may_ask`, it does so in good time.
    #[inline]
    pub(crate) fn spend(
        &mut self,
        port: u16,
        bytes: usize,
        last: u64,
        may_ask: bool,
    ) -> Option<Frame> {
        let window = self.at(port);
        window.room = window.room.saturating_sub(bytes);
        (window.spent, window.last) = (window.spent.saturating_add(bytes), last);
        (window.room < window.low && !window.asking && may_ask).then(|| window.ask(port, 0))
    }

    /// Takes back the room of messages that will not be written after all.
    pub(crate) fn refund(&mut self, port: u16, bytes: usize) {
        self.listed(port).into_iter().for_each(|window| window.room += bytes);
    }

    /// Asks for whatever is missing for messages of this many bytes.
    pub(crate) fn ask(&mut self, port: u16, bytes: usize) -> Option<Frame> {
        let window = self.at(port);
        let need = bytes.min(MAX_FRAME).saturating_sub(window.room);
        (need > 0 && !window.asking).then(|| window.ask(port, need))
    }

    /// Returns whether it had been asked for.
    pub(crate) fn take_grant(&mut self, port: u16, bytes: u32) -> bool {
        let Some(window) = self.listed(port).filter(|window| window.asking) else {
            return false;
        };
        window.room = window.room.saturating_add(bytes as usize);
        (window.low, window.asking, window.granted) = (window.room / 2, false, true);
        true
    }

    /// Leaves a port without even the standing grant.
    pub(crate) fn exhaust(&mut self, port: u16) {
        self.at(port).room = 0;
    }

    /// The link is gone. What was spent of the standing grant stays spent, or each new link would
    /// add as much again to a port that nobody reads.
    pub(crate) fn void(&mut self) {
        for window in
            self.others.values_mut().chain(self.latest.iter_mut().map(|(_, window)| window))
        {
            window.asking = false;
            window.give_up();
        }
    }

    /// Gives back the room that was hardly used since the last call. A port that was not used at
    /// all returns to the standing grant, unless it `is_full`.
    pub(crate) fn review(
        &mut self,
        written: u64,
        is_full: impl Fn(u16) -> bool,
        mut send: impl FnMut(Frame),
    ) {
        let mut keep = |port: u16, window: &mut Window| {
            let spent = std::mem::take(&mut window.spent);
            // A release must not overtake the messages that the room was set aside for.
            if window.granted && spent <= window.room / 4 && window.last <= written {
                send(Frame::Release(port));
                window.give_up();
            }
            spent > 0 || window.granted || window.asking || is_full(port)
        };
        self.latest.take_if(|(port, window)| !keep(*port, window));
        self.others.retain(|&port, window| keep(port, window));
        self.others.shrink_to(2 * self.others.len());
    }
}
