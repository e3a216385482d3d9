//! Compiles a job's GPU kernels together, while its data and weights load.

use std::thread::{self, JoinHandle};

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldInternals;
use flatshard_kernels::{DType, Device, Result, ops};
use flatshard_models::{Batch, LanguageModel};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::{Cluster, Job};

/// The thread that does so. It only saves time: a kernel that it misses is compiled at its first use.
pub(crate) struct Rehearsal(Option<JoinHandle<()>>);

impl Rehearsal {
    pub fn start(job: &Job, cluster: Cluster, device: &Device) -> Self {
        let job = job.clone();
        let device = device.clone();
        let rehearse = move || {
            // The real run says all that this one would.
            let quietly =
                |stand_in: &Device| with_default(NoSubscriber::new(), || step(&cluster.choose(&job)?, stand_in));
            if let Err(error) = device.compile_ahead(quietly) {
                tracing::debug!("some kernels were not compiled ahead: {error}");
            }
        };
        Self(thread::Builder::new().name("rehearsal".into()).spawn(rehearse).ok())
    }
}

/// NVRTC could crash if the process ended while it compiles.
impl Drop for Rehearsal {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

/// Rank 0's first step, on full micro-batches.
fn step(job: &Job, stand_in: &Device) -> Result<()> {
    let world = if job.ranks > 1 { World::alone().pretend(job.ranks, None)? } else { World::alone() };
    let (spec, blueprint) = job.declare()?;
    let mut fsdp = job.engine(spec).build(&world, stand_in)?;
    let model = LanguageModel::new(blueprint, &fsdp)?;
    let tokens = vec![0; job.micro_batch_size() * job.seq_length()];
    let batch = Batch::new(job.seq_length(), &tokens, &tokens);
    if job.only_evaluates {
        let mut evaluation = fsdp.evaluate(1)?;
        model.evaluate(&mut evaluation.micro_batch()?, batch)?;
        return evaluation.finish(0).map(drop);
    }

    // Later micro-batches add to gradients that the first has set.
    let rounds = job.rounds().min(2);
    let mut step = fsdp.step(rounds)?;
    for _ in 0..rounds {
        model.train(&mut step.micro_batch()?, batch)?;
    }
    step.discard(0)?;

    // A stand-in counts no tokens, and so makes no update. The optimizers share one program for each type of weights.
    let row = |dtype| stand_in.zeros(dtype, 1, 1);
    let compute = row(job.settings.engine.precision(true).dtype())?;
    let update =
        ops::SgdStep { lr: 0.0, momentum: 0.0, weight_decay: 0.0, grad_scale: 1.0, rounding: ops::Rounding::default() };
    ops::sgd(stand_in.stream(), row(DType::F32)?.view(), row(DType::F32)?.view(), None, Some(compute.view()), update)
}
