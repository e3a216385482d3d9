//! Matrix products on a CPU, in fp32 whatever the matrices hold.
//!
//! Each thread computes parts of the output (`part.rs`): it copies blocks of the operands into its cache (`pack.rs`) and
//! sums tiles in registers (`tile.rs`). Threads share no buffer, and one that runs out of parts takes over rows of
//! another's (`progress.rs`).

mod pack;
mod part;
mod product;
mod progress;
#[cfg(test)]
mod tests;
mod tile;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::pack::Factor;
use self::part::{HELD_ROWS, most_cols};
use self::product::{DEPTH, Product, edge};
use self::progress::{Part, Progress};
use crate::ops::rows::{Rows, on_cpu};
use crate::{DType, Operand, Result, Stream, View, Write};

/// The fewest multiplications that are worth a thread.
const THREAD_WORK: usize = 1 << 21;

/// A side is cut into no more parts than it has of the widest tiles.
const NARROWEST_PART: usize = 48;

impl Product {
    /// How many threads share each side of the output, so that the one with the largest cell ends soonest.
    fn grid(&self, threads: usize) -> [usize; 2] {
        let [m, n] = self.out.shape();
        let threads = threads.min((m * n).saturating_mul(self.depth) / THREAD_WORK).max(1);
        // Fetching an element takes as long as so many multiplications, and packing it longer.
        let fetch = 8;
        let pack = 24;
        let cost = |&[down, across]: &[usize; 2]| {
            let [rows, cols] = [(m, down), (n, across)].map(|(len, parts)| edge(len, parts, 1));
            rows * cols + cols * pack + rows * if self.left.needs_no_packing() { fetch } else { pack }
        };
        let most = [m, n].map(|len| len.div_ceil(NARROWEST_PART));
        (1..=threads.min(most[0])).map(|down| [down, (threads / down).min(most[1])]).min_by_key(cost).unwrap_or([1, 1])
    }

    /// The cells of `grid`, cut further until they fit a thread's buffers.
    fn parts(&self, [down, across]: [usize; 2]) -> Vec<Part> {
        let [m, n] = self.out.shape();
        let most_rows = if self.out.host().dtype == DType::F32 { m } else { HELD_ROWS };
        let cut = |len: usize, most: usize, cells: usize| {
            let parts = len.div_ceil(most).next_multiple_of(cells);
            (0..parts).map(move |index| edge(len, parts, index)..edge(len, parts, index + 1))
        };
        let part = |rows, cols| Part { rows, cols, passes: 0..self.depth.div_ceil(DEPTH) };
        let row_of_parts = |rows: Range<usize>| cut(n, most_cols(), across).map(move |cols| part(rows.clone(), cols));
        cut(m, most_rows, down).flat_map(row_of_parts).collect()
    }
}

pub(super) fn matmul(stream: &Stream, a: Operand, b: Operand, out: View, write: Write) -> Result<()> {
    let left = Factor::left(a);
    let right = Factor::right(b);
    let product = Product { left, right, depth: a.shape().1, out: Rows::new(out), write };
    on_cpu(stream, move |pool| {
        let grid = product.grid(pool.0.count());
        let failure = OnceLock::new();
        let parts = product.parts(grid);
        let started = AtomicUsize::new(0);
        let threads: Vec<Slot> = (0..grid[0] * grid[1]).map(|_| Slot::default()).collect();
        pool.0.for_each(threads.len(), |thread| {
            while let Some(part) = parts.get(started.fetch_add(1, Relaxed)).cloned().or_else(|| take_over(&threads)) {
                // SAFETY: the stream's order gives the output to this job, it overlaps no input, and each part has one
                // thread at a time.
                if let Err(error) = unsafe { part::compute(&product, part, &threads[thread].0) } {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    })
}

/// A thread's progress, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Slot(Mutex<Progress>);

/// Relieves the thread that can spare most.
fn take_over(threads: &[Slot]) -> Option<Part> {
    loop {
        let offers = threads.iter().filter_map(|slot| Some((slot.0.lock().spare()?.work(), slot)));
        let (_, slot) = offers.max_by_key(|&(work, _)| work)?;
        if let Some(part) = slot.0.lock().give() {
            return Some(part);
        }
    }
}
