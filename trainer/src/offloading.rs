//! What is left when a job does not fit on its GPUs: offload, which the planner chooses, and flags that change the result,
//! which it only suggests.

use flatshard_checkpoints::hf::Lora;
use flatshard_fsdp::Offload::{self, Activations, Grads, Optimizer, Weights};
use flatshard_kernels::Result;

use crate::planner::{micro_batch_sizes, sharding_order};
use crate::settings::StateType;
use crate::{Cluster, Job, JobEstimate};

/// What is tried. The optimizer's state crosses the bus least often.
const OFFLOADS: [&[Offload]; 11] = [
    &[Activations],
    &[Optimizer],
    &[Optimizer, Activations],
    &[Weights],
    &[Weights, Activations],
    &[Optimizer, Grads],
    &[Optimizer, Grads, Activations],
    &[Optimizer, Weights],
    &[Optimizer, Weights, Activations],
    &[Optimizer, Weights, Grads],
    &[Optimizer, Weights, Grads, Activations],
];
const SUGGESTED_RANK: usize = 16;

impl Cluster {
    /// The ways with offload that fit on both the GPUs and the hosts, each fully sharded and with its largest micro-batch.
    pub(crate) fn offloaded_ways(self, variants: &[Job]) -> Result<Vec<JobEstimate>> {
        let mut ways = Vec::new();
        for job in variants {
            let Some(mut job) = self.shardings(job).into_iter().min_by_key(sharding_order) else { continue };
            let sizes = micro_batch_sizes(&job);
            for kinds in OFFLOADS {
                job.settings.engine.set_offload(kinds);
                let mut largest = None;
                for &size in sizes.iter().rev() {
                    job.settings.run.micro_batch_size = Some(size);
                    let way = JobEstimate::of_memory(job.clone())?;
                    if !self.has_margin(&way) {
                        break;
                    }
                    largest = Some(way.job);
                }
                ways.extend(largest.map(JobEstimate::new).transpose()?);
            }
        }
        Ok(ways)
    }

    /// A sentence on the flags with another result that would make the job `asked` fit, or spare it the offload of the
    /// way that was `chosen`. Empty if there are none.
    pub fn suggestion(self, asked: &Job, chosen: &JobEstimate) -> String {
        let is_resident = |way: &JobEstimate| way.job.settings.engine.offload() == asked.settings.engine.offload();
        if !asked.on_gpu || asked.only_evaluates || (self.fits(chosen) && is_resident(chosen)) {
            return String::new();
        }
        let helps = |job: &Job| {
            let way = self.choose(job).and_then(JobEstimate::new);
            way.is_ok_and(|way| self.has_margin(&way) && (is_resident(&way) || !self.fits(chosen)))
        };
        let mut flags = Vec::new();
        if asked.settings.optimizer.optimizer_state_dtype != StateType::Bf16 {
            let mut job = asked.clone();
            job.settings.optimizer.optimizer_state_dtype = StateType::Bf16;
            if helps(&job) {
                flags.push("--optimizer-state-dtype bf16".to_owned());
            }
        }
        if asked.lora.is_none() && helps(&Job { lora: Some(Lora::new(SUGGESTED_RANK)), ..asked.clone() }) {
            flags.push(format!("--lora-rank {SUGGESTED_RANK}"));
        }
        let gain = if self.fits(chosen) { "need no offload" } else { "fit" };
        match flags.is_empty() {
            true => String::new(),
            false => format!("with another result, it would {gain} with {}", flags.join(", or with ")),
        }
    }

    /// What would make the job `asked` fit, when the way that was `chosen` for it does not.
    pub fn remedy(self, asked: &Job, chosen: &JobEstimate) -> String {
        let mut remedies = Vec::new();
        if chosen.total_bytes() > self.memory {
            remedies.push(crate::memory::remedy(&chosen.job, self.memory));
        }
        let mut free = asked.clone();
        free.settings.engine.set_offload(&[]);
        if asked.on_gpu {
            remedies.extend(self.remedy_by_offload(free).ok().flatten());
        }
        remedies.push(self.suggestion(asked, chosen));
        remedies.retain(|remedy| !remedy.is_empty());
        if remedies.is_empty() { "use more nodes".to_owned() } else { remedies.join("; ") }
    }

    fn remedy_by_offload(self, mut job: Job) -> Result<Option<String>> {
        let way = JobEstimate::new(self.choose_with(&job, true)?)?;
        if self.has_margin(&way) {
            let flag = way.job.settings.engine.offload_flag().unwrap_or("--offload none".to_owned());
            return Ok(Some(format!("it would fit with {flag}")));
        }
        job.settings.run.global_batch_size = Some(job.global_batch_size());
        job.settings.engine.recompute = way.job.settings.engine.recompute;
        let ways = Self { host_memory: usize::MAX, ..self }.offloaded_ways(&[job])?;
        let least = ways.iter().map(|way| way.host_bytes() as u64).min();
        Ok(least
            .map(|bytes| format!("offload would do on hosts with {} free for each rank", indicatif::HumanBytes(bytes))))
    }
}
