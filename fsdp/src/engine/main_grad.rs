//! Fused gradient accumulation: writes into `main_grad`, with β chosen from what was written before.
//! See Note [Gradient buckets are not zeroed].

use std::fmt;
use std::ops::Range;

use flatshard_kernels::internal::OperandInternals;
use flatshard_kernels::{DType, Operand, Result, Stream, View, Write, ensure, ops};

use super::executor::Executor;
use super::grad_tracker::zero;
use super::memory::Views;
use super::owners::Owners;
use crate::layout::ParamInfo;

/// A parameter's fp32 gradient, open for one backward visit. Every write adds to what was written before.
///
/// The gradient is that of the summed loss, times [`MicroBatch::loss_scale`](crate::MicroBatch::loss_scale). For a
/// frozen parameter every write does nothing.
///
/// ```
/// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
/// # let mut spec = ModelSpec::new();
/// # let device = Device::cpu();
/// # let layer = spec.unit("layer");
/// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
/// # let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(&World::alone(), &device)?;
/// let dy = device.tensor(&[2.0f32], 1, 1)?;
/// let x = device.tensor(&[3.0f32, 4.0], 1, 2)?;
/// let mut step = fsdp.step(1)?;
/// step.micro_batch()?.backward(layer, |unit| {
///     unit.main_grad(weight)?.accumulate_matmul(dy.view(), x.view())?; // dyᵀ · x, with no temporary
///     unit.main_grad(weight)?.accumulate(x.view()) // a gradient from elsewhere
/// })?;
/// step.finish(1)?;
/// assert_eq!(fsdp.read_main_grad(weight)?, [9.0, 12.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct MainGrad<'a> {
    pub(super) executor: &'a Executor,
    pub(super) views: Views<'a>,
    pub(super) target: Target<'a>,
    pub(super) info: ParamInfo,
    pub(super) members: &'a [usize],
    pub(super) name: &'a str,
}

/// Where writes go.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    /// The parameter is frozen, or another rank writes the same gradient.
    Nowhere,
    /// This whole bucket.
    Bucket(View<'a>),
    /// The shards of all ranks that own a part.
    Owners,
}

impl<'a> MainGrad<'a> {
    /// Some of its rows, such as one expert's.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        let Self { info, name, .. } = self;
        ensure!(rows.start <= rows.end && rows.end <= info.rows, "{name} has {} rows here, not {rows:?}", info.rows);
        Ok(Self { info: ParamInfo { offset: info.offset + rows.start * info.cols, rows: rows.len(), ..info }, ..self })
    }

    /// Adds `dyᵀ · x`: the gradient of `y = x · Wᵀ`. For a weight stored as `[in, out]`, swap the arguments.
    pub fn accumulate_matmul<'d, 'x>(self, dy: impl Into<Operand<'d>>, x: impl Into<Operand<'x>>) -> Result<()> {
        self.accumulate_product(dy.into(), x.into())
    }

    fn accumulate_product(self, dy: Operand<'_>, x: Operand<'_>) -> Result<()> {
        let ParamInfo { rows, cols, .. } = self.info;
        let name = self.name;
        let [dy_shape, x_shape] = [dy, x].map(|operand| <[usize; 2]>::from(operand.shape()));
        let fits = dy_shape == [x_shape[0], rows] && x_shape[1] == cols;
        ensure!(fits, "the gradient of {name} is [{rows}, {cols}], which {dy_shape:?}ᵀ · {x_shape:?} does not give");
        if !self.executor.plan.options.fusion {
            return self.accumulate_unfused(dy, x);
        }
        match self.open() {
            Target::Nowhere => Ok(()),
            Target::Bucket(bucket) => {
                self.dense(bucket, |grad, write| ops::matmul(self.stream(), dy.t(), x, grad, write))
            }
            Target::Owners => self.owners().add_product(dy, x),
        }
    }

    fn accumulate_unfused(self, dy: Operand<'_>, x: Operand<'_>) -> Result<()> {
        if matches!(self.open(), Target::Nowhere) {
            return Ok(());
        }
        let ParamInfo { rows, cols, .. } = self.info;
        let temporary = self.views.write(self.executor.plan.unfused)?;
        let dtype = if dy.dtype() == DType::F8E4M3 { DType::BF16 } else { dy.dtype() };
        let row_bytes = cols * dtype.size();
        // One part, unless the inputs are of a wider type than the weights.
        let part = temporary.len().checked_div(row_bytes).unwrap_or(rows).max(1);
        (0..rows).step_by(part).map(|first| first..rows.min(first + part)).try_for_each(|part| {
            let product = temporary.slice(0..part.len() * row_bytes)?.reinterpret(dtype)?;
            let product = product.reshape(part.len(), cols)?;
            ops::matmul(self.stream(), dy.slice_cols(part.clone())?.t(), x, product, Write::Set)?;
            self.slice_rows(part)?.accumulate(product)
        })
    }

    /// Adds a gradient that was computed elsewhere: of the same shape, in any float type.
    pub fn accumulate(self, gradient: View<'_>) -> Result<()> {
        let ParamInfo { rows, cols, .. } = self.info;
        let name = self.name;
        let fits = (gradient.rows(), gradient.cols()) == (rows, cols);
        ensure!(fits, "the gradient of {name} is [{rows}, {cols}], not {gradient:?}");
        match self.open() {
            Target::Nowhere => Ok(()),
            Target::Bucket(bucket) => {
                self.dense(bucket, |grad, write| ops::convert(self.stream(), gradient, grad, write))
            }
            Target::Owners => self.owners().add(gradient),
        }
    }

    /// Adds row `t` of `dy` to row `ids[t]`, unless that is [`IGNORED`](ops::IGNORED): the gradient of an embedding.
    pub fn accumulate_rows(self, dy: View<'_>, ids: View<'_>) -> Result<()> {
        match self.open() {
            Target::Nowhere => Ok(()),
            Target::Bucket(bucket) => self.sparse(bucket, |grad| ops::embedding_backward(self.stream(), dy, ids, grad)),
            Target::Owners => self.owners().add_rows(dy, ids),
        }
    }

    /// Runs a kernel that writes every element. With [`Write::Set`] it must not read them: they are another unit's.
    pub fn write_dense(self, kernel: impl FnOnce(View<'_>, Write) -> Result<()>) -> Result<()> {
        self.check_kernels_are_planned()?;
        match self.open() {
            Target::Nowhere => Ok(()),
            Target::Bucket(bucket) => self.dense(bucket, kernel),
            Target::Owners => self.owners().add_written(|local| kernel(local, Write::Set)),
        }
    }

    /// Runs a kernel that adds to some elements.
    pub fn write_sparse(self, kernel: impl FnOnce(View<'_>) -> Result<()>) -> Result<()> {
        self.check_kernels_are_planned()?;
        match self.open() {
            Target::Nowhere => Ok(()),
            Target::Bucket(bucket) => self.sparse(bucket, kernel),
            Target::Owners => {
                self.owners().add_written(|local| ops::fill(self.stream(), local, 0.0).and_then(|()| kernel(local)))
            }
        }
    }

    /// Under every transport, so that a program which works under one works under all.
    fn check_kernels_are_planned(&self) -> Result<()> {
        let params = &self.executor.plan.spec.params;
        ensure!(
            self.members.iter().all(|&member| params[member].has_gradient_kernels),
            "{} was declared without gradient kernels: use an `accumulate` method, or see `ModelSpec::gradient_kernels`",
            self.name
        );
        Ok(())
    }

    /// Notes that the parameters in its range get a gradient.
    pub(super) fn open(&self) -> Target<'a> {
        let plan = &self.executor.plan;
        let range = self.info.range();
        if !matches!(self.target, Target::Nowhere) {
            let touched = &mut self.executor.grad_tracker.borrow_mut().touched;
            for &member in self.members {
                let whole = plan.layout.params[member].range();
                touched[member] |=
                    plan.spec.params[member].elements() == 0 || whole.start.max(range.start) < whole.end.min(range.end);
            }
        }
        self.target
    }

    pub(super) fn owners(&self) -> Owners<'a> {
        Owners { executor: self.executor, views: self.views, info: self.info }
    }

    pub(super) fn dense(self, bucket: View<'_>, kernel: impl FnOnce(View<'_>, Write) -> Result<()>) -> Result<()> {
        let gaps = self.claim();
        if gaps.first() == Some(&self.info.range()) {
            // The range now counts as written, and the caller may try another way after an error.
            return kernel(self.matrix(bucket)?, Write::Set)
                .or_else(|error| zero(self.stream(), bucket, gaps).and(Err(error)));
        }
        zero(self.stream(), bucket, gaps)?;
        kernel(self.matrix(bucket)?, Write::Add)
    }

    fn sparse(self, bucket: View<'_>, kernel: impl FnOnce(View<'_>) -> Result<()>) -> Result<()> {
        zero(self.stream(), bucket, self.claim())?;
        kernel(self.matrix(bucket)?)
    }

    fn claim(&self) -> Vec<Range<usize>> {
        self.executor.grad_tracker.borrow_mut().claim(self.info.bucket, self.info.range())
    }

    fn matrix<'v>(&self, bucket: View<'v>) -> Result<View<'v>> {
        bucket.slice(self.info.range())?.reshape(self.info.rows, self.info.cols)
    }

    pub(super) fn stream(&self) -> &Stream {
        self.views.stream
    }
}

impl fmt::Debug for MainGrad<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MainGrad({}, [{}, {}])", self.name, self.info.rows, self.info.cols)
    }
}
