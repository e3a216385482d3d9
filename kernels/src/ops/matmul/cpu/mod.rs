//! Matrix products on a CPU, in fp32 whatever the matrices hold.
//!
//! Each thread computes parts of the output (`part.rs`): it copies blocks of the operands into its cache (`pack.rs`) and
//! sums tiles in registers (`tile.rs`). Threads share no buffer, so none waits for another.

mod pack;
mod part;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::OnceLock;

use self::pack::Factor;
use crate::ops::rows::{Rows, on_cpu};
use crate::{Operand, Result, Stream, View, Write};

/// The fewest multiplications that are worth a thread.
const THREAD_WORK: usize = 1 << 21;

/// A side is cut into no more parts than it has of the widest tiles.
const NARROWEST_PART: usize = 48;

/// A checked product inside a queued job.
struct Product {
    left: Factor,
    right: Factor,
    depth: usize,
    out: Rows,
    write: Write,
}

impl Product {
    /// How many parts the output is cut into along each side, so that the thread with the largest ends soonest.
    fn grid(&self, threads: usize) -> [usize; 2] {
        let [m, n] = self.out.shape();
        let threads = threads.min((m * n).saturating_mul(self.depth) / THREAD_WORK).max(1);
        // Fetching an element takes as long as so many multiplications, and packing it longer.
        let (fetch, pack) = (8, 24);
        let cost = |&[down, across]: &[usize; 2]| {
            let [rows, cols] = [(m, down), (n, across)].map(|(len, parts)| edge(len, parts, 1));
            rows * cols + cols * pack + rows * if self.left.needs_no_packing() { fetch } else { pack }
        };
        let most = [m, n].map(|len| len.div_ceil(NARROWEST_PART));
        (1..=threads.min(most[0])).map(|down| [down, (threads / down).min(most[1])]).min_by_key(cost).unwrap_or([1, 1])
    }
}

/// Where part `index` of a side starts. The first part is the largest.
fn edge(len: usize, parts: usize, index: usize) -> usize {
    (len.div_ceil(16) * index).div_ceil(parts).saturating_mul(16).min(len)
}

pub(super) fn matmul(stream: &Stream, a: Operand, b: Operand, out: View, write: Write) -> Result<()> {
    let (left, right) = (Factor::left(a), Factor::right(b));
    let product = Product { left, right, depth: a.shape().1, out: Rows::new(out), write };
    on_cpu(stream, move |pool| {
        let ([m, n], [down, across], failure) = (product.out.shape(), product.grid(pool.0.count()), OnceLock::new());
        let piece = |len, parts, index| edge(len, parts, index)..edge(len, parts, index + 1);
        pool.0.for_each(down * across, |index| {
            let (rows, cols) = (piece(m, down, index / across), piece(n, across, index % across));
            // SAFETY: the stream's order gives the output to this job, it overlaps no input, and no two parts overlap.
            if let Err(error) = unsafe { part::compute(&product, rows, cols) } {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    })
}
