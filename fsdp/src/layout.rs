//! Where each parameter lies in the flat buckets.

use std::collections::BTreeMap;
use std::ops::Range;

use flatshard_kernels::ops::BLOCK;
use flatshard_kernels::{DType, Result, ensure};

use crate::boxes::{Boxes, share};
use crate::mesh::{Axis, Mesh, ParamKind};
use crate::spec::{MAX_ELEMENTS, ParamSpec, Stack};
use crate::{MeshAxis, ModelSpec, Options, Precision, UnitId};

/// A unit's parameters of one type, trainability and kind, end to end.
#[derive(Clone, Debug)]
pub(crate) struct Bucket {
    pub(crate) unit: UnitId,
    pub(crate) dtype: DType,
    pub(crate) trained: bool,
    pub(crate) kind: ParamKind,
    /// Padded, so that every rank owns the same whole number of blocks.
    pub(crate) len: usize,
    pub(crate) params: Vec<usize>,
}

impl Bucket {
    /// Of its compute weights.
    pub(crate) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

/// Where a parameter lies in its bucket, as a matrix.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ParamInfo {
    pub(crate) bucket: usize,
    pub(crate) offset: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// In an FP8 bucket, the number of its first scale.
    pub(crate) scale: usize,
    /// How many it has there, for equal runs of its rows: one, or one for each of this rank's experts.
    pub(crate) scale_count: usize,
    /// The elements of zeros that follow it in its stack.
    pub(crate) padding: usize,
}

impl ParamInfo {
    pub(crate) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.rows * self.cols
    }

    pub(crate) fn padded_len(&self) -> usize {
        self.rows * self.cols + self.padding
    }
}

/// The part of one parameter that lies in some range of its bucket.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) param: usize,
    pub(crate) bucket: usize,
    pub(crate) in_bucket: Range<usize>,
    /// Counted through this rank's [`Boxes`].
    pub(crate) local: Range<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) buckets: Vec<Bucket>,
    pub(crate) unit_buckets: Vec<Range<usize>>,
    pub(crate) params: Vec<ParamInfo>,
    pub(crate) stacks: Vec<ParamInfo>,
    /// How many FP8 scales there are.
    pub(crate) scales: usize,
    /// Of each parameter.
    pub(crate) boxes: Vec<Boxes>,
}

impl Layout {
    pub(crate) fn new(spec: &ModelSpec, options: &Options, mesh: &Mesh) -> Result<Self> {
        spec.validate(mesh.expert_groups)?;
        let runs = runs_by_bucket(spec, options, mesh)?;
        let zeros = zeros_after_each_param(spec)?;
        let boxes = Vec::from_iter(spec.params.iter().map(|param| Boxes::new(param, mesh)));

        let mut buckets = Vec::new();
        let mut params = vec![ParamInfo::default(); spec.params.len()];
        let mut scales = 0;
        for (BucketKey { unit, dtype, trained, kind }, runs) in runs {
            let mut end = 0usize;
            for run in &runs {
                end = end.next_multiple_of(BLOCK);
                let mut offset = end;
                // Every rank numbers the scales of all experts, since all compare them in one collective.
                let (all_scales, own_scales) = match &spec.params[run[0]] {
                    only if only.experts && run.len() == 1 && zeros[only.index] == 0 => {
                        let experts = only.shape[0];
                        (experts.max(1), share(experts, mesh.expert_groups, mesh.index(MeshAxis::Expert)))
                    }
                    _ => (1, 0..1),
                };
                let scale = scales + own_scales.start;
                let scale_count = own_scales.len().max(1);
                for &member in *run {
                    let param = &spec.params[member];
                    let info = matrix(param, &boxes[member], zeros[member]);
                    params[member] = ParamInfo { bucket: buckets.len(), offset, scale, scale_count, ..info };
                    offset += info.padded_len();
                    // Room for the largest share, so that buckets have one size on all ranks.
                    end += matrix(param, &Boxes::new(param, &mesh.first_along_tensor()), zeros[member]).padded_len();
                }
                scales += if dtype == DType::F8E4M3 { all_scales } else { 0 };
            }
            let len = end.max(1).next_multiple_of(BLOCK * mesh.size(Axis::Dp(kind)));
            buckets.push(Bucket { unit, dtype, trained, kind, len, params: runs.concat() });
        }

        let stacks = spec.stacks.iter().map(|stack| stack_info(spec, stack, &params)).collect();
        let first_of = |unit| buckets.partition_point(|bucket| bucket.unit.0 < unit);
        let unit_buckets = (0..spec.units.len()).map(|unit| first_of(unit)..first_of(unit + 1)).collect();
        Ok(Self { buckets, unit_buckets, params, stacks, scales, boxes })
    }

    /// The part of a parameter inside a range of its bucket, unless there is none.
    pub(crate) fn piece(&self, param: usize, within: &Range<usize>) -> Option<Piece> {
        let info = self.params[param];
        let whole = info.range();
        let in_bucket = whole.start.max(within.start)..whole.end.min(within.end);
        let local = in_bucket.start - whole.start..in_bucket.end.saturating_sub(whole.start);
        (!in_bucket.is_empty()).then_some(Piece { param, bucket: info.bucket, in_bucket, local })
    }
}

/// What the parameters of a bucket have in common. Buckets are numbered in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BucketKey {
    unit: UnitId,
    dtype: DType,
    trained: bool,
    kind: ParamKind,
}

/// A run is a stack, or a parameter on its own. Their order follows from the spec alone, never from the rank count, which
/// the deterministic norm relies on.
fn runs_by_bucket<'a>(
    spec: &'a ModelSpec,
    options: &Options,
    mesh: &Mesh,
) -> Result<BTreeMap<BucketKey, Vec<&'a [usize]>>> {
    let stack_of = stack_of_each_param(spec)?;
    let has_tensor_axis = mesh.size(Axis::Along(MeshAxis::Tensor)) > 1;
    let mut runs: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for param in &spec.params {
        let run: &[usize] = match stack_of[param.index] {
            Some(stack) => &spec.stacks[stack].members,
            None => std::slice::from_ref(&param.index),
        };
        if run[0] != param.index {
            continue;
        }
        let kind = match param.split {
            Some(_) if has_tensor_axis => ParamKind::Split,
            _ if param.experts => ParamKind::Expert,
            _ => ParamKind::Dense,
        };
        let trained = run.iter().any(|&member| !spec.params[member].frozen);
        // A frozen bucket has no main weights, so FP8 would be all that a checkpoint keeps of it.
        let fp8 =
            options.precision == Precision::Fp8 && trained && run.iter().all(|&member| spec.params[member].allows_fp8);
        let narrow = if fp8 { DType::F8E4M3 } else { options.precision.dtype() };
        let dtype = if param.keep_f32 { DType::F32 } else { narrow };
        runs.entry(BucketKey { unit: param.unit, dtype, trained, kind }).or_default().push(run);
    }
    Ok(runs)
}

/// Matrices are stacked by rows, and vectors are joined.
fn stack_info(spec: &ModelSpec, stack: &Stack, params: &[ParamInfo]) -> ParamInfo {
    let Stack { members, padding, .. } = stack;
    let first = ParamInfo { padding: 0, ..params[members[0]] };
    let infos = members.iter().map(|&member| params[member]);
    let zeros: usize = padding.iter().sum();
    match spec.params[members[0]].shape.len() {
        0 | 1 => ParamInfo { cols: zeros + infos.map(|info| info.cols).sum::<usize>(), ..first },
        _ => ParamInfo { rows: zeros + infos.map(|info| info.rows).sum::<usize>(), ..first },
    }
}

/// The matrix that one rank's operations see. `zeros` is its padding: in rows, or for a vector in elements.
fn matrix(param: &ParamSpec, boxes: &Boxes, zeros: usize) -> ParamInfo {
    let mut shape = boxes.local_shape(&param.shape);
    let cols = shape.pop().unwrap_or(1);
    let padding = if shape.is_empty() { zeros } else { zeros * cols };
    ParamInfo { rows: shape.iter().product(), cols, padding, ..ParamInfo::default() }
}

/// In rows, or for a vector in elements.
fn zeros_after_each_param(spec: &ModelSpec) -> Result<Vec<usize>> {
    let mut paddings = vec![0; spec.params.len()];
    let mut total = 0usize;
    for (&member, &zeros) in spec.stacks.iter().flat_map(|stack| stack.members.iter().zip(&stack.padding)) {
        let ParamSpec { name, shape, .. } = &spec.params[member];
        let row_len = if let [_, .., cols] = shape[..] { cols } else { 1 };
        paddings[member] = zeros;
        total = total.saturating_add(zeros.saturating_mul(row_len.max(1)));
        ensure!(total <= MAX_ELEMENTS, "with that of {name} the padding passes the limit of 2^48 elements");
    }
    Ok(paddings)
}

fn stack_of_each_param(spec: &ModelSpec) -> Result<Vec<Option<usize>>> {
    let kind = |param: &ParamSpec| {
        let cols = param.shape.last().filter(|_| param.shape.len() > 1).copied();
        let split = param.split.as_ref().map(|split| {
            let splits_rows_apart = cols.is_some() && split.dim + 1 == param.shape.len();
            splits_rows_apart.then(|| split.sections.clone())
        });
        (param.unit, param.keep_f32, param.experts, split, param.has_partial_gradient, cols)
    };
    let mut stack_of = vec![None; spec.params.len()];
    for (stack, Stack { members, .. }) in spec.stacks.iter().enumerate() {
        ensure!(!members.is_empty(), "a list of adjacent parameters is empty");
        let first = &spec.params[members[0]];
        for param in members.iter().map(|&member| &spec.params[member]) {
            let earlier = stack_of[param.index].replace(stack);
            ensure!(earlier.is_none(), "{} is declared adjacent twice, but can lie in only one place", param.name);
            ensure!(
                kind(param) == kind(first),
                "{} {:?} cannot be adjacent to {} {:?}: they need one unit, type, placement and row length",
                param.name,
                param.shape,
                first.name,
                first.shape
            );
        }
    }
    Ok(stack_of)
}
