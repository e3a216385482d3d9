//! Adding into a gradient whose shards lie in the memory of several ranks, while those ranks add into it too.
//!
//! | what is added | a Hopper GPU | another GPU | a CPU |
//! |---|---|---|---|
//! | a 16-bit product | the matmul's epilogue, by TMA | as below | as below |
//! | any other product | into a local buffer, a few rows at a time, and then as below | the same | the same |
//! | a matrix, or its rows by id | one kernel of atomic adds | the same | plain adds, under a lock for each stripe |

mod cpu;
mod segments;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub use self::cpu::LOCKS;
use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::matmul::matmul;
use super::matmul::ragged::tail_and_body;
use crate::operand::OperandInternals;
use crate::stream::StreamInternals;
use crate::{DType, Flags, Operand, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("sharded");

/// The most ranks that a matrix may be cut across.
pub const MAX_OWNERS: usize = 128;

/// [`ShardedMatrix::add_product`] is at full speed with a staging buffer of at least this many rows.
pub const STAGED_ROWS: usize = 256;

/// The columns that one block of the kernel takes.
const BLOCK_COLS: usize = 2048;

/// One rank's shard of a flat bucket.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    /// Contiguous, in fp32.
    pub shard: View<'a>,
    /// That rank's flags. On a CPU, the first [`LOCKS`] of them guard the shard.
    pub locks: &'a Flags,
}

/// A matrix within a flat bucket that is cut into equal shards. Any number of ranks may add into it at once.
#[derive(Clone, Copy)]
pub struct ShardedMatrix<'a> {
    owners: &'a [Owner<'a>],
    /// Which of the owners this rank is.
    own: usize,
    /// Where it starts in the bucket.
    first: usize,
    rows: usize,
    cols: usize,
}

/// Mirrors `Shards` in kernel.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Shards {
    of: [u64; MAX_OWNERS],
    len: usize,
}

impl<'a> ShardedMatrix<'a> {
    /// The `[rows, cols]` elements from element `first` of the bucket on, as rank `own` among the `owners` sees them.
    pub fn new(owners: &'a [Owner<'a>], own: usize, first: usize, [rows, cols]: [usize; 2]) -> Result<Self> {
        ensure!(own < owners.len() && owners.len() <= MAX_OWNERS, "a gradient has 1 to {MAX_OWNERS} owners");
        let len = owners[0].shard.len();
        let is_shard = |view: View| view.dtype() == DType::F32 && view.rows() == 1 && view.len() == len;
        ensure!(len > 0 && owners.iter().all(|owner| is_shard(owner.shard)), "the shards are not equal rows of fp32");
        let end = rows.saturating_mul(cols).saturating_add(first);
        ensure!(end <= len * owners.len(), "[{rows}, {cols}] from element {first} on passes the end of its bucket");
        Ok(Self { owners, own, first, rows, cols })
    }

    /// How many of its bytes other ranks own.
    pub fn remote_bytes(&self) -> usize {
        let len = self.shard_len();
        let end = self.first + self.rows * self.cols;
        let own = end.min((self.own + 1) * len).saturating_sub(self.first.max(self.own * len));
        (self.rows * self.cols - own) * size_of::<f32>()
    }

    /// Some of its rows.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        ensure!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} are outside {}", self.rows);
        Ok(Self { first: self.first + rows.start * self.cols, rows: rows.len(), ..self })
    }

    /// Adds a matrix of its shape, in any float type.
    pub fn add(&self, stream: &Stream, src: View) -> Result<()> {
        let check = &Check::new("add_to_owners", stream);
        check.matrix("the gradient", src, src.dtype(), [self.rows, self.cols])?;
        // As one row, narrow matrices keep whole warps busy.
        let [src] = super::flatten([src])?;
        Self { rows: src.rows(), cols: src.cols(), ..*self }.add_checked(check, stream, src, None)
    }

    /// Adds row `t` of `src` to row `ids[t]`, as [`embedding_backward`](super::embedding_backward) does.
    pub fn add_rows(&self, stream: &Stream, src: View, ids: View) -> Result<()> {
        let check = &Check::new("add_rows_to_owners", stream);
        check.matrix("the tokens' rows", src, src.dtype(), [ids.len(), self.cols])?;
        let ids = check.flat("ids", ids, DType::U32, src.rows())?;
        self.add_checked(check, stream, src, Some(ids))
    }

    /// Adds `dyᵀ · x`. `staging` is fp32 memory for at least one of its rows, and for FP8 inputs at least 16.
    pub fn add_product(&self, stream: &Stream, dy: Operand, x: Operand, staging: View) -> Result<()> {
        let &Self { rows, cols, .. } = self;
        let (tokens, _) = x.shape();
        let fits = dy.shape() == (tokens, rows) && x.shape() == (tokens, cols);
        ensure!(fits, "{:?}ᵀ · {:?} does not give [{rows}, {cols}]", dy.shape(), x.shape());
        if rows * cols == 0 || tokens == 0 {
            return Ok(());
        }
        ensure!(staging.dtype() == DType::F32 && staging.len() >= cols, "{staging:?} cannot hold {cols} of fp32");
        self.check_shards(stream)?;
        if stream.cuda().is_some()
            && dy.dtype().size() == 2
            && !dy.transposed
            && let Some(parts) = tail_and_body(dy.view)
        {
            let add = |rows: Range<usize>| {
                self.slice_rows(rows.clone())?.add_product(stream, dy.slice_cols(rows)?, x, staging)
            };
            return parts.into_iter().try_for_each(add);
        }
        if segments::add_in_epilogue(self, stream, dy, x)? {
            return Ok(());
        }

        let parts = self.staged_parts(staging.len() / cols);
        // Each rank starts at another owner's rows.
        let first_part = parts.len() * self.own / self.owners.len();
        for part in parts.iter().cycle().skip(first_part).take(parts.len()) {
            let product = staging.slice(0..part.len() * cols)?.reshape(part.len(), cols)?;
            matmul(stream, dy.slice_cols(part.clone())?.t(), x, product, Write::Set)?;
            self.slice_rows(part.clone())?.add(stream, product)?;
        }
        Ok(())
    }

    /// Its rows in few, about equal parts of at most `room`. They are whole tiles, if there is room for one.
    fn staged_parts(&self, room: usize) -> Vec<Range<usize>> {
        let tile = [STAGED_ROWS, super::FP8_MULTIPLE].into_iter().find(|&tile| tile <= room).unwrap_or(1);
        let mut size = self.rows;
        if self.rows > room {
            let count = self.rows.div_ceil(room / tile * tile);
            size = self.rows.div_ceil(count).next_multiple_of(tile);
        }
        (0..self.rows).step_by(size).map(|start| start..self.rows.min(start + size)).collect()
    }

    fn shard_len(&self) -> usize {
        self.owners[0].shard.len()
    }

    fn check_shards(&self, stream: &Stream) -> Result<()> {
        self.owners.iter().try_for_each(|owner| stream.check_views("add_to_owners", &[], &[owner.shard]))
    }

    fn add_checked(&self, check: &Check, stream: &Stream, src: View, ids: Option<View>) -> Result<()> {
        check.float("the gradient", src)?;
        self.check_shards(stream)?;
        let Some(cuda) = stream.cuda() else { return cpu::add(self, stream, src, ids) };
        let mut shards = Shards { len: self.shard_len(), ..Shards::zeroed() };
        for (address, owner) in shards.of.iter_mut().zip(self.owners) {
            *address = owner.shard.address();
        }
        let blocks_per_row = src.cols().div_ceil(BLOCK_COLS);
        let blocks = src.rows() * blocks_per_row;
        let first_block = (blocks * self.own / self.owners.len()) as u32;
        let Self { first, rows, cols, .. } = self;
        SOURCE.kernel("add_to_owners", src.dtype()).launch(
            cuda,
            [blocks, 1],
            256,
            &[&Matrix::of(src), &address(ids), &shards, first, rows, cols, &(blocks_per_row as u32), &first_block],
        )
    }
}
