//! An engine, and the candle variables that stand for its parameters.

use std::fmt;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::{Error, Result};

use super::model::Model;
use super::param::Param;
use super::step::Step;

/// One rank's share of a candle model's parameters, and the means to train them. It takes the place of candle's
/// `VarMap` and optimizer.
pub struct Sharded {
    pub(super) engine: Fsdp,
    pub(super) model: Model,
}

impl Sharded {
    /// Starts a training step in which this rank runs this many micro-batches, which may be none. Collective.
    pub fn step(&mut self, micro_batches: usize) -> Result<Step<'_>> {
        Ok(Step::new(self.engine.step(micro_batches)?, &self.model))
    }

    /// Starts a pass that computes no gradients and changes nothing. Collective.
    pub fn evaluate(&mut self, micro_batches: usize) -> Result<Step<'_>> {
        Ok(Step::new(self.engine.evaluate(micro_batches)?, &self.model))
    }

    /// Replaces all weights with the tensors of the same names in `source`, such as mapped safetensors files. A rank
    /// holds one whole tensor at a time, and reads only those of which it keeps a part. Collective.
    pub fn load_weights(&mut self, source: &VarBuilder<'_>) -> Result<()> {
        let missing = self.model.params.iter().find(|param| !source.contains_tensor(&param.name));
        if let Some(Param { name, .. }) = missing {
            return Err(Error::invalid(format_args!("the weights to load have no {name}: see `VarBuilder::rename_f`")));
        }
        let source = source.to_dtype(DType::F32).set_device(Device::Cpu);
        let mut current: Option<(String, Tensor)> = None;
        self.engine.load_weights(|name, range, out| {
            let failed = |cause| Error::invalid(cause).context(format_args!("loading {name}"));
            let whole = match current.take().filter(|(held, _)| held == name) {
                Some((_, whole)) => whole,
                None => {
                    let whole = source.get(self.model.param(name)?.tensor.shape(), name).map_err(failed)?;
                    whole.detach().flatten_all().and_then(|flat| flat.to_dtype(DType::F32)).map_err(failed)?
                }
            };
            let part = whole.narrow(0, range.start, range.len()).and_then(|part| part.to_vec1()).map_err(failed)?;
            out.copy_from_slice(&part);
            current = Some((name.to_owned(), whole));
            Ok(())
        })
    }

    /// One parameter's fp32 main weights, whole, on the CPU of every rank. Collective.
    pub fn read_param(&self, name: &str) -> Result<Tensor> {
        let param = self.model.param(name)?;
        Tensor::from_vec(self.engine.read_param(param.id)?, param.tensor.shape(), &Device::Cpu).map_err(Error::caller)
    }

    /// The engine: the step count, the memory plan and the parameters' names.
    pub fn engine(&self) -> &Fsdp {
        &self.engine
    }

    /// The engine, to set the learning rate and to save and load checkpoints.
    pub fn engine_mut(&mut self) -> &mut Fsdp {
        &mut self.engine
    }
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded").field("engine", &self.engine).finish_non_exhaustive()
    }
}
