//! Rounds in shared memory: every member writes its slot, all meet, and every member reads the others'.
//!
//! Slots alternate, so one barrier a round is enough: whoever writes a slot again has met everybody once more, and
//! they had finished reading it before that.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use flatshard_kernels::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::segment::{FINGERPRINT_BYTES, Segment};
use crate::collective::Call;
use crate::control::{Control, Waiter};

/// A digest of the whole description, and as much of its text as fits.
type Fingerprint = (u64, [u8; FINGERPRINT_BYTES - 8]);

pub(super) struct Barrier {
    pub control: Arc<Control>,
    pub segment: Arc<Segment>,
    pub members: Vec<usize>,
    pub index: usize,
}

impl Barrier {
    pub fn new(control: &Arc<Control>, segment: Arc<Segment>, members: &[usize], index: usize) -> Self {
        control.mailbox.add_waiter(Arc::downgrade(&segment) as _);
        Self { control: control.clone(), segment, members: members.to_vec(), index }
    }

    /// The round whose slot this member may write now.
    pub fn next_round(&self) -> u64 {
        self.segment.arrivals(self.index).load(SeqCst) + 1
    }

    /// A collective's first barrier, which also checks that every member is in the same one.
    pub fn meet_and_compare(&self, call: &Call) -> Result<()> {
        let round = self.next_round();
        let description = call.description();
        let mut own: Fingerprint = (xxh3_64(description.as_bytes()), [0; _]);
        for (to, byte) in own.1.iter_mut().zip(description.bytes()) {
            *to = byte;
        }
        self.control.mailbox.set_last_collective(&call.label);
        // SAFETY: until it arrives, a member alone touches its fingerprint of this round, which is aligned and large enough.
        unsafe { self.segment.fingerprint(self.index, round).cast::<Fingerprint>().write(own) };
        self.meet(call)?;
        // SAFETY: all have arrived, and nobody writes this round's fingerprints before this member's next arrival.
        let fingerprint = |member| unsafe { &*self.segment.fingerprint(member, round).cast::<Fingerprint>() };
        let Some(other) = (1..self.members.len()).find(|member| fingerprint(*member).0 != fingerprint(0).0) else {
            return Ok(());
        };
        let [first, second] = [0, other].map(|member| {
            let text = String::from_utf8_lossy(&fingerprint(member).1);
            format!("{} is in {}", self.control.rank_table.get(self.members[member]), text.trim_end_matches('\0'))
        });
        Err(self.control.disagree(format!("ranks are out of step: {first}, but {second}")))
    }

    /// Arrives in the next round, and sleeps until everybody has.
    pub fn meet(&self, call: &Call) -> Result<()> {
        let round = self.next_round();
        let mailbox = &self.control.mailbox;
        let is_absent = |member: &usize| self.segment.arrivals(*member).load(SeqCst) < round;
        let absent = || (0..self.members.len()).filter(is_absent);
        self.segment.arrivals(self.index).store(round, SeqCst);
        if absent().next().is_none() {
            self.segment.wake();
            return Ok(());
        }
        let _waiting = mailbox.waiting(&call.label, false);
        loop {
            let seen = self.segment.bell().load(SeqCst);
            if absent().next().is_none() {
                return Ok(());
            }
            mailbox.check()?;
            // Asked again after it is known to have left, since it may have arrived and left in between.
            if let Some(gone) = absent().find(|member| mailbox.has_left(self.members[*member]) && is_absent(member)) {
                return Err(self.control.missed(self.members[gone], &call.label));
            }
            if !self.segment.sleep(seen, self.control.tick()) {
                self.control.still_waiting();
            }
        }
    }
}
