//! The weight gradients of all of a rank's experts at once.

use flatshard_kernels::ops::Groups;
use flatshard_kernels::{DType, Result, View, Write, ensure};

use super::main_grad::{MainGrad, Target};
use crate::layout::ParamInfo;

impl MainGrad<'_> {
    /// Adds each group's `dyᵀ · x` to its expert's rows. An expert without rows gets a gradient of zeros.
    pub fn accumulate_grouped_matmul(self, groups: Groups<'_>, dy: View<'_>, x: View<'_>) -> Result<()> {
        let ParamInfo { rows, cols, .. } = self.info;
        let count = groups.count();
        ensure!(
            [count * dy.cols(), x.cols()] == [rows, cols] && rows * cols > 0,
            "the gradient of {} is [{rows}, {cols}], which {count} products {dy:?}ᵀ · {x:?} do not give",
            self.name
        );
        let plan = &self.executor.plan;
        match self.open() {
            Target::Nowhere => Ok(()),
            _ if !plan.options.fusion => {
                let temporary = self.views.write(plan.unfused)?;
                let whole_elements = temporary.slice(0..temporary.len() / size_of::<f32>() * size_of::<f32>())?;
                self.accumulate_in_parts(groups, dy, x, whole_elements.reinterpret(DType::F32)?)
            }
            Target::Bucket(bucket) => {
                self.dense(bucket, |grad, write| groups.weight_grad(self.stream(), dy, x, grad, write))
            }
            Target::Owners => self.accumulate_in_parts(groups, dy, x, self.owners().free_room()?),
        }
    }

    /// Through `room`: as many experts at a time as it holds, or else some rows of one.
    fn accumulate_in_parts(self, groups: Groups<'_>, dy: View<'_>, x: View<'_>, room: View<'_>) -> Result<()> {
        let expert_rows = dy.cols();
        let room_rows = (room.len() / x.cols()).max(1);
        let experts_at_once = (room_rows / expert_rows).max(1);
        // Hopper's kernel wants aligned columns of `dy`.
        let rows_at_once = if room_rows >= expert_rows { expert_rows } else { 1 << room_rows.ilog2() };
        for first_expert in (0..groups.count()).step_by(experts_at_once) {
            let some = groups.slice(first_expert..groups.count().min(first_expert + experts_at_once))?;
            for first_row in (0..expert_rows).step_by(rows_at_once) {
                let dy = dy.slice_cols(first_row..expert_rows.min(first_row + rows_at_once))?;
                let rows = some.count() * dy.cols();
                let product = room.slice(0..rows * x.cols())?.reshape(rows, x.cols())?;
                some.weight_grad(self.stream(), dy, x, product, Write::Set)?;
                let start = first_expert * expert_rows + first_row;
                self.slice_rows(start..start + rows)?.accumulate(product)?;
            }
        }
        Ok(())
    }
}
