//! The random settings of a loop's check. They simplify toward one rank with default options.

use std::fmt;

use proptest::collection::vec;
use proptest::sample::select;
use proptest::strategy::Strategy as Generator;

use crate::testing::strategies::{meshes, options, perturbations};
use crate::{Options, Perturbation, Precision, Strategy, Transport, Wire};

/// In fp16. It is small, so that no gradient of a summed loss overflows, and not 1, so that forgetting it shows.
const LOSS_SCALE: f64 = 4.0;

/// One start of a job.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Launch {
    pub ranks: usize,
    pub options: Options,
    /// Of a step, on all ranks together.
    pub micro_batches: usize,
    /// Rank r takes entry r, wrapping around.
    pub perturbations: Vec<Perturbation>,
}

impl Launch {
    /// One rank that shards nothing and overlaps nothing.
    pub fn plain(options: Options, micro_batches: usize) -> Self {
        let options = options.strategy(Strategy::NoShard).overlap(false);
        Self { ranks: 1, options, micro_batches, perturbations: Vec::new() }
    }

    /// With one thing simpler or the same, of those that change no bit of a deterministic run.
    fn simpler(&self) -> Vec<Self> {
        let default = Options::new();
        let options = || self.options.clone();
        let with = |options| Self { options, ..self.clone() };
        let fewer_ranks = (1..self.ranks).map(|ranks| Self { ranks, ..with(options().replicas(1)) });
        let mut simpler = Vec::from_iter(fewer_ranks);
        simpler.extend([
            Self { perturbations: Vec::new(), ..self.clone() },
            with(options().replicas(1)),
            with(options().strategy(default.strategy)),
            with(options().outer_strategy(default.outer_strategy)),
            with(options().keep_gathered(default.keep)),
            with(options().prefetch(default.prefetch)),
            with(options().overlap(default.overlap)),
            with(options().transport(default.transport)),
            with(options().offload(&default.offload)),
        ]);
        if self.perturbations.iter().any(Perturbation::has_delays) {
            simpler.push(Self { perturbations: vec![Perturbation::new(0).poison(true)], ..self.clone() });
        }
        simpler
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Setting {
    pub first: Launch,
    /// Takes over from a checkpoint of the first step.
    pub resumed: Option<Launch>,
}

impl Setting {
    /// `resumed` takes its batch and its numerics from `first`.
    fn new(mut first: Launch, resumed: Option<Launch>) -> Self {
        let is_fp16 = first.options.precision == Precision::Fp16;
        first.options.initial_loss_scale = if is_fp16 { LOSS_SCALE } else { Options::new().initial_loss_scale };
        let resumed = resumed.map(|launch| Launch {
            options: with_numerics_of(launch.options, &first.options),
            micro_batches: first.micro_batches,
            ..launch
        });
        Self { first, resumed }
    }

    /// Two ranks with default options but for the transport. They are always tried, since most runs are like them.
    pub fn usual(precision: Precision) -> impl Iterator<Item = Self> {
        Transport::ALL.iter().map(move |&transport| {
            let options = Options::new().precision(precision).transport(transport);
            let perturbations = vec![Perturbation::new(0).poison(true)];
            Self::new(Launch { ranks: 2, options, micro_batches: 4, perturbations }, None)
        })
    }

    pub fn reference(&self) -> Launch {
        let Launch { options, micro_batches, .. } = &self.first;
        let plain = if options.deterministic {
            with_numerics_of(Options::new(), options)
        } else {
            Options::new().precision(options.precision).initial_loss_scale(1.0)
        };
        Launch::plain(plain, *micro_batches)
    }

    /// Each has one thing simpler. `precision` is the simplest that the program supports.
    pub fn simpler(&self, precision: Precision) -> Vec<Self> {
        let Self { first, resumed } = self;
        let default = Options::new();
        let options = || first.options.clone();
        let mut firsts = first.simpler();
        firsts.extend((1..first.micro_batches).map(|micro_batches| Launch { micro_batches, ..first.clone() }));
        let numerics = [
            options().precision(precision),
            options().wire(default.wire),
            options().fusion(default.fusion),
            options().deterministic(default.deterministic),
        ];
        firsts.extend(numerics.map(|options| Launch { options, ..first.clone() }));

        let mut simpler = vec![Self::new(first.clone(), None)];
        simpler.extend(firsts.into_iter().map(|first| Self::new(first, resumed.clone())));
        simpler.extend(resumed.iter().flat_map(Launch::simpler).map(|resumed| Self::new(first.clone(), Some(resumed))));
        simpler.retain(|setting| setting != self);
        simpler
    }

    /// How far a gradient may be from the reference's, as a share of its norm.
    pub fn tolerance(&self) -> f64 {
        let Options { precision, wire, fusion, .. } = self.first.options;
        let rounds_to_16_bits = wire == Wire::Bf16 || (precision != Precision::Fp32 && !fusion);
        if rounds_to_16_bits || precision == Precision::Fp16 { 3e-2 } else { 1e-4 }
    }
}

/// `options`, with the settings of `other` that decide the bits of a deterministic run.
fn with_numerics_of(options: Options, other: &Options) -> Options {
    options
        .precision(other.precision)
        .wire(other.wire)
        .fusion(other.fusion)
        .deterministic(other.deterministic)
        .initial_loss_scale(other.initial_loss_scale)
}

pub(super) fn settings(precisions: Vec<Precision>) -> impl Generator<Value = Setting> {
    let launches = || {
        (meshes(1), options(), vec(perturbations(), 1..4)).prop_map(|(mesh, options, perturbations)| Launch {
            ranks: mesh.ranks,
            options: options.replicas(mesh.replicas),
            micro_batches: 0,
            perturbations,
        })
    };
    let parts = (proptest::option::weighted(0.3, launches()), launches(), 1..=10usize, select(precisions));
    parts.prop_map(|(resumed, first, micro_batches, precision)| {
        Setting::new(Launch { options: first.options.precision(precision), micro_batches, ..first }, resumed)
    })
}

/// Only what differs from the defaults.
impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ranks: {}", self.ranks)?;
        for (name, value) in self.options.changed_settings() {
            write!(f, ", {name}: {value}")?;
        }
        if self.perturbations.iter().any(Perturbation::has_delays) {
            write!(f, ", delays on streams")?;
        }
        if self.perturbations.iter().any(|perturbation| perturbation.poison) {
            write!(f, ", NaN in released buckets")?;
        }
        Ok(())
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "micro-batches in a step: {}, {}", self.first.micro_batches, self.first)?;
        match &self.resumed {
            Some(resumed) => write!(f, "\nresumed after step 0 with {resumed}"),
            None => Ok(()),
        }
    }
}
