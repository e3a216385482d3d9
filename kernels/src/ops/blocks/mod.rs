//! Moves blocks of one matrix to their places in another, as for a block-diagonal one.

use bytemuck::Zeroable;

use super::check::Check;
use super::launch::{Matrix, Source, adds, source};
use super::rows::{Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("blocks");

/// In one launch. The same as in kernel.cu.
const MOST_BLOCKS: usize = 4;

/// Each pair is a row and a column.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, Zeroable)]
pub struct Block {
    /// Its first element in the source.
    pub from: [u32; 2],
    /// The same in the destination.
    pub to: [u32; 2],
    /// Its sides.
    pub shape: [u32; 2],
}

/// Writes or adds a matrix that is `factor` times these `blocks` of `src`, and zero elsewhere. The types may differ.
pub fn place_blocks(stream: &Stream, src: View, blocks: &[Block], factor: f32, dst: View, write: Write) -> Result<()> {
    let check = &Check::new("place_blocks", stream);
    check.float("src", src)?;
    check.float("dst", dst)?;
    check.output("dst", dst)?;
    check.apart(&[("src", src), ("dst", dst)])?;
    for block in blocks {
        let is_inside = |first: [u32; 2], view: View| {
            let end = |side: usize| first[side] as usize + block.shape[side] as usize;
            end(0) <= view.rows() && end(1) <= view.cols()
        };
        ensure!(is_inside(block.from, src) && is_inside(block.to, dst), "{block:?} lies outside {src:?} or {dst:?}");
    }
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("place_blocks", src.dtype()).second_type(dst.dtype());
        for first in (0..blocks.len().max(1)).step_by(MOST_BLOCKS) {
            let some: [Block; MOST_BLOCKS] =
                std::array::from_fn(|at| blocks.get(first + at).copied().unwrap_or(Block::zeroed()));
            let add = adds(if first == 0 { write } else { Write::Add });
            kernel.over(
                cuda,
                dst,
                8,
                &[&Matrix::of(src), &some, &factor, &Matrix::of(dst), &dst.rows(), &dst.cols(), &add],
            )?;
        }
        return Ok(());
    }
    let [src, dst] = Rows::all([src, dst]);
    let blocks = blocks.to_vec();
    on_cpu(stream, move |pool| {
        let [rows, cols] = dst.shape();
        pool.for_tasks(rows, cols, cols, |row, [values, buffer]| {
            match write {
                Write::Set => values.fill(0.0),
                Write::Add => dst.load(row, 0, values),
            }
            for block in &blocks {
                let [from, to, shape] = [block.from, block.to, block.shape].map(|pair| pair.map(|side| side as usize));
                if (to[0]..to[0] + shape[0]).contains(&row) {
                    let given = src.read(from[0] + row - to[0], from[1], &mut buffer[..shape[1]]);
                    for (value, given) in values[to[1]..].iter_mut().zip(given) {
                        *value = given.mul_add(factor, *value);
                    }
                }
            }
            dst.store(row, 0, values);
        });
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::testing::in_every_setting;
    use crate::test_support::on_both_devices;
    use crate::{DType, Device};

    fn blocks_land_in_their_places_and_the_rest_is_zero(device: &Device) {
        in_every_setting(device, |fixture| {
            // More than one launch takes, each with three rows of the source and columns of its own.
            let blocks = [0, 1, 2, 3, 4].map(|at| Block { from: [3 * at, 1], to: [4 * at + 1, 2 * at], shape: [3, 2] });
            let src = fixture.random([15, 3], 1.0);
            for write in [Write::Set, Write::Add] {
                let dst = fixture.random_of(DType::F32, [21, 11], 1.0);
                place_blocks(fixture.device.stream(), src.view(), &blocks, 1.5, dst.view(), write).unwrap();
                let mut expected = if write == Write::Add { dst.values.clone() } else { vec![0.0; 21 * 11] };
                for (row, col) in (0..15).flat_map(|row| [(row, 0), (row, 1)]) {
                    expected[(row + row / 3 + 1) * 11 + row / 3 * 2 + col] += 1.5 * src.values[3 * row + 1 + col];
                }
                fixture.expect(&dst, &expected, 1.0);
            }
        });
    }

    on_both_devices!(blocks_land_in_their_places_and_the_rest_is_zero);
}
