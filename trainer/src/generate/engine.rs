//! The engine of `flatshard generate`: on as few ranks for each copy of the model as it fits on.

use std::num::NonZero;

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldDevices, WorldExchange};
use flatshard_fsdp::{Fsdp, ModelSpec, Options, Plan, Precision, Strategy};
use flatshard_kernels::{Device, Error, ErrorKind, Result, ensure};
use flatshard_models::{Blueprint, Config, LanguageModel, ModelOptions};
use indicatif::HumanBytes;

use crate::memory::{CUDA_BYTES, free_bytes};
use crate::meshes::most_expert_groups;
use crate::objective::{FEWEST_AT_ONCE, MOST_AT_ONCE};
use crate::settings::DeviceChoice;
use crate::settings::values::{count, one_of};

/// The tokens of prompts that a pass takes, unless a sample is longer. More are no faster.
const PASS_TOKENS: usize = 4096;

#[derive(Clone, Debug, clap::Args)]
pub(super) struct EngineFlags {
    /// Where to compute
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,

    /// 16 bits halve the memory, and can round a short fine-tune away
    #[arg(long, default_value_t, value_parser = one_of(&[Precision::Fp32, Precision::Bf16, Precision::Fp16], Precision::name))]
    precision: Precision,

    /// Ranks that share each copy of the model [default: as few as it fits on]
    #[arg(long, value_name = "RANKS", value_parser = count)]
    tensor_model_parallel_size: Option<usize>,

    /// Samples that each copy generates at once [default: up to 256, as far as memory goes]
    #[arg(long, value_name = "SAMPLES", value_parser = count)]
    samples_at_once: Option<usize>,
}

/// What is to be generated.
pub(super) struct Work<'a> {
    pub config: &'a Config,
    pub samples: usize,
    pub prompt_tokens: usize,
    /// The most tokens of a sample, with its prompt.
    pub length: usize,
    pub seed: u64,
    /// Adds what the weights need.
    pub adapt: &'a dyn Fn(ModelOptions) -> ModelOptions,
}

impl EngineFlags {
    /// Collective.
    pub fn build(&self, work: &Work, world: &World) -> Result<(Fsdp, LanguageModel)> {
        let (device, neighbours) = if self.device.gpus()? > 0 {
            let device = world.gpu()?;
            let sharing = world.ranks_on_device(&device)?;
            (device, sharing)
        } else {
            let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
            (Device::cpu_with_threads(cores / world.local_size()), world.local_size())
        };
        let libraries = if device.is_cuda() { CUDA_BYTES } else { 0 };
        let free = free_bytes(&device)?.map_or(usize::MAX, |free| (free / neighbours).saturating_sub(libraries));
        let free = world.reduce("the free memory", &free, |all| all.into_iter().min().unwrap_or(0))?;

        let (spec, blueprint, options) = self.choose(work, world.size(), device.is_cuda(), free)?;
        let fsdp = Fsdp::builder(spec).options(options).build(world, &device)?;
        let model = LanguageModel::new(blueprint, &fsdp)?;
        Ok((fsdp, model))
    }

    /// The first way that fits in `free` bytes. A copy takes more ranks before it takes only a few samples at once.
    fn choose(&self, work: &Work, ranks: usize, on_gpu: bool, free: usize) -> Result<(ModelSpec, Blueprint, Options)> {
        let divides = |size: &usize| ranks.is_multiple_of(*size) && work.config.heads().is_multiple_of(*size);
        let sizes =
            self.tensor_model_parallel_size.map_or_else(|| (1..=ranks).filter(divides).collect(), |size| vec![size]);
        ensure!(
            ranks.is_multiple_of(sizes[0]),
            "--tensor-model-parallel-size {} does not divide the {ranks} rank(s); give --nproc-per-node a multiple",
            sizes[0]
        );
        let mut ways = Vec::new();
        for tensor in sizes {
            let most = work.samples.div_ceil(ranks / tensor).min(MOST_AT_ONCE);
            let halvings = std::iter::successors(Some(most), |&samples| (samples > 1).then_some(samples / 2));
            let counts: Vec<usize> =
                self.samples_at_once.map_or_else(|| halvings.collect(), |given| vec![given.min(work.samples)]);
            ways.extend(counts.into_iter().map(|samples| (samples < most.min(FEWEST_AT_ONCE), tensor, samples)));
        }
        ways.sort_by_key(|&(is_slow, ..)| is_slow);
        let mut least = usize::MAX;
        for (_, tensor, samples) in ways {
            let (spec, blueprint, options) = self.declare(work, tensor, samples, on_gpu)?;
            let needed = Plan::new(&spec, &options, ranks, 0)?.peak_memory_bytes();
            if needed <= free {
                return Ok((spec, blueprint, options));
            }
            least = least.min(needed);
        }
        let [least, free] = [least, free].map(|bytes| HumanBytes(bytes as u64));
        let remedy = "give --precision bf16, more ranks with --nproc-per-node, or fewer --max-new-tokens";
        Err(Error::new(
            ErrorKind::OutOfMemory,
            format_args!("generating needs {least} on each rank, and {free} is free; {remedy}"),
        ))
    }

    fn declare(
        &self,
        work: &Work,
        tensor: usize,
        samples: usize,
        on_gpu: bool,
    ) -> Result<(ModelSpec, Blueprint, Options)> {
        let Work { config, length, .. } = *work;
        // Tensor parallelism splits no expert, so the same ranks share those out.
        let groups = most_expert_groups(config, tensor);
        let rows = (work.prompt_tokens.min(PASS_TOKENS) + samples).div_ceil(length);
        let shape = ModelOptions::new(rows, length)
            .forward_only(true)
            .logits_at_once(config.vocab_size())
            .generation(samples, samples.saturating_mul(length))
            .tensor_parallel(tensor)
            .expert_groups(groups)
            .pad_widths(on_gpu);
        let mut spec = ModelSpec::new();
        let blueprint = Blueprint::new(&mut spec, config, &(work.adapt)(shape))?;
        let options = Options::new().precision(self.precision).seed(work.seed).strategy(Strategy::NoShard);
        Ok((spec, blueprint, options.tensor_parallel(tensor).expert_groups(groups)))
    }
}
