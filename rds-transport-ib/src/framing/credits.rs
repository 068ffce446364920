//! One credit is one posted receive buffer, and pays for one SEND.

/// Data leaves this many credits unspent, so that both sides can still grant their own. With only
/// one, two stopped readers would hand their last credits back and forth for ever.
const RESERVE: u32 = 2;

/// Both directions of one link. Either may be free of credits.
#[derive(Debug)]
pub struct Credits {
    /// What this side may still send; `None` if the peer sets no limit.
    mine: Option<u32>,
    /// What the peer has left, as far as this side can see; `None` if it was offered none.
    theirs: Option<u32>,
    /// Buffers posted and not yet granted.
    owed: u32,
    /// Owing this many is worth a SEND of its own.
    threshold: u32,
}

impl Credits {
    /// Takes the initial credits of both sides' private data, and how many buffers are posted.
    pub fn new(given: u32, offered: u32, posted: u32) -> Self {
        Self {
            mine: (given > 0).then_some(given),
            theirs: (offered > 0).then_some(offered),
            owed: posted.saturating_sub(offered),
            threshold: (posted / 2).max(RESERVE),
        }
    }

    pub fn limit_sending(&self) -> bool {
        self.mine.is_some()
    }

    #[inline]
    pub fn allow_data(&self) -> bool {
        self.mine.is_none_or(|mine| mine > RESERVE)
    }

    /// Whether to send a header just for the credits that it grants.
    #[inline]
    pub fn update_is_due(&self) -> bool {
        let wanted = |theirs| self.owed >= self.threshold || (theirs == 0 && self.owed > 0);
        self.theirs.is_some_and(wanted) && self.mine != Some(0)
    }

    /// Pays for a SEND, and returns what its header grants.
    #[inline]
    pub fn spend(&mut self) -> u8 {
        self.mine = self.mine.map(|mine| mine - 1);
        let Some(theirs) = &mut self.theirs else { return 0 };
        let granted = u8::try_from(self.owed).unwrap_or(u8::MAX);
        self.owed -= u32::from(granted);
        *theirs += u32::from(granted);
        granted
    }

    /// A SEND has arrived whose header grants this many.
    #[inline]
    pub fn arrived(&mut self, granted: u8) {
        self.mine = self.mine.map(|mine| mine.saturating_add(granted.into()));
        self.theirs = self.theirs.map(|theirs| theirs.saturating_sub(1));
    }

    #[inline]
    pub fn posted(&mut self, buffers: u32) {
        self.owed = self.owed.saturating_add(buffers);
    }
}
