//! Many random cases, and the shrinking and replay of one that fails.

use std::fmt;

use flatshard_kernels::{Device, Error, Result};
use proptest::strategy::{BoxedStrategy, Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::{Case, cases, cases_of};
use crate::ModelSpec;

/// The most smaller cases that are tried after a failure.
const MAX_SHRINKS: usize = 400;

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
    model: Option<ModelSpec>,
}

impl Stress {
    /// This many cases of random models, from seed 0.
    pub fn new(cases: u64) -> Self {
        Self { cases, seed: 0, model: None }
    }

    /// Picks other cases.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Uses this model in every case.
    pub fn model(self, spec: &ModelSpec) -> Self {
        Self { model: Some(spec.clone()), ..self }
    }

    /// Runs the cases, with each rank on a device from `open`, and tells `progress` how many have passed.
    pub fn run(&self, open: impl Fn() -> Result<Device> + Sync, progress: impl FnMut(u64)) -> Result<(), Failure> {
        self.search(|case| case.run(&open), progress)
    }

    /// The case behind a [`Failure::token`], for the same model and version of flatshard.
    pub fn replay(&self, token: &str) -> Result<Case> {
        let parse = || {
            let [seed, index, moves] = token.split('.').collect::<Vec<_>>().try_into().ok()?;
            let mut tree = self.tree(seed.parse().ok()?, index.parse().ok()?);
            // Run lengths of shrinking and of taking the last shrink back, in turn.
            for (turn, count) in moves.split('-').enumerate() {
                let count = count.parse().ok().filter(|&count| count <= MAX_SHRINKS)?;
                (0..count).all(|_| if turn % 2 == 0 { tree.simplify() } else { tree.complicate() }).then_some(())?;
            }
            Some(tree.current())
        };
        parse().ok_or_else(|| Error::invalid(format_args!("{token:?} is no replay token of this version and model")))
    }

    pub(super) fn search(
        &self,
        test: impl Fn(&Case) -> Result<()>,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Failure> {
        for index in 0..self.cases {
            let mut tree = self.tree(self.seed, index);
            let Err(error) = test(&tree.current()) else {
                progress(index + 1);
                continue;
            };
            let token = |moves: &[usize]| {
                format!("{}.{index}.{}", self.seed, moves.iter().map(usize::to_string).collect::<Vec<_>>().join("-"))
            };
            let (mut moves, mut failed) = (vec![0], true);
            let mut smallest = Failure { case: Box::new(tree.current()), error, token: token(&moves) };
            for _ in 0..MAX_SHRINKS {
                if !(if failed { tree.simplify() } else { tree.complicate() }) {
                    break;
                }
                match moves.len() % 2 == usize::from(failed) {
                    true => moves.last_mut().into_iter().for_each(|count| *count += 1),
                    false => moves.push(1),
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

    fn tree(&self, seed: u64, index: u64) -> Box<dyn ValueTree<Value = Case>> {
        let strategy: BoxedStrategy<Case> = match &self.model {
            Some(spec) => cases_of(spec).boxed(),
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
