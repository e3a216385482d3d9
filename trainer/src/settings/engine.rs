//! Flags about the device and the engine.

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldInternals;
use flatshard_fsdp::{Keep, Offload, Options, OuterStrategy, Precision, Strategy, Transport, Wire};
use flatshard_kernels::{Result, cuda, ensure};

use super::values::{count, one_of, one_of_or_none, positive, switch};
use super::{heading, size};

/// Where to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    /// A GPU if there is one
    Auto,
    /// The CPU
    Cpu,
    /// NVIDIA GPUs
    Cuda,
}

impl DeviceChoice {
    /// How many GPUs are there to use. 0 means the CPU.
    pub fn gpus(self) -> Result<usize> {
        match self {
            Self::Cpu => Ok(0),
            Self::Auto => cuda::usable_gpus(),
            Self::Cuda => cuda::require_gpus(),
        }
    }
}

/// Where and how the work is done.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Sharding and parallelism", mut_args(with_switches))]
pub struct EngineSettings {
    /// Where to compute
    #[arg(long, help_heading = heading::RANKS, default_value = "auto")]
    pub device: DeviceChoice,

    /// Compute threads of each CPU rank [default: the cores, shared among this node's ranks]
    #[arg(long, help_heading = heading::RANKS, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// The type of compute weights and activations [default: bf16 on a GPU, fp32 on a CPU]
    #[arg(long, help_heading = heading::PRECISION, value_parser = one_of(Precision::ALL, Precision::name))]
    pub precision: Option<Precision>,

    /// The same as --precision bf16
    #[arg(long, hide = true, conflicts_with_all = ["precision", "fp16"])]
    pub bf16: bool,

    /// The same as --precision fp16
    #[arg(long, hide = true, conflicts_with = "precision")]
    pub fp16: bool,

    /// Train the head in FP8 too: faster with a large vocabulary, for a little more memory and rounding
    #[arg(long, help_heading = heading::PRECISION)]
    pub fp8_head: bool,

    /// The type in which gradients travel; they are always summed in fp32
    #[arg(long, help_heading = heading::PRECISION, value_name = "TYPE", default_value_t, value_parser = one_of(Wire::ALL, Wire::name))]
    pub gradient_wire: Wire,

    /// The same as --gradient-wire bf16
    #[arg(long, hide = true, conflicts_with = "gradient_wire")]
    pub grad_reduce_in_bf16: bool,

    /// fp16's first loss scale, which multiplies the summed loss [default: 256]
    #[arg(long, help_heading = heading::PRECISION, value_name = "SCALE", value_parser = positive)]
    pub initial_loss_scale: Option<f64>,

    /// Steps without an overflow after which fp16's loss scale doubles [default: 1000]
    #[arg(long, help_heading = heading::PRECISION, value_name = "STEPS", value_parser = count)]
    pub loss_scale_window: Option<usize>,

    /// Steps in a row that may be skipped for a non-finite gradient before the run stops [default: 25]
    #[arg(long, help_heading = heading::PRECISION, value_name = "STEPS")]
    pub max_skipped_steps: Option<u64>,

    /// Give the same bits under any strategy, and without expert parallelism on any number of ranks
    #[arg(long, help_heading = heading::PRECISION)]
    pub deterministic_mode: bool,

    /// Compute each block's activations again in the backward pass: less memory, more work; on GPUs, also if nothing else fits, unless it is given as false
    #[arg(long, help_heading = heading::MEMORY)]
    pub recompute: bool,

    /// The same as --recompute
    #[arg(long, hide = true, value_parser = ["full"])]
    pub recompute_granularity: Option<String>,

    /// Keep these in the host's memory, which changes no bit; on GPUs, chosen if nothing else fits, unless it is given as none
    #[arg(long, help_heading = heading::MEMORY, value_name = "WHAT", num_args = 1.., value_delimiter = ',', value_parser = one_of_or_none(Offload::ALL, Offload::name))]
    offload: Vec<Option<Offload>>,

    /// Use no more of each GPU than this, such as 22GiB; `plan` plans for GPUs of this size [default: all that is free]
    #[arg(long, help_heading = heading::MEMORY, value_name = "SIZE", value_parser = size::memory)]
    pub gpu_memory: Option<usize>,

    /// Offload no more than this to each node's memory [default: all that is free; for `plan` without a GPU, 128GiB a rank]
    #[arg(long, help_heading = heading::MEMORY, value_name = "SIZE", value_parser = size::memory)]
    pub host_memory: Option<usize>,

    /// What is cut across ranks; on GPUs, the fastest that fits is chosen unless you give one
    #[arg(long, value_name = "STRATEGY", default_value_t, value_parser = one_of(Strategy::ALL, Strategy::name))]
    pub data_parallel_sharding_strategy: Strategy,

    /// Hybrid sharding: split the ranks into this many groups, each with the whole model; on GPUs, chosen where that is faster
    #[arg(long, alias = "num-distributed-optimizer-instances", default_value_t = 1, value_parser = count)]
    pub replicas: usize,

    /// What is cut across replicas
    #[arg(long, value_name = "STRATEGY", default_value_t, value_parser = one_of(OuterStrategy::ALL, OuterStrategy::name))]
    pub outer_dp_sharding_strategy: OuterStrategy,

    /// Cut each block's matrices across this many ranks, and its tokens between them; it must divide the query heads. On GPUs, chosen where that is needed
    #[arg(long, alias = "tensor-parallel-size", value_name = "RANKS", default_value_t = 1, value_parser = count)]
    pub tensor_model_parallel_size: usize,

    /// Cut each micro-batch's tokens across this many ranks, and in attention its heads; on GPUs, chosen where that is needed
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = count)]
    pub context_parallel_size: usize,

    /// Share each mixture's experts among this many ranks, which send each other their tokens; on GPUs, chosen where that is faster
    #[arg(long, alias = "expert-parallel-size", value_name = "RANKS", default_value_t = 1, value_parser = count)]
    pub expert_model_parallel_size: usize,

    /// Keep gathered weights until the backward pass, or for the whole step: more memory, fewer gathers; on GPUs, chosen where that is faster
    #[arg(long, value_name = "UNTIL", default_value_t, value_parser = one_of(Keep::ALL, Keep::name))]
    pub keep_gathered: Keep,

    /// How many units ahead weights are gathered
    #[arg(long, value_name = "UNITS", default_value_t = 1)]
    pub prefetch: u16,

    /// How weights and gradients travel; peer adds gradients straight into the memory of a node's other ranks
    #[arg(long, default_value_t, value_parser = one_of(Transport::ALL, Transport::name))]
    pub transport: Transport,

    /// Write weight gradients to a temporary and add that to main_grad, for comparison
    #[arg(long, help_heading = heading::BENCHMARKS)]
    pub no_gradient_accumulation_fusion: bool,

    /// Run collectives on the compute stream, for comparison
    #[arg(long, help_heading = heading::BENCHMARKS)]
    pub no_overlap: bool,

    /// For benchmarks: run rank 0 of so many alone. Its speed and memory are simulated, and its losses mean nothing
    #[arg(long, help_heading = heading::BENCHMARKS, value_name = "RANKS", value_parser = count)]
    pub pretend_world: Option<usize>,

    /// The speed of the simulated link between those ranks [default: no limit]
    #[arg(long, help_heading = heading::BENCHMARKS, value_name = "GB/S", value_parser = positive, requires = "pretend_world")]
    pub pretend_link: Option<f64>,
}

impl EngineSettings {
    /// The compute precision, on a GPU or a CPU.
    pub fn precision(&self, on_gpu: bool) -> Precision {
        match self.precision {
            Some(precision) => precision,
            None if self.fp16 => Precision::Fp16,
            None if self.bf16 || on_gpu => Precision::Bf16,
            None => Precision::Fp32,
        }
    }

    /// The ranks to train with: the `real` ones, unless others are to be pretended.
    pub(crate) fn world(&self, real: &World) -> Result<World> {
        let Some(ranks) = self.pretend_world else { return Ok(real.clone()) };
        real.pretend(ranks, self.pretend_link.map(|speed| speed * 1e9))
            .map_err(|error| error.context("--pretend-world"))
    }

    /// The ranks that work on each micro-batch together.
    pub fn model_parallel_size(&self) -> usize {
        self.tensor_model_parallel_size.saturating_mul(self.context_parallel_size)
    }

    /// Whether ranks differ in more than their data.
    pub fn has_mesh(&self) -> bool {
        self.model_parallel_size() > 1 || self.expert_model_parallel_size > 1
    }

    pub(crate) fn take_mesh_of(&mut self, other: &Self) {
        self.tensor_model_parallel_size = other.tensor_model_parallel_size;
        self.context_parallel_size = other.context_parallel_size;
        self.expert_model_parallel_size = other.expert_model_parallel_size;
    }

    /// Refuses a number of ranks that cannot form such groups.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let group = self.model_parallel_size();
        let origin =
            if self.deterministic_mode { "; the resume of a deterministic run inherits its sizes" } else { "" };
        ensure!(
            ranks.is_multiple_of(group),
            "--tensor-model-parallel-size {} and --context-parallel-size {} need a multiple of {group} ranks, and the job \
             has {ranks}: give other sizes, or more ranks, as with --nproc-per-node {group}{origin}",
            self.tensor_model_parallel_size,
            self.context_parallel_size
        );
        let experts = self.expert_model_parallel_size;
        let needed = experts.saturating_mul(self.replicas);
        ensure!(
            experts == 1 || ranks.is_multiple_of(needed),
            "--expert-model-parallel-size {experts} needs a multiple of {needed} ranks, and the job has {ranks}: give a size \
             that divides both a replica's ranks and the model's experts, or more ranks, as with --nproc-per-node \
             {needed}{origin}"
        );
        Ok(())
    }

    /// The type in which gradients travel.
    pub(crate) fn wire(&self) -> Wire {
        if self.grad_reduce_in_bf16 { Wire::Bf16 } else { self.gradient_wire }
    }

    /// Whether blocks are computed again in the backward pass.
    pub fn recompute(&self) -> bool {
        self.recompute || self.recompute_granularity.is_some()
    }

    /// What lives in the host's memory.
    pub fn offload(&self) -> Vec<Offload> {
        Offload::ALL.iter().copied().filter(|&kind| self.offload.contains(&Some(kind))).collect()
    }

    pub(crate) fn check_offload(&self) -> Result<()> {
        let is_clear = !self.offload.contains(&None) || self.offload().is_empty();
        ensure!(is_clear, "--offload has none beside other values; give one or the other");
        Ok(())
    }

    pub(crate) fn set_offload(&mut self, kinds: &[Offload]) {
        self.offload = kinds.iter().copied().map(Some).collect();
    }

    /// The flag that gives it, if anything does.
    pub fn offload_flag(&self) -> Option<String> {
        let names = Vec::from_iter(self.offload().into_iter().map(Offload::name));
        (!names.is_empty()).then(|| format!("--offload {}", names.join(",")))
    }

    pub(crate) fn options(&self, on_gpu: bool) -> Options {
        let mut options = Options::new()
            .strategy(self.data_parallel_sharding_strategy)
            .replicas(self.replicas)
            .tensor_parallel(self.tensor_model_parallel_size)
            .context_parallel(self.context_parallel_size)
            .expert_groups(self.expert_model_parallel_size)
            .outer_strategy(self.outer_dp_sharding_strategy)
            .precision(self.precision(on_gpu))
            .wire(self.wire())
            .transport(self.transport)
            .keep_gathered(self.keep_gathered)
            .offload(&self.offload())
            .prefetch(self.prefetch.into())
            .fusion(!self.no_gradient_accumulation_fusion)
            .overlap(!self.no_overlap)
            .deterministic(self.deterministic_mode);
        if let Some(scale) = self.initial_loss_scale {
            options = options.initial_loss_scale(scale);
        }
        if let Some(steps) = self.loss_scale_window {
            options = options.loss_scale_window(steps as u64);
        }
        if let Some(steps) = self.max_skipped_steps {
            options = options.max_skipped_steps(steps);
        }
        options
    }
}

fn with_switches(arg: clap::Arg) -> clap::Arg {
    if ["deterministic_mode", "fp8_head", "recompute"].contains(&arg.get_id().as_str()) { switch(arg) } else { arg }
}
