//! Many random cases, and the shrinking and replay of one that fails.

use std::fmt;

use flatshard_kernels::{Device, Error, Result};
use proptest::strategy::{BoxedStrategy, Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::case::Case;
use super::strategies::{cases, cases_of, large_cases};
use crate::ModelSpec;

/// The most smaller cases that are tried after a failure.
const MAX_SHRINKS: usize = 400;

/// One in this many of [`Sizes::Mixed`] is large.
const LARGE_EVERY: u64 = 10;

/// What a large case's replay token starts with.
const LARGE_PREFIX: &str = "large.";

/// The size of the random models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sizes {
    /// Odd shapes with sides under 40, on up to 8 ranks.
    Small,
    /// Matrices of 3 to 4 million elements in 16 bits, whose gradients an H100 or H200 computes and accumulates with
    /// flatshard's own matmul, as it does a real model's.
    Large,
    /// Every tenth case is large.
    Mixed,
}

/// A seeded run of random [`Case`]s.
///
/// ```
/// # use {flatshard_fsdp::testing::*, flatshard_fsdp::*, flatshard_kernels::*};
/// let mut spec = ModelSpec::new();
/// let unit = spec.unit("layer");
/// spec.param(unit, "layer.weight", [7, 33], Init::normal(0.02));
/// Stress::new(3).model(&spec).run(|| Ok(Device::cpu_with_threads(1)), |passed| println!("{passed} passed"))?;
/// # Ok::<(), Failure>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Stress {
    cases: u64,
    seed: u64,
    sizes: Option<Sizes>,
    model: Option<ModelSpec>,
}

impl Stress {
    /// This many cases of random models, from seed 0.
    pub fn new(cases: u64) -> Self {
        Self { cases, seed: 0, sizes: None, model: None }
    }

    /// Picks other cases.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The default is [`Sizes::Mixed`] on a GPU, and [`Sizes::Small`] on a CPU. A [model](Self::model) keeps its own size.
    pub fn sizes(self, sizes: Sizes) -> Self {
        Self { sizes: Some(sizes), ..self }
    }

    /// Uses this model in every case.
    pub fn model(self, spec: &ModelSpec) -> Self {
        Self { model: Some(spec.clone()), ..self }
    }

    /// Runs the cases, with each rank on a device from `open`, and tells `progress` how many have passed.
    pub fn run(&self, open: impl Fn() -> Result<Device> + Sync, progress: impl FnMut(u64)) -> Result<(), Failure> {
        let on_gpu = || open().is_ok_and(|device| device.is_cuda());
        let sizes = self.sizes.unwrap_or_else(|| if on_gpu() { Sizes::Mixed } else { Sizes::Small });
        self.search(sizes, |case| case.run(&open), progress)
    }

    /// The case behind a [`Failure::token`], for the same model and version of flatshard.
    pub fn replay(&self, token: &str) -> Result<Case> {
        let parse = || {
            let large = token.strip_prefix(LARGE_PREFIX).filter(|_| self.model.is_none());
            let [seed, index, moves] = large.unwrap_or(token).split('.').collect::<Vec<_>>().try_into().ok()?;
            let mut tree = self.tree(seed.parse().ok()?, index.parse().ok()?, large.is_some());
            // Run lengths of shrinking and of taking the last shrink back, in turn.
            for (turn, count) in moves.split('-').enumerate() {
                let count = count.parse().ok().filter(|&count| count <= MAX_SHRINKS)?;
                for _ in 0..count {
                    let moved = if turn % 2 == 0 { tree.simplify() } else { tree.complicate() };
                    if !moved {
                        return None;
                    }
                }
            }
            Some(tree.current())
        };
        parse().ok_or_else(|| Error::invalid(format_args!("{token:?} is no replay token of this version and model")))
    }

    pub(super) fn search(
        &self,
        sizes: Sizes,
        test: impl Fn(&Case) -> Result<()>,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Failure> {
        for index in 0..self.cases {
            let is_large = match sizes {
                _ if self.model.is_some() => false,
                Sizes::Small => false,
                Sizes::Large => true,
                Sizes::Mixed => (index + 1).is_multiple_of(LARGE_EVERY),
            };
            let prefix = if is_large { LARGE_PREFIX } else { "" };
            let mut tree = self.tree(self.seed, index, is_large);
            let Err(error) = test(&tree.current()) else {
                progress(index + 1);
                continue;
            };
            let token = |moves: &[usize]| {
                let moves: Vec<_> = moves.iter().map(usize::to_string).collect();
                format!("{prefix}{}.{index}.{}", self.seed, moves.join("-"))
            };
            let mut moves = vec![0];
            let mut failed = true;
            let mut smallest = Failure { case: Box::new(tree.current()), error, token: token(&moves) };
            for _ in 0..MAX_SHRINKS {
                let moved = if failed { tree.simplify() } else { tree.complicate() };
                if !moved {
                    break;
                }
                let was_shrinking = moves.len() % 2 == 1;
                match moves.last_mut() {
                    Some(count) if was_shrinking == failed => *count += 1,
                    _ => moves.push(1),
                }
                let outcome = test(&tree.current());
                failed = outcome.is_err();
                if let Err(error) = outcome {
                    smallest = Failure { case: Box::new(tree.current()), error, token: token(&moves) };
                }
            }
            return Err(smallest);
        }
        Ok(())
    }

    fn tree(&self, seed: u64, index: u64, is_large: bool) -> Box<dyn ValueTree<Value = Case>> {
        let strategy: BoxedStrategy<Case> = match &self.model {
            Some(spec) => cases_of(spec).boxed(),
            None if is_large => large_cases(1).boxed(),
            None => cases().boxed(),
        };
        let key = [seed, index, 0, 0].map(u64::to_le_bytes).concat();
        let mut runner = TestRunner::new_with_rng(Config::default(), TestRng::from_seed(RngAlgorithm::ChaCha, &key));
        strategy.new_tree(&mut runner).expect("the strategies reject no value")
    }
}

/// The smallest failing case that shrinking found.
pub struct Failure {
    case: Box<Case>,
    error: Error,
    token: String,
}

impl Failure {
    /// The case.
    pub fn case(&self) -> &Case {
        &self.case
    }

    /// What went wrong in it.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// What [`Stress::replay`] and `flatshard stress --replay` take.
    pub fn token(&self) -> &str {
        &self.token
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\nin this case:\n{:?}replay token: {}", self.error, self.case, self.token)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
