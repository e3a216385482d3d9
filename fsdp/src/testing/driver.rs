//! Carries a case's workload out on the real engine, as `reference` does without it.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Device, Result, Stream, Tensor, View, Write, ops};

use super::case::Case;
use super::exchanges::{self, Exchange};
use super::ranks::perturbation_of;
use super::saved::{self, SavedActivations};
use super::workload::{self, Batch, Kind, SHIFTS, Task};
use crate::generation::{Lifetime, SpecGeneration};
use crate::{BackwardUnit, Element, Fsdp, MicroBatch, ModelSpec, ParamId, Plan, StreamedWeight, Unit, Visit};

impl Case {
    pub(super) fn build(&self, world: &World, device: &Device) -> Result<(Fsdp, Buffers, Plan)> {
        let mut spec = self.spec.clone();
        let tokens = workload::max_tokens(self);
        let shapes = workload::ids(&self.spec).map(|param| workload::matrix(self, param, 0));
        let longest = shapes.map(|(rows, cols)| (rows + tokens) * (cols + tokens)).max().unwrap_or(0);
        let communicates = spec.units.iter().any(|unit| !unit.collectives.is_empty());
        let exchanged = if communicates { exchanges::room(self.ranks) } else { 0 };
        let longest = longest.max(exchanged).max(saved::LONGEST);
        let elements = [Element::Compute, Element::Fixed(DType::F32)];
        let tables = elements.map(|element| spec.activation("table", element, 1, SHIFTS + longest));
        let outputs = elements.map(|element| spec.activation("output", element, 1, longest));
        let widened = spec.activation("FP8 weights", Element::Compute, 1, longest);
        let ids = spec.activation("ids", Element::Fixed(DType::U32), 1, tokens);
        let exchanged = [(); 3].map(|()| spec.activation("exchanged", Element::Fixed(DType::F32), 1, exchanged));
        let saved = SavedActivations::declare(&mut spec);
        let cache = self.generates.then(|| spec.activation("cache", Element::Fixed(DType::F32), 1, longest));
        if let Some(cache) = cache {
            spec.set_lifetime(cache, Lifetime::Generation);
            for &shared in outputs.iter().chain(&saved) {
                spec.set_lifetime(shared, Lifetime::Pass);
            }
        }

        let plan = Plan::for_optimizer(&spec, &self.options, self.ranks, &self.optimizer())?;
        let perturbation = perturbation_of(world, &self.perturbations);
        let builder = Fsdp::builder(spec).options(self.options.clone()).perturb(perturbation);
        let mut fsdp = builder.optimizer(self.optimizer()).build(world, device)?;
        fsdp.load_weights(|name, range, values| {
            let param = self.spec.params().position(|param| param.name == name).unwrap_or(0);
            for (value, index) in values.iter_mut().zip(range) {
                *value = workload::first_weight(param, index);
            }
            Ok(())
        })?;

        let pair = |[compute, exact]: [_; 2]| {
            Ok::<_, flatshard_kernels::Error>([fsdp.activation(compute)?, fsdp.activation(exact)?])
        };
        let buffers = Buffers {
            tables: pair(tables)?,
            outputs: pair(outputs)?,
            widened: fsdp.activation(widened)?,
            ids: fsdp.activation(ids)?,
            exchanged: [fsdp.activation(exchanged[0])?, fsdp.activation(exchanged[1])?, fsdp.activation(exchanged[2])?],
            cache: cache.map(|cache| fsdp.activation(cache)).transpose()?,
            saved: SavedActivations::new(&fsdp, &saved)?,
            rank: world.rank(),
        };
        let [compute, exact] = &buffers.tables;
        device.stream().write(
            exact.view(),
            &(0..SHIFTS + longest).map(|index| workload::input(self, index)).collect::<Vec<_>>(),
        )?;
        ops::convert(device.stream(), exact.view(), compute.view(), Write::Set)?;
        Ok((fsdp, buffers, plan))
    }
}

/// The pairs are in the compute type, and in fp32.
pub(super) struct Buffers {
    tables: [Tensor; 2],
    outputs: [Tensor; 2],
    widened: Tensor,
    ids: Tensor,
    exchanged: [Tensor; 3],
    /// Generation's own, if the case has that.
    cache: Option<Tensor>,
    saved: SavedActivations,
    rank: usize,
}

fn cut(tensor: &Tensor, first: usize, rows: usize, cols: usize) -> Result<View<'_>> {
    tensor.view().slice(first..first + rows * cols)?.reshape(rows, cols)
}

/// Experts have a scale each.
fn dequantize(stream: &Stream, weight: View<'_>, scales: View<'_>, out: View<'_>) -> Result<()> {
    let rows = weight.rows() / scales.rows().max(1);
    (0..scales.rows()).try_for_each(|index| {
        let own = index * rows..(index + 1) * rows;
        ops::dequantize(
            stream,
            weight.slice_rows(own.clone())?,
            scales.slice_rows(index..index + 1)?,
            out.slice_rows(own)?,
        )
    })
}

fn read_through(buffer: &Tensor, stream: &Stream, weight: View<'_>, scale: Option<View<'_>>) -> Result<Vec<f32>> {
    let copy = cut(buffer, 0, weight.rows(), weight.cols())?;
    match scale {
        Some(scale) => dequantize(stream, weight, scale, copy),
        None => ops::convert(stream, weight, copy, Write::Set),
    }?;
    stream.read(copy)
}

impl Buffers {
    /// A streamed weight's values, whatever their type.
    pub(super) fn read(&self, weight: &StreamedWeight<'_>) -> Result<Vec<f32>> {
        read_through(&self.outputs[1], weight.stream(), weight.view(), weight.scale())
    }

    /// The same in generation.
    pub(super) fn read_gathered(&self, unit: &Unit<'_>, param: ParamId) -> Result<Vec<f32>> {
        let cache = self.cache.as_ref().unwrap_or(&self.outputs[1]);
        read_through(cache, unit.stream(), unit.weight(param)?, unit.weight_scale(param)?)
    }

    pub(super) fn micro_batch(&self, pass: &mut MicroBatch<'_>, batch: &Batch, spec: &ModelSpec) -> Result<()> {
        pass.skip_backward();
        let exact = |task: &Task| usize::from(spec.members(task.param).is_ok_and(|all| spec.params[all[0]].keep_f32));
        let has_kernels = |task: &Task| {
            spec.members(task.param).is_ok_and(|all| all.iter().all(|&param| spec.params[param].has_gradient_kernels))
        };
        let add_loss = |unit: &Unit<'_>, task: &Task| {
            let losses = self.linear(unit, task, exact(task), 1)?;
            if task.is_partial_loss() { unit.add_partial_loss(losses) } else { unit.add_loss(losses) }
        };
        let key = batch.counted_tokens as usize;
        let was_saved = |id, index| batch.visits[..index].iter().any(|(visit, ..)| *visit == Visit::Forward(id));
        batch.visits.iter().enumerate().try_for_each(|(index, (visit, tasks, exchanges))| match *visit {
            Visit::Forward(id) => pass.forward(id, |unit| {
                self.saved.write(unit, id, &self.tables[1], key)?;
                self.exchange(unit, exchanges, &mut || tasks.iter().try_for_each(|task| add_loss(unit, task)))
            }),
            Visit::Backward(id) => pass.backward(id, |unit| {
                if was_saved(id, index) {
                    self.saved.check(unit, id, &self.tables[1], key)?;
                }
                let backward = |task| self.backward(unit, task, exact(task), has_kernels(task));
                self.exchange(unit, exchanges, &mut || tasks.iter().try_for_each(backward))
            }),
        })
    }

    /// Runs `work` beside the last of them.
    fn exchange(&self, unit: &Unit<'_>, exchanges: &[Exchange], work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let Some((last, earlier)) = exchanges.split_last() else { return work() };
        let table = &self.tables[1];
        for exchange in earlier {
            exchange.run(unit, self.rank, table, &self.exchanged, &mut || Ok(()))?;
        }
        last.run(unit, self.rank, table, &self.exchanged, work)
    }

    fn linear(&self, unit: &Unit<'_>, task: &Task, table: usize, output: usize) -> Result<View<'_>> {
        let x = cut(&self.tables[table], task.shift, task.tokens, task.cols)?;
        let y = cut(&self.outputs[output], 0, task.tokens, task.rows.len())?;
        let mut weight = unit.weight(task.param)?;
        if let Some(scale) = unit.weight_scale(task.param)? {
            // A GPU multiplies no FP8 matrices of odd sizes.
            let widened = cut(&self.widened, 0, weight.rows(), weight.cols())?;
            dequantize(unit.stream(), weight, scale, widened)?;
            weight = widened;
        }
        ops::matmul(unit.stream(), x, weight.slice_rows(task.rows.clone())?.t(), y, Write::Set)?;
        Ok(y)
    }

    fn backward(&self, unit: &BackwardUnit<'_>, task: &Task, exact: usize, has_kernels: bool) -> Result<()> {
        let uses_kernel = has_kernels && task.shift.is_multiple_of(2);
        let table = &self.tables[exact];
        let grad = unit.main_grad(task.param)?.slice_rows(task.rows.clone())?;
        let x = cut(table, task.shift, task.tokens, task.cols)?;
        match task.kind {
            Kind::Linear | Kind::Loss => grad.accumulate_matmul(self.linear(unit, task, exact, exact)?, x),
            Kind::Matmul => grad.accumulate_matmul(cut(table, 0, task.tokens, task.rows.len())?, x),
            Kind::Elsewhere => {
                let gradient = cut(table, task.shift, task.rows.len(), task.cols)?;
                match uses_kernel {
                    true => grad.write_dense(|grad, write| ops::convert(unit.stream(), gradient, grad, write)),
                    false => grad.accumulate(gradient),
                }
            }
            Kind::Scatter => {
                let ids = cut(&self.ids, 0, 1, task.tokens)?;
                let rows = 0..task.tokens;
                unit.stream().write(ids, &rows.map(|token| task.scattered_row(token) as u32).collect::<Vec<_>>())?;
                match uses_kernel {
                    true => grad.write_sparse(|grad| ops::embedding_backward(unit.stream(), x, ids, grad)),
                    false => grad.accumulate_rows(x, ids),
                }
            }
        }
    }
}
