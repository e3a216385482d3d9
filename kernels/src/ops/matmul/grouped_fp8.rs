//! The experts' matmuls in FP8, with a scale for each row and for each expert's matrix.

use super::hopper::{Epilogue, GroupedGemm};
use super::{Groups, matmul};
use crate::ops::check::Check;
use crate::ops::fp8::apply_row_scales;
use crate::ops::{Activation, QuantizedRows, fill, glu};
use crate::stream::StreamInternals;
use crate::{DType, Error, Operand, Result, Stream, View, Write, ensure};

impl Groups<'_> {
    /// `out = x · Wᵀ` for each run, in bf16. `weights` is transposed, and its scale is a column with a row for each
    /// expert. Their matrices lie one below the other, or side by side.
    pub fn matmul_fp8(self, stream: &Stream, x: QuantizedRows, weights: Operand, out: View) -> Result<()> {
        let check = &Check::with_sizes("grouped_matmul", stream, &[out.rows(), x.codes.cols(), out.cols()]);
        let scales = self.check_fp8(check, x, weights, out)?;
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) = GroupedGemm::by_rows(cuda, Epilogue::Store16, self, operands(x, weights), out, None)
        {
            return gemm.launch(cuda);
        }
        fill(stream, x.workspace, 1.0)?;
        let sum_len = x.codes.cols();
        for (group, rows) in self.read(stream, out.rows())?.into_iter().enumerate() {
            let weight = match weights.view.cols() > sum_len {
                true => weights.view.slice_cols(group * sum_len..(group + 1) * sum_len)?,
                false => weights.view.slice_rows(group * out.cols()..(group + 1) * out.cols())?,
            };
            let weight = weight.scaled(scales.slice_rows(group..group + 1)?).t();
            let out = out.slice_rows(rows.clone())?;
            matmul(stream, x.codes.slice_rows(rows.clone())?.scaled(x.workspace), weight, out, Write::Set)?;
            apply_row_scales(stream, out, x.scales.slice_rows(rows)?)?;
        }
        Ok(())
    }

    /// The same into `gate_up`, and then [`glu`] of that into `out`, whose rows outside the runs may be written too.
    pub fn matmul_glu_fp8(
        self,
        stream: &Stream,
        kind: Activation,
        x: QuantizedRows,
        weights: Operand,
        gate_up: View,
        out: View,
    ) -> Result<()> {
        let operands = operands(x, weights);
        if let Some(cuda) = stream.cuda().filter(|_| kind.hides_in_matmul())
            && let Some(gemm) = GroupedGemm::by_rows(cuda, Epilogue::Glu(kind), self, operands, out, Some(gate_up))
        {
            let check = &super::gated::check("grouped_matmul_glu", stream, operands, gate_up, out)?;
            self.check_fp8(check, x, weights, gate_up)?;
            check.apart(&[("offsets", self.offsets), ("out", out)])?;
            return gemm.launch(cuda);
        }
        self.matmul_fp8(stream, x, weights, gate_up)?;
        glu(stream, kind, gate_up, out)
    }

    /// Returns the experts' scales.
    fn check_fp8<'w>(self, check: &Check, x: QuantizedRows, weights: Operand<'w>, out: View) -> Result<View<'w>> {
        let sum_len = x.codes.cols();
        let scales = weights.scale.ok_or_else(|| Error::invalid("grouped_matmul: FP8 weights need their scales"))?;
        ensure!(weights.transposed, "grouped_matmul: FP8 is multiplied only as a · bᵀ");
        let shape = match weights.view.cols() > sum_len {
            true => [out.cols(), self.count() * sum_len],
            false => [self.count() * out.cols(), sum_len],
        };
        check.matrix("weights", weights.view, DType::F8E4M3, shape)?;
        check.matrix("the experts' scales", scales, DType::F32, [self.count(), 1])?;
        check.matrix("x", x.codes, DType::F8E4M3, [out.rows(), sum_len])?;
        check.flat("the rows' scales", x.scales, DType::F32, out.rows())?;
        check.matrix("out", out, DType::BF16, [out.rows(), out.cols()])?;
        self.check_output(check, [x.codes, weights.view], out)?;
        self.check_output(check, [x.scales, scales], out)?;
        Ok(scales)
    }
}

fn operands<'a>(x: QuantizedRows<'a>, weights: Operand<'a>) -> [Operand<'a>; 2] {
    [x.codes.scaled(x.scales), weights]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::ops::testing::Fixture;
    use crate::ops::{fit_row_scales, quantize_rows, transpose};
    use crate::test_support::on_both_devices;

    const OFFSETS: [u32; 5] = [0, 64, 64, 384, 448];
    const ROWS: usize = 450;
    const COUNT: usize = OFFSETS.len() - 1;

    /// Small integers times a power of two for each run of `run` elements, so that FP8 rounds nothing. One scale for all
    /// would lose the smallest runs.
    fn exact_values(fixture: &mut Fixture, len: usize, run: usize) -> Vec<f64> {
        let factor = |at: usize| 2f64.powi((at / run % 3) as i32 * 12 - 20);
        Vec::from_iter((0..len).map(|at| (fixture.uniform() * 3.0).round() * factor(at)))
    }

    fn each_row_and_each_expert_has_its_own_scale(device: &Device) {
        let stream = device.stream();
        let offsets = device.tensor(&OFFSETS, 1, OFFSETS.len()).unwrap();
        let groups = Groups { offsets: offsets.view() };
        let fixture = &mut Fixture::new(device, DType::BF16, 0);
        // The second is too long a sum for Hopper's kernel.
        for [k, n] in if device.is_cuda() { [[144, 288], [4112, 32]] } else { [[16, 32], [48, 16]] } {
            let x = exact_values(fixture, ROWS * k, k);
            let w = exact_values(fixture, COUNT * n * k, n * k);
            let zeros = |dtype, rows, cols| device.zeros(dtype, rows, cols).unwrap();
            let [codes, weights, swapped, beside] = [[ROWS, k], [COUNT * n, k], [COUNT * k, n], [n, COUNT * k]]
                .map(|[rows, cols]| zeros(DType::F8E4M3, rows, cols));
            let [row_scales, scales, workspace] =
                [[ROWS, 1], [COUNT, 4], [1, 1]].map(|[rows, cols]| zeros(DType::F32, rows, cols));
            let scales = scales.view().slice_cols(0..1).unwrap();

            let rows = QuantizedRows { codes: codes.view(), scales: row_scales.view(), workspace: workspace.view() };
            rows.write(stream, fixture.matrix(DType::BF16, [ROWS, k], &x).view()).unwrap();
            let wide = fixture.matrix(DType::F32, [COUNT, n * k], &w);
            fit_row_scales(stream, wide.view(), scales).unwrap();
            quantize_rows(stream, wide.view(), scales, weights.view().reshape(COUNT, n * k).unwrap()).unwrap();
            for group in 0..COUNT {
                let weight = weights.view().slice_rows(group * n..(group + 1) * n).unwrap();
                transpose(stream, weight, swapped.view().slice_rows(group * k..(group + 1) * k).unwrap()).unwrap();
            }
            transpose(stream, swapped.view(), beside.view()).unwrap();

            let element = |at: usize| {
                let group = OFFSETS.partition_point(|&offset| offset as usize <= at / n) - 1;
                let term = |i| x[at / n * k + i] * w[(group * n + at % n) * k + i];
                if group < COUNT { (0..k).map(term).sum() } else { 0.0 }
            };
            let exact = Vec::from_iter((0..ROWS * n).map(|at| f64::from(crate::bf16::from_f64(element(at)))));
            let blank = |cols| fixture.matrix(DType::BF16, [ROWS, cols], &vec![0.0; ROWS * cols]);
            let [below, side_by_side, gate_up, out, unit] = [n, n, n, n / 2, n / 2].map(blank);
            let weights = weights.view().scaled(scales).t();
            groups.matmul_fp8(stream, rows, weights, below.view()).unwrap();
            groups.matmul_fp8(stream, rows, beside.view().scaled(scales).t(), side_by_side.view()).unwrap();
            groups.matmul_glu_fp8(stream, Activation::Silu, rows, weights, gate_up.view(), out.view()).unwrap();
            glu(stream, Activation::Silu, below.view(), unit.view()).unwrap();
            for product in [&below, &side_by_side, &gate_up] {
                assert!(fixture.read(product) == exact, "[{k}, {n}]");
            }
            assert!(fixture.read(&out) == fixture.read(&unit));
        }
    }

    on_both_devices!(each_row_and_each_expert_has_its_own_scale);
}
