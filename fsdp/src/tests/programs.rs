//! Random programs over two engines and their world. Each must end soon, with the right values or an error.
//!
//! The engines have the same names and shapes, so nothing but their order keeps their collectives apart. Every weight is
//! its engine's offset plus its own index, and every update takes 1 from the offset.

use std::env;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use flatshard_collectives::internal::{WorldInternals, WorldThreads};
use flatshard_collectives::{Launch, World};
use flatshard_kernels::{Device, ErrorKind, Result};

use super::{Constant, Open, chain, on_cpu_and_cuda};
use crate::hash::mix;
use crate::{Fsdp, Options, ParamId, Sgd, Step, Strategy, UnitId};

const UNITS: usize = 3;
const SHAPE: [usize; 2] = [4, 70];
const MAX_RANKS: usize = 4;
const WRONG: &str = "wrong value";

struct Rng(u64);

impl Rng {
    fn below(&mut self, limit: usize) -> usize {
        self.0 += 1;
        mix(self.0) as usize % limit
    }
}

#[derive(Clone, Debug)]
struct PassKind {
    trains: bool,
    /// For each rank's micro-batches, the forward visits that it skips, as bits.
    micro_batches: Vec<Vec<usize>>,
}

#[derive(Clone, Debug)]
enum Action {
    Sum,
    Read,
    Save,
    Load,
    PassKind(PassKind),
    /// The other engine acts after this one's micro-batches, and before their `finish`.
    Nested {
        outer: PassKind,
        catches_up: bool,
        inner: Box<Action>,
    },
    /// Both are open at once, and take their micro-batches in turn.
    Alternating(PassKind, PassKind),
}

#[derive(Debug)]
struct Program {
    strategy: Strategy,
    /// Each with the engine that it is for.
    actions: Vec<(usize, Action)>,
    /// The last rank leaves this action out, or with `true` gives it to the other engine.
    slip: Option<(usize, bool)>,
}

impl PassKind {
    fn random(rng: &mut Rng, ranks: usize) -> Self {
        let is_even = rng.below(3) == 0;
        let mut of_rank = |_| match is_even {
            true => vec![0; 2],
            false => (0..rng.below(3)).map(|_| rng.below(2) * rng.below(1 << UNITS)).collect(),
        };
        Self { micro_batches: (0..ranks).map(&mut of_rank).collect(), trains: rng.below(2) == 0 }
    }

    fn is_even(&self) -> bool {
        self.micro_batches.iter().all(|own| *own == self.micro_batches[0])
    }
}

impl Action {
    fn random(rng: &mut Rng, ranks: usize, kinds: usize) -> Self {
        match rng.below(kinds) {
            0 => Self::Sum,
            1 => Self::Read,
            2 => Self::Save,
            3 => Self::Load,
            4..=6 => Self::PassKind(PassKind::random(rng, ranks)),
            7 => Self::Alternating(PassKind::random(rng, ranks), PassKind::random(rng, ranks)),
            _ => Self::Nested {
                outer: PassKind::random(rng, ranks),
                catches_up: rng.below(3) > 0,
                inner: Box::new(Self::random(rng, ranks, 7)),
            },
        }
    }

    /// Whether the docs promise that it works.
    fn is_sound(&self) -> bool {
        match self {
            Self::Nested { outer, catches_up, .. } => *catches_up || outer.is_even(),
            Self::Alternating(first, second) => first.is_even() && second.is_even(),
            _ => true,
        }
    }
}

impl Program {
    fn random(seed: u64, ranks: usize) -> Self {
        let rng = &mut Rng(mix(seed) >> 1);
        let actions: Vec<_> = (0..6).map(|_| (rng.below(2), Action::random(rng, ranks, 10))).collect();
        let slip = (rng.below(4) == 0).then(|| (rng.below(actions.len()), rng.below(2) == 0));
        // Mostly the strategy with the most collectives.
        let strategy = Strategy::ALL.get(rng.below(8)).copied().unwrap_or(Strategy::OptimGradsParams);
        Self { strategy, actions, slip }
    }

    fn is_sound(&self) -> bool {
        self.slip.is_none() && self.actions.iter().all(|(_, action)| action.is_sound())
    }

    fn run(&self, world: &World, device: &Device, folder: &Path) -> Result<()> {
        let engine = |number| Engine::new(world, device, self.strategy, number, folder);
        let [mut first, mut second] = [engine(0)?, engine(1)?];
        for (index, (number, action)) in self.actions.iter().enumerate() {
            let slip = self.slip.filter(|slip| slip.0 == index && world.rank() + 1 == world.size());
            match (slip, *number) {
                (Some((_, false)), _) => {}
                (None, 0) | (Some(_), 1) => first.act(action, Some(&mut second))?,
                _ => second.act(action, Some(&mut first))?,
            }
        }
        first.act(&Action::Read, None)?;
        second.act(&Action::Read, None)
    }

    /// Panics unless `outcome` is allowed.
    fn judge(&self, outcome: &Result<()>) {
        let Err(error) = outcome else { return };
        let is_quick_and_honest = error.kind() != ErrorKind::Timeout && !error.to_string().contains("panicked");
        assert!(is_quick_and_honest && !self.is_sound(), "{error:?} in {self:#?}");
    }
}

struct Engine {
    fsdp: Fsdp,
    model: Model,
    folder: std::path::PathBuf,
    has_saved: bool,
}

struct Model {
    units: Vec<(UnitId, ParamId)>,
    constant: Constant,
    offset: f32,
    rank: usize,
}

impl Model {
    fn check(&self, weights: &[f32]) {
        let is_right =
            weights.iter().enumerate().all(|(index, weight)| (weight - self.offset - index as f32).abs() < 0.1);
        assert!(is_right, "{WRONG}: {weights:?} at an offset of {}", self.offset);
    }

    fn start<'a>(&self, fsdp: &'a mut Fsdp, pass: &PassKind) -> Result<Step<'a>> {
        let count = pass.micro_batches[self.rank].len();
        if pass.trains { fsdp.step(count) } else { fsdp.evaluate(count) }
    }

    fn micro_batch(&self, step: &mut Step<'_>, pass: &PassKind, index: usize) -> Result<()> {
        let Some(skipped) = pass.micro_batches[self.rank].get(index) else { return Ok(()) };
        let mut batch = step.micro_batch()?;
        for (_, &(unit, param)) in self.units.iter().enumerate().filter(|(bit, _)| skipped >> bit & 1 == 0) {
            self.check(&batch.forward(unit, |unit| unit.stream().read(unit.weight(param)?))?);
        }
        for &(unit, param) in self.units.iter().rev().filter(|_| pass.trains) {
            batch.backward(unit, |unit| self.constant.add(unit, param, 1.0))?;
        }
        Ok(())
    }

    /// Each micro-batch counts one token and adds 1, so the mean gradient is 1.
    fn finish(&mut self, step: Step<'_>, pass: &PassKind) -> Result<()> {
        let report = step.finish(pass.micro_batches[self.rank].len() as u64)?;
        self.offset -= f32::from(pass.trains && report.tokens() > 0);
        Ok(())
    }
}

impl Engine {
    fn new(world: &World, device: &Device, strategy: Strategy, number: usize, folder: &Path) -> Result<Self> {
        let (spec, units) = chain(UNITS, SHAPE);
        let builder = Fsdp::builder(spec).options(Options::new().strategy(strategy).clip_grad(0.0));
        let mut fsdp = builder.optimizer(Sgd::new(1.0)).build(world, device)?;
        let offset = 1000.0 * number as f32;
        fsdp.load_weights(|_, range, values| {
            for (value, index) in values.iter_mut().zip(range) {
                *value = offset + index as f32;
            }
            Ok(())
        })?;
        let model = Model { units, constant: Constant::new(&fsdp, SHAPE)?, offset, rank: world.rank() };
        Ok(Self { fsdp, model, folder: folder.join(number.to_string()), has_saved: false })
    }

    fn act(&mut self, action: &Action, other: Option<&mut Self>) -> Result<()> {
        let Self { fsdp, model, folder, has_saved } = self;
        match action {
            Action::Sum => {
                let ranks = fsdp.world().size();
                let [sum] = fsdp.world().sum([model.rank as f64 + 1.0])?;
                assert!(sum == (ranks * (ranks + 1) / 2) as f64, "{WRONG}: a sum of {sum}");
            }
            Action::Load if *has_saved => model.offset = fsdp.load(folder)?,
            Action::Read | Action::Load => model.check(&fsdp.read_param(model.units[1].1)?),
            Action::Save => {
                fsdp.save(folder, &model.offset)?;
                *has_saved = true;
            }
            Action::PassKind(pass) | Action::Nested { outer: pass, .. } => {
                let mut step = model.start(fsdp, pass)?;
                (0..2).try_for_each(|index| model.micro_batch(&mut step, pass, index))?;
                if let Action::Nested { catches_up, inner, .. } = action {
                    if *catches_up {
                        step.catch_up()?;
                    }
                    other.unwrap().act(inner, None)?;
                }
                model.finish(step, pass)?;
            }
            Action::Alternating(own, theirs) => {
                let other = other.unwrap();
                let mut step = model.start(fsdp, own)?;
                let mut other_step = other.model.start(&mut other.fsdp, theirs)?;
                for index in 0..2 {
                    model.micro_batch(&mut step, own, index)?;
                    other.model.micro_batch(&mut other_step, theirs, index)?;
                }
                model.finish(step, own)?;
                other.model.finish(other_step, theirs)?;
            }
        }
        Ok(())
    }
}

fn any_program_ends_soon_with_the_right_values_or_an_error(open: Open) {
    let run = |seed: u64| {
        let ranks = 1 + seed as usize % MAX_RANKS;
        let program = Program::random(seed, ranks);
        let folder = tempfile::tempdir().unwrap();
        let worlds = World::threads_with_timeout(ranks, Duration::from_secs(60));
        let outcomes = World::run_each(worlds, |world| program.run(world, &open()?, folder.path()));
        for outcome in &outcomes {
            program.judge(outcome);
        }
        ranks > 1 && outcomes.iter().all(Result::is_ok)
    };
    // Several at a time, since one that goes wrong mostly waits for a heartbeat.
    let worked: usize = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..4)
            .map(|part| scope.spawn(move || (40 * part..40 * part + 40).filter(|&seed| run(seed)).count()))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!((20..100).contains(&worked), "{worked} of 120 programs on several ranks worked");
}

on_cpu_and_cuda!(any_program_ends_soon_with_the_right_values_or_an_error);

#[test]
#[ignore = "the ranks that the next two tests start"]
fn rank() {
    let (Ok(seed), Ok(folder)) = (env::var("TEST_SEED"), env::var("TEST_FOLDER")) else { return };
    let world = World::from_env_with_timeout(Duration::from_secs(60)).unwrap();
    let device =
        if env::var("TEST_DEVICE").unwrap() == "cuda" { world.gpu().unwrap() } else { Device::cpu_with_threads(1) };
    let program = Program::random(seed.parse().unwrap(), world.size());
    let outcome = World::run_each(vec![world], |world| program.run(world, &device, folder.as_ref()));
    program.judge(&outcome[0]);
}

fn run_as_processes(device: &str, seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let variables = [("DEVICE", device), ("SEED", &seed.to_string()), ("FOLDER", folder.path().to_str().unwrap())];
    let launch = Launch::new("env").args(variables.map(|(name, value)| format!("TEST_{name}={value}")));
    let launch =
        launch.args([env::current_exe().unwrap()]).args(["tests::programs::rank", "--exact", "--ignored", "-q"]);
    assert_eq!(launch.nproc_per_node(2 + seed as usize % 2).run(), Ok(ExitCode::SUCCESS), "seed {seed}");
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "an emulator cannot start the ranks")]
fn so_does_any_program_of_cpu_processes() {
    for seed in 0..8 {
        run_as_processes("cpu", seed);
    }
}

#[test]
#[ignore = "needs a CUDA GPU, and NCCL"]
fn so_does_any_program_over_nccl_on_cuda() {
    std::thread::scope(|scope| {
        for first in 0..4 {
            scope.spawn(move || (first..16).step_by(4).for_each(|seed| run_as_processes("cuda", seed)));
        }
    });
}
