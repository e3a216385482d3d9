//! Runs the user's program on the ranks of one launch, and records what it computes.

use std::cell::RefCell;
use std::ops::Range;
use std::path::Path;

use flatshard_collectives::World;
use flatshard_kernels::{Device, Error, Result, ensure};

use super::setting::Launch;
use crate::testing::ranks::{perturbation_of, run_ranks};
use crate::{Builder, Fsdp, ParamSpec, Precision, Report};

/// One parameter in one step.
#[derive(Clone, Debug)]
pub(super) struct ParamRecord {
    pub name: String,
    /// Before the step.
    pub weights: Vec<f32>,
    /// Of the summed loss, without the loss scale. Empty if it is frozen.
    pub gradient: Vec<f32>,
}

#[derive(Clone, Debug)]
pub(super) struct StepRecord {
    /// Summed over the counted tokens.
    pub loss: f64,
    pub params: Vec<ParamRecord>,
}

/// Where each step's weights come from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Start<'a> {
    /// From the program, and then from its optimizer.
    Fresh,
    /// From these records, by the step's number.
    From(&'a [StepRecord]),
}

#[derive(Clone, Copy, Debug)]
enum Checkpointing<'a> {
    None,
    SaveAtEnd(&'a Path),
    LoadAtStart(&'a Path),
}

/// One rank of one run of a [`LoopCheck`](super::LoopCheck).
#[derive(Debug)]
pub struct Trial<'a> {
    world: &'a World,
    device: Device,
    launch: &'a Launch,
    steps: Range<usize>,
    start: Start<'a>,
    checkpointing: Checkpointing<'a>,
    records: RefCell<Vec<StepRecord>>,
}

impl Trial<'_> {
    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The precision of the engine that [`build`](Self::build) makes.
    pub fn precision(&self) -> Precision {
        self.launch.options.precision
    }

    /// Builds the engine on this run's ranks. Its options and perturbation replace the builder's.
    pub fn build(&self, builder: Builder) -> Result<Fsdp> {
        let perturbation = perturbation_of(self.world, &self.launch.perturbations);
        let builder = builder.options(self.launch.options.clone()).perturb(perturbation);
        builder.build(self.world, &self.device)
    }

    /// Calls `step` for each training step, with its number and the numbers of this rank's micro-batches in it, which may
    /// be none. The data must follow from those two numbers alone. `step` returns the report of [`finish`](crate::Step::finish).
    pub fn train(
        &self,
        fsdp: &mut Fsdp,
        mut step: impl FnMut(&mut Fsdp, usize, &[usize]) -> Result<Report>,
    ) -> Result<()> {
        ensure!(fsdp.plan().options == self.launch.options, "the engine must come from `Trial::build`");
        if let Checkpointing::LoadAtStart(folder) = self.checkpointing {
            fsdp.load::<()>(folder)?;
        }
        let params: Vec<ParamSpec> = fsdp.spec().params().cloned().collect();
        // Dealt out as deterministic mode needs.
        let micro_batches = Vec::from_iter((self.world.rank()..self.launch.micro_batches).step_by(self.world.size()));
        for number in self.steps.clone() {
            if let Start::From(records) = self.start {
                for (param, record) in params.iter().zip(&records[number].params) {
                    fsdp.write_param(param.id(), &record.weights)?;
                }
            }
            let weights = params.iter().map(|param| fsdp.read_param(param.id())).collect::<Result<Vec<_>>>()?;
            let report = step(fsdp, number, &micro_batches)?;
            let record = |(param, weights): (&ParamSpec, Vec<f32>)| {
                let scaled = if param.is_frozen() { Vec::new() } else { fsdp.read_main_grad(param.id())? };
                let gradient = scaled.iter().map(|value| value / report.loss_scale() as f32).collect();
                Ok(ParamRecord { name: param.name().to_owned(), weights, gradient })
            };
            let params = params.iter().zip(weights).map(record).collect::<Result<_>>()?;
            self.records.borrow_mut().push(StepRecord { loss: report.loss() * report.tokens() as f64, params });
        }
        if let Checkpointing::SaveAtEnd(folder) = self.checkpointing {
            fsdp.save(folder, &())?;
            fsdp.wait_for_save()?;
        }
        Ok(())
    }
}

/// The user's program, and where it runs.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub open: &'a (dyn Fn() -> Result<Device> + Sync),
    pub program: &'a (dyn Fn(&Trial) -> Result<()> + Sync),
}

impl Job<'_> {
    pub fn run(self, launch: &Launch, steps: Range<usize>, start: Start) -> Result<Vec<StepRecord>> {
        self.launch(launch, steps, start, Checkpointing::None)
    }

    /// The first launch takes one step, and the second the rest.
    pub fn run_with_resume(self, [first, second]: [&Launch; 2], steps: usize, start: Start) -> Result<Vec<StepRecord>> {
        let no_folder = |error| Error::invalid(format_args!("cannot make a temporary folder: {error}; set TMPDIR"));
        let folder = tempfile::tempdir().map_err(no_folder)?;
        let mut records = self.launch(first, 0..1, start, Checkpointing::SaveAtEnd(folder.path()))?;
        records.extend(self.launch(second, 1..steps, start, Checkpointing::LoadAtStart(folder.path()))?);
        Ok(records)
    }

    /// Returns rank 0's records, which hold whole parameters.
    fn launch(
        self,
        launch: &Launch,
        steps: Range<usize>,
        start: Start,
        checkpointing: Checkpointing,
    ) -> Result<Vec<StepRecord>> {
        run_ranks(launch.ranks, |world| {
            let device = (self.open)()?;
            let records = RefCell::default();
            let trial = Trial { world, device, launch, steps: steps.clone(), start, checkpointing, records };
            (self.program)(&trial)?;
            let records = trial.records.into_inner();
            ensure!(records.len() == steps.len(), "the program must call `Trial::train` once, on every rank");
            Ok(records)
        })
    }
}
