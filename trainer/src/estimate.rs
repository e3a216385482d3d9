//! What a job would need, and how else it could be sharded, without a device, weights or data.

use flatshard_fsdp::{Keep, MeshAxis, OuterStrategy, Plan, Precision, Strategy, Transport};
use flatshard_kernels::Result;

use crate::meshes::{changed_sizes, most_expert_groups, parallel_sizes};
use crate::{Job, memory};

/// A byte between nodes takes about this many times as long as one within a node: 50 against 450 GB/s for an H100.
const NETWORK_COST: u64 = 9;
/// What an H100's NVLink carries each way in practice.
pub const NVLINK_GB_PER_S: f64 = 350.0;
/// What PCIe 5 carries each way between a GPU and its host, while both are in use.
const HOST_BYTES_PER_SECOND: f64 = 49e9;
/// A micro-batch takes as long as if it had so many tokens more, for reading weights and gradients and for idle tails.
const TOKENS_OF_OVERHEAD: usize = 280;
/// The share of compute or traffic, whichever is shorter, that overlap does not hide.
const EXPOSED_SHARE: f64 = 0.2;
/// The same for the traffic of a tensor group, which hides only behind the matmul next to it.
const EXPOSED_TENSOR_SHARE: f64 = 0.5;
/// Recomputation repeats most of the forward pass.
const RECOMPUTE_FACTOR: f64 = 1.28;

/// One way to run a job, and what it takes on each rank.
#[derive(Clone, Debug)]
pub struct JobEstimate {
    /// The job, with this way's settings.
    pub job: Job,
    /// Every buffer.
    pub plan: Plan,
    /// Those of a frozen reference, if that has an engine of its own.
    pub reference: Option<Plan>,
    /// What a rank sends in a step.
    pub bytes_sent: u64,
}

impl JobEstimate {
    /// Of a job as it is.
    pub fn new(job: Job) -> Result<Self> {
        let way = Self::of_memory(job)?;
        Ok(Self { bytes_sent: way.plan.bytes_sent(way.job.rounds()), ..way })
    }

    /// Without its traffic, which takes long to count.
    pub(crate) fn of_memory(job: Job) -> Result<Self> {
        let plan = job.plan()?;
        let plan_reference = |(spec, _)| Plan::new(&spec, &job.reference_options(), job.ranks, 0);
        let reference = job.declare_reference()?.map(plan_reference).transpose()?;
        Ok(Self { bytes_sent: 0, plan, reference, job })
    }

    /// The buffers of all its engines on the device.
    pub fn device_bytes(&self) -> usize {
        self.plans().map(Plan::peak_memory_bytes).sum()
    }

    /// What they offload.
    pub fn host_bytes(&self) -> usize {
        self.plans().map(Plan::host_memory_bytes).sum()
    }

    fn plans(&self) -> impl Iterator<Item = &Plan> {
        std::iter::once(&self.plan).chain(&self.reference)
    }

    /// An estimate of what CUDA's libraries take besides the buffers.
    pub fn library_bytes(&self) -> usize {
        memory::library_bytes(&self.job)
    }

    /// The buffers and the libraries together.
    pub fn total_bytes(&self) -> usize {
        // A CPU's device is its host.
        let offloaded = if self.job.on_gpu { 0 } else { self.host_bytes() };
        self.device_bytes() + offloaded + self.library_bytes()
    }

    /// The flags that set this way apart from the defaults.
    pub fn flags(&self) -> String {
        let engine = &self.job.settings.engine;
        let mut flags = vec![format!("--data-parallel-sharding-strategy {}", engine.data_parallel_sharding_strategy)];
        if engine.keep_gathered != Keep::Never {
            flags.push(format!("--keep-gathered {}", engine.keep_gathered));
        }
        if engine.replicas > 1 {
            flags.push(format!("--replicas {}", engine.replicas));
            flags.push(format!("--outer-dp-sharding-strategy {}", engine.outer_dp_sharding_strategy));
        }
        flags.extend(parallel_sizes(&self.job).map(|(flag, size)| format!("{flag} {size}")));
        if engine.transport != Transport::default() {
            flags.push(format!("--transport {}", engine.transport));
        }
        if engine.recompute() {
            flags.push("--recompute".to_owned());
        }
        flags.extend(engine.offload_flag());
        flags.join(" ")
    }

    /// The flags that turn the job `asked` into this way: its own, and the defaults that it goes back to.
    pub fn flags_in_place_of(&self, asked: &Self) -> String {
        let ours = &self.job.settings.engine;
        let theirs = &asked.job.settings.engine;
        let mut flags = vec![self.flags()];
        if ours.keep_gathered == Keep::Never && theirs.keep_gathered != Keep::Never {
            flags.push("--keep-gathered never".to_owned());
        }
        if ours.replicas == 1 && theirs.replicas > 1 {
            flags.push("--replicas 1".to_owned());
        }
        for (flag, size) in changed_sizes(&self.job, &asked.job) {
            if size == 1 {
                flags.push(format!("{flag} 1"));
            }
        }
        if ours.transport != theirs.transport {
            flags.push("--transport collectives".to_owned());
        }
        flags.join(" ")
    }

    /// Every way to shard the job on this many nodes, each without and with recomputation.
    pub fn alternatives(&self, nodes: usize) -> Result<Vec<[Self; 2]>> {
        let full = Strategy::OptimGradsParams;
        let plain = Strategy::ALL.iter().map(|&strategy| (strategy, Keep::Never));
        let ways: Vec<_> = plain.chain([(full, Keep::Backward), (full, Keep::Step)]).collect();
        let ways = if self.job.ranks == 1 { &ways[..Strategy::ALL.len()] } else { &ways };
        let has_hybrids = (2..self.job.ranks).contains(&nodes)
            && self.job.data_parallel_size().is_multiple_of(nodes)
            && (self.job.ranks / nodes).is_multiple_of(self.job.settings.engine.expert_model_parallel_size);
        let hybrids = ways.iter().filter(|(strategy, _)| *strategy != Strategy::NoShard && has_hybrids);
        let ways = ways.iter().map(|way| (way, 1)).chain(hybrids.map(|way| (way, nodes)));
        let estimates = ways.map(|(&(strategy, keep), replicas)| {
            let [plain, recomputed] = [false, true].map(|recompute| {
                let mut job = self.job.clone();
                let engine = &mut job.settings.engine;
                engine.data_parallel_sharding_strategy = strategy;
                engine.keep_gathered = keep;
                engine.replicas = replicas;
                if replicas > 1 {
                    engine.outer_dp_sharding_strategy = OuterStrategy::Optim;
                }
                if replicas < nodes {
                    engine.transport = Transport::Collectives;
                }
                engine.recompute = recompute;
                engine.recompute_granularity = None;
                Self::new(job)
            });
            Ok([plain?, recomputed?])
        });
        estimates.collect()
    }

    /// About what an H100's matmuls reach in the job's precision.
    pub fn matmul_flops(&self) -> f64 {
        match self.job.settings.engine.precision(self.job.on_gpu) {
            Precision::Fp32 => 50e12,
            Precision::Fp8 => 1200e12,
            _ => 650e12,
        }
    }

    /// The bytes a second that each rank must send for its traffic to hide behind matmuls of
    /// [`matmul_flops`](Self::matmul_flops).
    pub fn needed_link(&self) -> f64 {
        let job = &self.job;
        let tokens = job.micro_batch_sequences() * job.seq_length() * job.rounds();
        let over_the_step = self.bytes_sent as f64 / self.compute_seconds(tokens as f64);
        over_the_step.max(self.added_bytes_per_second() / self.tokens() as f64)
    }

    /// Of a rank's matmuls, if its group works on so many tokens.
    fn compute_seconds(&self, tokens: f64) -> f64 {
        let job = &self.job;
        let group = job.settings.engine.model_parallel_size();
        let heads = job.config.heads();
        let of_weights = job.training_flops_per_token(1);
        let of_attention = job.training_flops_per_token(job.seq_length()) - of_weights;
        // The rank with the most heads sets the pace.
        let flops = of_weights / group as f64 + of_attention * heads.div_ceil(group) as f64 / heads as f64;
        tokens * flops / self.matmul_flops()
    }

    /// What the model's own collectives send in a step along one axis.
    pub fn bytes_sent_along(&self, axis: MeshAxis) -> u64 {
        self.plan.bytes_sent_along(axis, self.job.rounds())
    }

    /// The fewest tokens in a micro-batch with which a link keeps up with the adds into peers, if there are any.
    pub fn tokens_for_link(&self, bytes_per_second: f64) -> Option<usize> {
        Some((self.added_bytes_per_second() / bytes_per_second).ceil() as usize).filter(|&tokens| tokens > 0)
    }

    /// With one token. A weight's gradient is 4 bytes, and must leave in the time of its own 2 operations a token.
    fn added_bytes_per_second(&self) -> f64 {
        let engine = &self.job.settings.engine;
        let peers = (self.job.ranks / engine.replicas / engine.tensor_model_parallel_size) as f64;
        if self.plan.adds_into_peers() { 4.0 * (peers - 1.0) / peers * self.matmul_flops() / 2.0 } else { 0.0 }
    }

    /// Those of a micro-batch that a rank's matmuls see.
    fn tokens(&self) -> usize {
        (self.job.micro_batch_sequences() * self.job.seq_length())
            .div_ceil(self.job.settings.engine.context_parallel_size)
    }

    /// An estimate for H100s, good only for comparing the ways of one job.
    pub(crate) fn step_seconds(&self, nodes: usize) -> Result<f64> {
        let job = &self.job;
        // Rank 0 has the most samples. Only the step's last micro-batch can be short.
        let size = job.micro_batch_sequences();
        let before_last = (job.rounds() - 1) * size;
        let samples = before_last
            + size.min(job.global_batch_size() * job.sequences_per_sample() - before_last * job.data_parallel_size());
        let engine = &job.settings.engine;
        let overhead = job.rounds() * TOKENS_OF_OVERHEAD * engine.context_parallel_size;
        let mut compute = self.compute_seconds(samples as f64 * job.seq_length() as f64 + overhead as f64);
        if engine.recompute() {
            compute *= RECOMPUTE_FACTOR;
        }
        let link = engine.pretend_link.unwrap_or(NVLINK_GB_PER_S) * 1e9;
        let traffic = self.sharding_cost(nodes)? as f64 / link;
        let waits_for_adds =
            compute / 3.0 * (self.added_bytes_per_second() / self.tokens() as f64 / link - 1.0).max(0.0);
        let busy = compute + waits_for_adds + self.exposed_activations_cost(nodes) / link;
        let [of_update, beside_visits] =
            self.plan.bytes_uploaded(job.rounds()).map(|bytes| bytes as f64 / HOST_BYTES_PER_SECOND);
        let exposed = EXPOSED_SHARE * (compute.min(traffic) + compute.min(beside_visits));
        Ok(busy.max(traffic).max(beside_visits) + exposed + of_update)
    }

    /// The bytes of weights and gradients, as if all stayed within a node.
    fn sharding_cost(&self, nodes: usize) -> Result<u64> {
        let of_sharding = |way: &Self| {
            way.bytes_sent
                .saturating_sub(way.bytes_sent_along(MeshAxis::Tensor))
                .saturating_sub(way.bytes_sent_along(MeshAxis::Context))
                .saturating_sub(way.bytes_sent_along(MeshAxis::Expert))
        };
        let sent = of_sharding(self);
        let engine = &self.job.settings.engine;
        let per_node = self.job.ranks / nodes;
        let between_nodes = match engine.replicas {
            _ if nodes == 1 => 0,
            // A ring leaves each node once, and its ranks there share that among their network cards.
            replicas if replicas == 1 || !per_node.is_multiple_of(engine.model_parallel_size()) => {
                sent / per_node.div_ceil(engine.tensor_model_parallel_size) as u64
            }
            _ => {
                let mut one_node = Job { ranks: per_node, ..self.job.clone() };
                one_node.settings.engine.replicas = 1;
                if !per_node.is_multiple_of(engine.expert_model_parallel_size) {
                    one_node.settings.engine.expert_model_parallel_size =
                        most_expert_groups(&self.job.config, per_node);
                }
                let plan = one_node.plan()?;
                let bytes_sent = plan.bytes_sent(self.job.rounds());
                sent.saturating_sub(of_sharding(&Self { job: self.job.clone(), plan, reference: None, bytes_sent }))
            }
        };
        Ok(sent.saturating_add(between_nodes.saturating_mul(NETWORK_COST - 1)))
    }

    /// The same for the activations that the model waits for.
    fn exposed_activations_cost(&self, nodes: usize) -> f64 {
        let engine = &self.job.settings.engine;
        let cost = |axis, reach: usize| {
            let factor = if (self.job.ranks / nodes).is_multiple_of(reach) { 1 } else { NETWORK_COST };
            factor as f64 * self.bytes_sent_along(axis) as f64
        };
        EXPOSED_TENSOR_SHARE * cost(MeshAxis::Tensor, engine.tensor_model_parallel_size)
            + cost(MeshAxis::Context, engine.model_parallel_size())
            + cost(MeshAxis::Expert, self.job.ranks / engine.replicas)
    }
}
