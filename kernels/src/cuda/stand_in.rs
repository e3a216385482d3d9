//! A stand-in for a GPU's context, which runs nothing and notes the kernels that it is asked for.
//!
//! Which variant of a kernel runs follows from shapes, types and alignments, deep inside each operation. Only doing the
//! work tells reliably. On a stand-in that takes no memory, and a few milliseconds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::{Context, Program};

/// As `cuMemAlloc` aligns.
const ALIGNMENT: u64 = 512;

pub(super) struct StandIn {
    pub(super) real: Arc<Context>,
    next_address: AtomicU64,
    programs: Mutex<Vec<Program>>,
}

impl StandIn {
    pub(super) fn new(real: Arc<Context>) -> Self {
        Self { real, next_address: AtomicU64::new(ALIGNMENT), programs: Mutex::default() }
    }

    /// An address with no memory behind it. Allocations lie apart, since operations check their views for overlaps.
    pub(super) fn allocate(&self, bytes: usize) -> u64 {
        self.next_address.fetch_add((bytes as u64).next_multiple_of(ALIGNMENT), Ordering::Relaxed)
    }

    pub(super) fn note(&self, program: &Program) {
        let mut programs = self.programs.lock();
        if !programs.contains(program) {
            programs.push(program.clone());
        }
    }

    pub(super) fn programs(&self) -> Vec<Program> {
        self.programs.lock().clone()
    }
}
