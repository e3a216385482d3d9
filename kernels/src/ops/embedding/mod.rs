//! Looking rows up by id, and the scatter that is its gradient.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::launch::{Matrix, Source, address, adds, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::{IGNORED, simd};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("embedding");

/// Writes or adds row `ids[t]` of `table` to row `t` of `out`.
///
/// `ids` is contiguous, in u32. [`IGNORED`] stands for a row of zeros. Any other id beyond the table is an error on a
/// CPU, and gives a row of NaN on a GPU.
pub fn embedding(stream: &Stream, table: View, ids: View, out: View, write: Write) -> Result<()> {
    let check = &Check::new("embedding", stream);
    let known = table.rows();
    let ids = check_lookup(check, table, ids, out)?;
    check.output("out", out)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("embedding", out.dtype()).second_type(table.dtype());
        let table = Matrix::of(table);
        let rows = Matrix::of(out);
        return kernel.over(
            cuda,
            out,
            8,
            &[&table, &address(ids), &rows, &known, &out.rows(), &out.cols(), &adds(write)],
        );
    }
    let [table, ids, out] = Rows::all([table, ids, out]);
    on_cpu(stream, move |pool| {
        let ids = ids.indices("embedding: id", known, Some(IGNORED))?;
        pool.for_pieces(out.shape(), PIECE, |row, cols, [values, buffer]| {
            let values = match ids[row] {
                IGNORED => {
                    values.fill(0.0);
                    values
                }
                id => table.read(id as usize, cols.start, values),
            };
            out.write(row, cols.start, values, buffer, write);
        });
        Ok(())
    })
}

/// Adds row `t` of `d_out` to row `ids[t]` of `d_table` (fp32), in the order of `t` on every device.
///
/// Tokens whose id is [`IGNORED`] are left out.
pub fn embedding_backward(stream: &Stream, d_out: View, ids: View, d_table: View) -> Result<()> {
    let check = &Check::new("embedding_backward", stream);
    let known = d_table.rows();
    let ids = check_lookup(check, d_table, ids, d_out)?;
    let tokens = d_out.rows();
    let width = d_out.cols();
    check.matrix("d_table", d_table, DType::F32, [known, width])?;
    check.output("d_table", d_table)?;
    ensure!(
        i32::try_from(tokens).is_ok(),
        "embedding_backward: {tokens} tokens are more than the limit of {}",
        i32::MAX
    );
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("embedding_backward", d_out.dtype()).second_type(d_out.dtype());
        let d_out = Matrix::of(d_out);
        let d_table = Matrix::of(d_table);
        let count = tokens as u32;
        return kernel.launch(
            cuda,
            [tokens, width.div_ceil(2048)],
            256,
            &[&d_out, &address(ids), &d_table, &known, &count, &width],
        );
    }
    let [d_out, ids, d_table] = Rows::all([d_out, ids, d_table]);
    on_cpu(stream, move |pool| {
        let ids = ids.indices("embedding_backward: id", known, Some(IGNORED))?;
        // Threads share out the columns, so that each element keeps its order.
        pool.for_pieces([1, width], PIECE, |_, cols, [buffer]| {
            for (token, &id) in ids.iter().enumerate().filter(|(_, id)| **id != IGNORED) {
                let d = d_out.read(token, cols.start, buffer);
                d_table.modify(id as usize, cols.clone(), |sums| simd::add_to(sums, d));
            }
        });
        Ok(())
    })
}

/// Returns the ids as one row.
fn check_lookup<'a>(check: &Check, table: View, ids: View<'a>, rows: View) -> Result<View<'a>> {
    check.float("the table", table)?;
    check.float("the tokens' rows", rows)?;
    check.matrix("the tokens' rows", rows, rows.dtype(), [ids.len(), table.cols()])?;
    check.apart(&[("the table", table), ("the tokens' rows", rows), ("ids", ids)])?;
    check.flat("ids", ids, DType::U32, rows.rows())
}
