//! Backpropagation one unit at a time.
//!
//! candle has no hooks in its backward pass, so the graph is cut behind every unit: the caller gets each result as a
//! new variable, a leaf. Backward then differentiates the loss as far as the leaves, and each unit in reverse from the
//! gradients of its leaves, while its weights are gathered again. Code between units needs no care: it becomes part of
//! the graph of whichever unit, or loss, uses its result.

use std::collections::HashMap;

use candle_core::{Tensor, TensorId, Var};
use flatshard_fsdp::{BackwardUnit, MicroBatch};
use flatshard_kernels::{Error, Result, ensure};

use super::memory::explain;
use super::model::{Model, Unit};
use super::param::Param;
use super::products::{self, Product};

/// A forward visit whose results can have gradients.
struct Record<'a> {
    unit: &'a Unit,
    /// Each such result, which keeps the unit's graph alive, and the leaf that stands for it.
    results: Vec<(Tensor, TensorId)>,
}

/// What one micro-batch's forward pass leaves for its backward pass.
pub(super) struct Tape<'a> {
    model: &'a Model,
    records: Vec<Record<'a>>,
    /// The gradient so far of each leaf.
    leaves: HashMap<TensorId, Option<Tensor>>,
}

impl<'a> Tape<'a> {
    pub(super) fn new(model: &'a Model) -> Self {
        Self { model, records: Vec::new(), leaves: HashMap::new() }
    }

    pub(super) fn forward<const N: usize>(
        &mut self,
        pass: &mut MicroBatch<'_>,
        name: &str,
        work: impl FnOnce() -> candle_core::Result<[Tensor; N]>,
    ) -> Result<[Tensor; N]> {
        let model = self.model;
        let training = pass.is_training();
        let unit = model.units.get(name);
        let unit = unit.ok_or_else(|| Error::invalid(format_args!("there is no unit {name:?}: add it with `unit`")))?;
        let mut record = Record { unit, results: Vec::new() };
        let results = pass.forward(unit.id, |visit| {
            let _loan = model.devices.lend(visit, unit.params.iter().map(|&index| &model.params[index]))?;
            let mut results = work().map_err(explain)?;
            for result in &mut results {
                // A copy, so that a result that is a view of a weight outlives the visit.
                let leaf = Var::from_tensor(&result.detach()).map_err(explain)?;
                if training && self.needs_gradient(result) {
                    self.leaves.insert(leaf.id(), None);
                    record.results.push((result.clone(), leaf.id()));
                    *result = leaf.into_inner();
                } else {
                    *result = leaf.as_detached_tensor();
                }
            }
            Ok(results)
        })?;
        self.records.push(record);
        Ok(results)
    }

    /// Whether it depends on any variable but frozen parameters.
    fn needs_gradient(&self, result: &Tensor) -> bool {
        let frozen = |id| self.model.by_tensor.get(&id).is_some_and(|&index| !self.model.params[index].trained);
        result.sorted_nodes().into_iter().any(|node| node.is_variable() && !frozen(node.id()))
    }

    pub(super) fn backward(mut self, pass: &mut MicroBatch<'_>, loss: &Tensor) -> Result<()> {
        self.differentiate(loss, None).map_err(|error| error.context("the loss"))?;
        // Each unit's graph is freed as soon as it has been used.
        while let Some(Record { unit, results }) = self.records.pop() {
            let seed = |(result, leaf)| Some((result, self.leaves.remove(&leaf)??));
            let seeds: Vec<_> = results.into_iter().filter_map(seed).collect();
            if seeds.is_empty() {
                continue;
            }
            pass.backward(unit.id, |visit| {
                let model = self.model;
                let _loan = model.devices.lend(visit, unit.params.iter().map(|&index| &model.params[index]))?;
                self.differentiate(&root(&seeds).map_err(explain)?, Some((unit, visit)))
            })?;
        }
        Ok(())
    }

    /// Runs candle's backward pass, and adds what reaches each variable to its leaf or to `main_grad`.
    fn differentiate(&mut self, root: &Tensor, open: Option<(&Unit, &BackwardUnit<'_>)>) -> Result<()> {
        let model = self.model;
        let mut params = Vec::<&Param>::new();
        let mut leaves = Vec::new();
        for variable in root.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
            if let Some(index) = model.by_tensor.get(&variable.id()) {
                let param = &model.params[*index];
                ensure!(
                    open.is_some_and(|(unit, _)| unit.params.binary_search(index).is_ok()),
                    "it uses a tensor that was computed from {} and is not a result of that unit: return it from \
                     `forward_many`, or detach it",
                    param.name
                );
                params.push(param);
            } else {
                ensure!(
                    self.leaves.contains_key(&variable.id()),
                    "it uses a variable of the shape {:?} that nothing would train: get a parameter from \
                     `var_builder`, and detach a result of an earlier micro-batch",
                    variable.shape()
                );
                leaves.push(variable.id());
            }
        }

        let (grads, products) = products::collect(params.iter().map(|param| param.tensor.id()), || root.backward());
        let grads = grads.map_err(explain)?;
        for leaf in leaves {
            let Some(grad) = grads.get_id(leaf) else { continue };
            let sum = self.leaves.entry(leaf).or_default();
            *sum = Some(match sum.take() {
                Some(earlier) => (earlier + grad.detach()).map_err(explain)?,
                None => grad.detach(),
            });
        }
        let Some((_, visit)) = open else { return Ok(()) };
        for Product { weight, dy, x } in products {
            let main_grad = visit.main_grad(model.params[model.by_tensor[&weight]].id)?;
            model.devices.with_views(visit.stream(), [&dy, &x], |[dy, x]| main_grad.accumulate_matmul(dy, x))?;
        }
        for param in params {
            let Some(grad) = grads.get(&param.tensor) else { continue };
            let main_grad = visit.main_grad(param.id)?;
            model.devices.with_views(visit.stream(), [grad], |[grad]| main_grad.accumulate(grad))?;
        }
        Ok(())
    }
}

/// A tensor whose summed gradient by each result is the tensor beside it, because candle can only start from ones.
fn root(seeds: &[(Tensor, Tensor)]) -> candle_core::Result<Tensor> {
    let terms = seeds.iter().map(|(result, grad)| (result * grad)?.sum_all()?.to_dtype(candle_core::DType::F32));
    Tensor::stack(&terms.collect::<candle_core::Result<Vec<_>>>()?, 0)
}
