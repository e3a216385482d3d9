//! proptest strategies. Each shrinks toward one rank, one small parameter and the default options.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::{Just, any, prop_oneof};
use proptest::sample::{Index, select, subsequence};
use proptest::strategy::Strategy as Generator;

use super::case::Case;
use crate::{
    Element, Init, Keep, Lane, MeshAxis, ModelSpec, Offload, Options, OuterStrategy, Perturbation, Precision, Strategy,
    Transport, UnitId, Visit, Wire,
};

/// A number of ranks, and how they are split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mesh {
    /// All ranks.
    pub ranks: usize,
    /// For [`Options::replicas`].
    pub replicas: usize,
    /// For [`Options::context_parallel`].
    pub context_parallel: usize,
    /// For [`Options::tensor_parallel`].
    pub tensor_parallel: usize,
    /// For [`Options::expert_groups`].
    pub expert_groups: usize,
}

impl Mesh {
    /// `options` on this mesh.
    pub fn apply(self, options: Options) -> Options {
        let options = options.replicas(self.replicas).expert_groups(self.expert_groups);
        options.context_parallel(self.context_parallel).tensor_parallel(self.tensor_parallel)
    }
}

/// Every data-parallel mesh of 1 to 8 ranks whose number of expert groups divides `experts`. Each rank count is equally
/// likely.
pub fn meshes(experts: usize) -> impl Generator<Value = Mesh> {
    (1..=8usize, any::<Index>(), any::<Index>()).prop_map(move |(ranks, replicas, groups)| {
        let replicas = divisor(ranks, replicas);
        let expert_groups = divisor(gcd(ranks / replicas, experts), groups);
        Mesh { ranks, replicas, context_parallel: 1, tensor_parallel: 1, expert_groups }
    })
}

/// The same, with any tensor-parallel and context-parallel sizes.
pub fn model_parallel_meshes(experts: usize) -> impl Generator<Value = Mesh> {
    (meshes(experts), any::<Index>(), any::<Index>()).prop_map(|(mesh, tensor, context)| {
        let per_replica = mesh.ranks / mesh.replicas;
        let tensor_parallel = divisor(per_replica, tensor);
        Mesh { tensor_parallel, context_parallel: divisor(per_replica / tensor_parallel, context), ..mesh }
    })
}

fn divisor(of: usize, pick: Index) -> usize {
    *pick.get(&Vec::from_iter((1..=of).filter(|&divisor| of.is_multiple_of(divisor))))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// True one time in `odds`, and false after shrinking.
fn sometimes(odds: u32) -> impl Generator<Value = bool> {
    proptest::bool::weighted(1.0 / f64::from(odds))
}

/// Every combination of options, with one replica and one expert group.
pub fn options() -> impl Generator<Value = Options> {
    let strategies = prop_oneof![1 => Just(Strategy::default()), 3 => select(Strategy::ALL)];
    let sharding = (strategies, select(OuterStrategy::ALL), select(Keep::ALL), select(&[1, 0, 2, 5][..]));
    let numerics = (
        select(Precision::ALL),
        select(&[Wire::Fp32, Wire::Fp32, Wire::Bf16][..]),
        sometimes(4),
        sometimes(4),
        sometimes(6),
    );
    let offload = prop_oneof![2 => Just(Vec::new()), 1 => subsequence(Offload::ALL, 1..=Offload::ALL.len())];
    let parts = (sharding, numerics, select(Transport::ALL), offload);
    parts.prop_map(
        |((strategy, outer, keep, prefetch), (precision, wire, ordered, unfused, serial), transport, offload)| {
            let options =
                Options::new().strategy(strategy).outer_strategy(outer).keep_gathered(keep).prefetch(prefetch);
            options
                .precision(precision)
                .wire(wire)
                .transport(transport)
                .offload(&offload)
                .deterministic(ordered)
                .fusion(!unfused)
                .overlap(!serial)
        },
    )
}

/// Pauses of up to 0.4 ms on any of a rank's streams, and mostly poison.
pub fn perturbations() -> impl Generator<Value = Perturbation> {
    (any::<u8>(), vec(sometimes(4), Lane::ALL.len()), sometimes(4)).prop_map(|(seed, slow, clean)| {
        let slow = Lane::ALL.iter().zip(slow).filter(|(_, slow)| *slow);
        let calm = Perturbation::new(seed.into()).poison(!clean);
        slow.fold(calm, |perturbation, (&lane, _)| perturbation.delay(lane, Duration::from_micros(400)))
    })
}

/// Any sequence of up to 12 visits: units are left out, repeated, and run backward before forward.
pub fn routes(units: Vec<UnitId>) -> impl Generator<Value = Vec<Visit>> {
    steps().prop_map(move |steps| route(&units, &steps))
}

fn steps() -> impl Generator<Value = Vec<(Index, bool)>> {
    vec((any::<Index>(), any::<bool>()), 0..=12)
}

fn route(units: &[UnitId], steps: &[(Index, bool)]) -> Vec<Visit> {
    let visit = |&(unit, backward): &(Index, bool)| {
        let unit = *unit.get(units);
        if backward { Visit::Backward(unit) } else { Visit::Forward(unit) }
    };
    if units.is_empty() { Vec::new() } else { steps.iter().map(visit).collect() }
}

/// Expert parameters have a multiple of this many rows.
const EXPERTS: usize = 12;

/// Up to five units with odd shapes: scalars, vectors, empty tensors, stacks with padding, experts, split, frozen,
/// fp32 and FP8 parameters, units that open others or run collectives, and half of the time a route of their own.
/// Any divisor of 12 can be the number of expert groups.
pub fn models() -> impl Generator<Value = ModelSpec> {
    let size = || prop_oneof![12 => 1..8usize, 8 => 8..40usize, 1 => Just(0)];
    let member = || (size(), sometimes(6), prop_oneof![5 => Just(0), 1 => 1..9usize]);
    let members = prop_oneof![3 => vec(member(), 1), 1 => vec(member(), 2..4)];
    // The dimension, and whether it has two sections.
    let split = proptest::option::weighted(0.5, (any::<Index>(), sometimes(3)));
    let axes = (sometimes(4), sometimes(3), sometimes(12));
    let run = (
        select(&[2, 2, 2, 1, 0, 3][..]),
        size(),
        members,
        sometimes(6),
        sometimes(4),
        sometimes(2),
        split,
        sometimes(2),
    );
    let unit = (vec(run, 0..4), proptest::option::weighted(0.25, any::<Index>()), sometimes(5), axes);
    (vec(unit, 1..=5), proptest::option::of(steps())).prop_map(|(units, steps)| {
        let mut spec = ModelSpec::new();
        let ids: Vec<_> = (0..units.len()).map(|unit| spec.unit(format!("u{unit}"))).collect();
        for (&unit, (runs, opens, without_weights, axes)) in ids.iter().zip(units) {
            for (dimensions, cols, members, exact, experts, fp8, split, partial) in runs {
                let experts = experts && dimensions > 1;
                let mut stack = Vec::new();
                for (rows, frozen, zeros) in members {
                    let rows = if experts { rows.min(2) * EXPERTS } else { rows };
                    let shape = [&[][..], &[rows], &[rows, cols], &[rows, 2, cols]][dimensions].to_vec();
                    let param = spec.param(unit, format!("p{}", spec.params.len()), &shape, Init::constant(0.0));
                    if let Some((dim, has_two)) = split.filter(|_| !experts && dimensions > 0) {
                        let dim = dim.index(dimensions);
                        let first = if has_two { shape[dim] / 3 } else { 0 };
                        spec.split_sections(param, dim, &[first, shape[dim] - first]);
                    }
                    if partial {
                        spec.partial_gradient(param);
                    }
                    if frozen {
                        spec.freeze(param);
                    }
                    if exact {
                        spec.keep_f32(param);
                    }
                    if experts {
                        spec.experts(param);
                    }
                    if fp8 {
                        spec.allow_fp8(param);
                    }
                    spec.gradient_kernels(param, !rows.is_multiple_of(3));
                    stack.push((param, zeros));
                }
                if !matches!(stack[..], [(_, 0)]) {
                    spec.adjacent_with_padding(&stack);
                }
            }
            if let Some(other) = opens {
                spec.opens(unit, *other.get(&ids));
            }
            if without_weights {
                spec.backward_without_weights(unit);
            }
            for (axis, communicates) in MeshAxis::IN_VISITS.into_iter().zip(<[bool; 3]>::from(axes)) {
                if communicates {
                    spec.collective(Visit::Forward(unit), axis, Element::Compute, 0);
                }
            }
        }
        if let Some(steps) = steps {
            spec.route(route(&ids, &steps));
        }
        spec
    })
}

/// Random models under random meshes, options and delays.
pub fn cases() -> impl Generator<Value = Case> {
    cases_from(models(), EXPERTS)
}

/// An H100 or H200 multiplies with flatshard's own kernel only if the output fills 85% of a wave of 66 tiles, each of 256
/// rows by 192 or 256 columns. These do: with each width, and with tiles that hang over both edges.
pub(super) const LARGE_SHAPES: [[usize; 2]; 3] = [[2048, 1536], [2048, 2048], [2040, 1528]];

/// One or two units of one matrix each, in a 16-bit precision on up to three ranks. Each side is divided by `divisor`.
pub(super) fn large_cases(divisor: usize) -> impl Generator<Value = Case> {
    let units = vec(select(&LARGE_SHAPES[..]), 1..=2);
    let work = (1..=3usize, 1..=2usize, sometimes(3), any::<u16>());
    (units, sometimes(3), options(), vec(perturbations(), 1..4), work).prop_map(
        move |(shapes, is_tied, mut options, perturbations, (ranks, micro_batches, ragged, seed))| {
            let mut spec = ModelSpec::new();
            let mut ids = Vec::new();
            for (index, shape) in shapes.into_iter().enumerate() {
                let unit = spec.unit(format!("u{index}"));
                let param =
                    spec.param(unit, format!("p{index}"), shape.map(|side| side / divisor), Init::constant(0.0));
                spec.allow_fp8(param);
                spec.gradient_kernels(param, index > 0);
                ids.push(unit);
            }
            if is_tied && let [first, last] = ids[..] {
                spec.opens(last, first);
            }
            if options.precision == Precision::Fp32 {
                options.precision = Precision::Bf16;
            }
            let case = Case { large: true, ..Case::new(&spec, &options, ranks) };
            case.micro_batches(micro_batches).ragged(ragged).perturbations(perturbations).seed(seed.into())
        },
    )
}

/// One model under random meshes, options and delays.
pub(super) fn cases_of(spec: &ModelSpec) -> impl Generator<Value = Case> + use<> {
    let experts = spec.params().filter(|param| param.experts).filter_map(|param| param.shape.first().copied());
    cases_from(Just(spec.clone()), experts.reduce(gcd).unwrap_or(1))
}

fn cases_from(models: impl Generator<Value = ModelSpec>, experts: usize) -> impl Generator<Value = Case> {
    let work = (1..=4usize, proptest::bool::weighted(0.75), sometimes(3), sometimes(6), sometimes(4), any::<u16>());
    (model_parallel_meshes(experts), options(), vec(perturbations(), 1..4), work, models).prop_map(
        |(mesh, options, perturbations, (micro_batches, ragged, evaluates, declines, generates, seed), spec)| {
            let options = mesh.apply(options);
            let case = Case::new(&spec, &options, mesh.ranks).micro_batches(micro_batches).ragged(ragged);
            let case = case.evaluates(evaluates).declines(declines).generates(generates);
            // One in four, and not the seed that a case shrinks toward.
            let case = case.whole_matrices(seed % 4 == 3);
            case.perturbations(perturbations).seed(seed.into())
        },
    )
}
