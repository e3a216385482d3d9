//! One matmul for each expert, on its own rows.
//!
//! Hopper's kernel finds each expert's rows on the device. Anywhere else the host reads them, and so waits.

use std::ops::Range;

use super::hopper::{Epilogue, GROUP_ALIGNMENT, GroupedGemm};
use super::{matmul, matmul_glu};
use crate::ops::Activation;
use crate::ops::check::Check;
use crate::stream::StreamInternals;
use crate::{DType, Operand, Result, Stream, View, Write, ensure};

/// The rows of a matrix, in one run for each expert.
#[derive(Clone, Copy, Debug)]
pub struct Groups<'a> {
    /// Contiguous u32: where each run starts, and the last one's end. They never fall, and are multiples of
    /// [`Groups::alignment`]. Rows outside the runs count for nothing, and are not written.
    pub offsets: View<'a>,
}

impl Groups<'_> {
    /// The largest [`alignment`](Self::alignment).
    pub const MOST_ALIGNMENT: usize = GROUP_ALIGNMENT;

    /// What runs must be padded to on this stream's device, with rows of zeros.
    pub fn alignment(stream: &Stream) -> usize {
        if stream.cuda().is_some() { GROUP_ALIGNMENT } else { 1 }
    }

    /// How many runs there are.
    pub fn count(self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    /// Some of them.
    pub fn slice(self, groups: Range<usize>) -> Result<Self> {
        Ok(Self { offsets: self.offsets.slice(groups.start..groups.end + 1)? })
    }

    /// `out = x · W` for each run. `weights` holds the experts' matrices one below the other, and if it is transposed,
    /// so is each of those.
    pub fn matmul(self, stream: &Stream, x: View, weights: Operand, out: View) -> Result<()> {
        let check = &Check::with_sizes("grouped_matmul", stream, &[x.rows(), x.cols(), out.cols()]);
        self.check_product(check, x, weights, out)?;
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) = GroupedGemm::by_rows(cuda, Epilogue::Store16, self, [x.into(), weights], out, None)
        {
            return gemm.launch(cuda);
        }
        for (group, rows) in self.read(stream, x.rows())?.into_iter().enumerate() {
            let out = out.slice_rows(rows.clone())?;
            matmul(stream, x.slice_rows(rows)?, self.weight(weights, group)?, out, Write::Set)?;
        }
        Ok(())
    }

    /// The same into `gate_up`, and then [`glu`](crate::ops::glu) of that into `out`, whose rows outside the runs may
    /// be written too.
    pub fn matmul_glu(
        self,
        stream: &Stream,
        kind: Activation,
        x: View,
        weights: Operand,
        gate_up: View,
        out: View,
    ) -> Result<()> {
        let check = &super::gated::check("grouped_matmul_glu", stream, [x.into(), weights], gate_up, out)?;
        self.check_product(check, x, weights, gate_up)?;
        check.apart(&[("offsets", self.offsets), ("out", out)])?;
        if let Some(cuda) = stream.cuda() {
            let gemm =
                |epilogue, out, gate_up| GroupedGemm::by_rows(cuda, epilogue, self, [x.into(), weights], out, gate_up);
            if let Some(gemm) = gemm(Epilogue::Glu(kind), out, Some(gate_up)).filter(|_| kind.hides_in_matmul()) {
                return gemm.launch(cuda);
            }
            if let Some(gemm) = gemm(Epilogue::Store16, gate_up, None) {
                gemm.launch(cuda)?;
                return crate::ops::glu(stream, kind, gate_up, out);
            }
        }
        for (group, rows) in self.read(stream, x.rows())?.into_iter().enumerate() {
            let [x, gate_up, out] = [x, gate_up, out].map(|view| view.slice_rows(rows.clone()));
            matmul_glu(stream, kind, x?.into(), self.weight(weights, group)?, gate_up?, out?)?;
        }
        Ok(())
    }

    /// Writes or adds each run's `dyᵀ · x` to its own rows of `out`, which is fp32. That of an empty run is zero.
    pub fn weight_grad(self, stream: &Stream, dy: View, x: View, out: View, write: Write) -> Result<()> {
        let check = &Check::with_sizes("grouped_weight_grad", stream, &[dy.cols(), x.rows(), x.cols()]);
        check.float("x", x)?;
        check.matrix("dy", dy, x.dtype(), [x.rows(), dy.cols()])?;
        check.matrix("out", out, DType::F32, [self.count() * dy.cols(), x.cols()])?;
        self.check_output(check, [dy, x], out)?;
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) = GroupedGemm::by_sums(cuda, self, dy, x, out, write)
        {
            return gemm.launch(cuda);
        }
        for (group, rows) in self.read(stream, x.rows())?.into_iter().enumerate() {
            let out = out.slice_rows(group * dy.cols()..(group + 1) * dy.cols())?;
            matmul(stream, dy.slice_rows(rows.clone())?.t(), x.slice_rows(rows)?, out, write)?;
        }
        Ok(())
    }

    fn check_product(self, check: &Check, x: View, weights: Operand, out: View) -> Result<()> {
        check.float("x", x)?;
        let [rows, cols] = if weights.transposed { [out.cols(), x.cols()] } else { [x.cols(), out.cols()] };
        check.matrix("weights", weights.view, x.dtype(), [self.count() * rows, cols])?;
        check.matrix("out", out, x.dtype(), [x.rows(), out.cols()])?;
        self.check_output(check, [x, weights.view], out)
    }

    pub(super) fn check_output(self, check: &Check, [a, b]: [View; 2], out: View) -> Result<()> {
        check.flat("offsets", self.offsets, DType::U32, self.count().max(1) + 1)?;
        check.output("out", out)?;
        [a, b, self.offsets].into_iter().try_for_each(|input| check.apart(&[("an input", input), ("out", out)]))
    }

    fn weight<'w>(self, weights: Operand<'w>, group: usize) -> Result<Operand<'w>> {
        let rows = weights.view.rows() / self.count();
        Ok(Operand { view: weights.view.slice_rows(group * rows..(group + 1) * rows)?, ..weights })
    }

    pub(super) fn read(self, stream: &Stream, rows: usize) -> Result<Vec<Range<usize>>> {
        let offsets = stream.read::<u32>(self.offsets)?;
        let is_inside = offsets.is_sorted() && offsets.iter().all(|&offset| offset as usize <= rows);
        ensure!(is_inside, "the offsets of a grouped matmul must rise within its {rows} rows");
        Ok(offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::ops::testing::Fixture;
    use crate::test_support::on_both_devices;

    /// Empty runs, one that ends within a tile, and one of several tiles. Rows lie before and after them.
    const OFFSETS: [u32; 7] = [64, 64, 128, 704, 704, 1024, 1024];
    const ROWS: usize = 1030;
    const COUNT: usize = OFFSETS.len() - 1;

    fn group_of(row: usize) -> Option<usize> {
        (0..COUNT).find(|&group| (OFFSETS[group]..OFFSETS[group + 1]).contains(&(row as u32)))
    }

    /// Sides that Hopper's kernel takes, with ragged tiles, and sides that it does not.
    fn in_each_case(device: &Device, test: impl Fn(&mut Fixture, Groups, [usize; 2])) {
        let offsets = device.tensor(&OFFSETS, 1, OFFSETS.len()).unwrap();
        let large = if device.is_cuda() { [272, 392] } else { [16, 24] };
        for (dtype, sides) in
            [(DType::BF16, large), (DType::F16, [16, 8]), (DType::BF16, [5, 3]), (DType::F32, [16, 8])]
        {
            test(&mut Fixture::new(device, dtype, 8), Groups { offsets: offsets.view() }, sides);
        }
    }

    fn each_run_is_multiplied_by_its_own_matrix(device: &Device) {
        in_each_case(device, |fixture, groups, [k, n]| {
            for transposed in [false, true] {
                let x = fixture.random([ROWS, k], 1.0);
                let weights = fixture.random(if transposed { [COUNT * n, k] } else { [COUNT * k, n] }, 1.0);
                let out = fixture.random([ROWS, n], 1.0);
                let operand = if transposed { weights.view().t() } else { weights.view().into() };
                groups.matmul(device.stream(), x.view(), operand, out.view()).unwrap();
                let element = |at: usize| {
                    let Some(group) = group_of(at / n) else { return out.values[at] };
                    let weight =
                        |i| weights.values[group * k * n + if transposed { at % n * k + i } else { i * n + at % n }];
                    (0..k).map(|i| x.values[at / n * k + i] * weight(i)).sum()
                };
                fixture.expect(&out, &Vec::from_iter((0..ROWS * n).map(element)), k as f64);
            }
        });
    }

    /// The separate operations are checked against f64.
    fn the_gated_unit_is_that_of_the_product(device: &Device) {
        in_each_case(device, |fixture, groups, [k, n]| {
            for kind in [Activation::Silu, Activation::Relu] {
                let stream = device.stream();
                let x = fixture.random([ROWS, k], 0.3);
                let weights = fixture.random([COUNT * 2 * n, k], 0.3);
                let zeros = |cols| fixture.matrix(fixture.dtype, [ROWS, cols], &vec![0.0; ROWS * cols]);
                let [gate_up, product, out, unit] = [2 * n, 2 * n, n, n].map(zeros);
                groups.matmul_glu(stream, kind, x.view(), weights.view().t(), gate_up.view(), out.view()).unwrap();
                groups.matmul(stream, x.view(), weights.view().t(), product.view()).unwrap();
                crate::ops::glu(stream, kind, product.view(), unit.view()).unwrap();
                assert!(fixture.read(&gate_up) == fixture.read(&product) && fixture.read(&out) == fixture.read(&unit));
            }
        });
    }

    fn each_run_gives_its_own_weight_gradient(device: &Device) {
        in_each_case(device, |fixture, groups, [m, n]| {
            let dy = fixture.random([ROWS, m], 1.0);
            let x = fixture.random([ROWS, n], 1.0);
            let product = Vec::from_iter((0..COUNT * m * n).map(|at| {
                let group = at / (m * n);
                let rows = OFFSETS[group] as usize..OFFSETS[group + 1] as usize;
                rows.map(|row| dy.values[row * m + at / n % m] * x.values[row * n + at % n]).sum::<f64>()
            }));
            let set = fixture.blank(DType::F32, [COUNT * m, n]);
            groups.weight_grad(device.stream(), dy.view(), x.view(), set.view(), Write::Set).unwrap();
            fixture.expect(&set, &product, 576.0);
            let added = fixture.random_of(DType::F32, [COUNT * m, n], 1.0);
            groups.weight_grad(device.stream(), dy.view(), x.view(), added.view(), Write::Add).unwrap();
            let sums = Vec::from_iter(product.iter().zip(&added.values).map(|(product, old)| product + old));
            fixture.expect(&added, &sums, 576.0);
        });
    }

    on_both_devices!(
        each_run_is_multiplied_by_its_own_matrix,
        the_gated_unit_is_that_of_the_product,
        each_run_gives_its_own_weight_gradient
    );
}
