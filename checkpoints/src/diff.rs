//! How far two checkpoints' tensors and settings differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use crate::STATE_FILE;
use crate::error::Result;
use crate::hf::CONFIG;
use crate::read::{Checkpoint, Tensor};

const BLOCK_ELEMENTS: u64 = 1 << 20;
const MAX_COLUMN_WIDTH: usize = 100;

/// What differs between checkpoints A and B. Its `Display` is a report for people.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Each tensor that both have in one shape, equal ones too, sorted by name.
    pub tensors: Vec<TensorDiff>,
    /// The tensors that B lacks.
    pub only_in_a: Vec<String>,
    /// The tensors that A lacks.
    pub only_in_b: Vec<String>,
    /// The tensors that have two shapes, with that in A and that in B.
    pub shapes: BTreeMap<String, [Vec<u64>; 2]>,
    /// `step`, and each saved flag or setting of the config that differs, with its value in A and in B, where it has one.
    pub settings: BTreeMap<String, [Option<String>; 2]>,
}

/// How far one tensor differs. A figure that is not finite is null in JSON.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TensorDiff {
    /// Its name, such as `weights/model.norm.weight`.
    pub name: String,
    /// The largest |a − b|. It is NaN if only one side has a NaN there, or for unequal tensors that are not floats.
    pub max_abs: f64,
    /// ‖a − b‖ / ‖a‖, and 0 for equal tensors.
    pub relative_l2: f64,
}

impl Diff {
    /// Whether no tensor and no setting differs.
    pub fn is_same(&self) -> bool {
        self.differing().next().is_none()
            && self.only_in_a.is_empty()
            && self.only_in_b.is_empty()
            && self.shapes.is_empty()
            && self.settings.is_empty()
    }

    fn differing(&self) -> impl Iterator<Item = &TensorDiff> {
        self.tensors.iter().filter(|tensor| tensor.max_abs != 0.0)
    }
}

/// Compares two checkpoints, a few megabytes at a time. Each path is a run's folder or one step's.
pub fn diff(a: &Path, b: &Path) -> Result<Diff> {
    let a = Checkpoint::open(a)?;
    let b = Checkpoint::open(b)?;
    let mut diff = Diff::default();
    for in_a in a.tensors() {
        match b.tensor(in_a.name) {
            None => diff.only_in_a.push(in_a.name.into()),
            Some(in_b) if in_a.shape != in_b.shape => {
                diff.shapes.insert(in_a.name.into(), [in_a.shape.into(), in_b.shape.into()]);
            }
            Some(in_b) if in_a.dtype.is_float() && in_b.dtype.is_float() => {
                diff.tensors.push(compare_floats(&a, &b, in_a)?);
            }
            Some(in_b) => {
                let gap = if in_a.dtype == in_b.dtype && have_same_bytes(&a, &b, in_a)? { 0.0 } else { f64::NAN };
                diff.tensors.push(TensorDiff { name: in_a.name.into(), max_abs: gap, relative_l2: gap });
            }
        }
    }
    diff.only_in_b = b.tensors().filter(|in_b| a.tensor(in_b.name).is_none()).map(|in_b| in_b.name.into()).collect();

    let mut settings = [settings(&a)?, settings(&b)?];
    for (settings, checkpoint) in settings.iter_mut().zip([&a, &b]) {
        settings.extend(model_config(checkpoint)?.into_iter().map(|(key, value)| (key, value.to_string())));
    }
    for name in settings.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
        let values = settings.each_ref().map(|side| side.get(name).cloned());
        if values[0] != values[1] {
            diff.settings.insert(name.clone(), values);
        }
    }
    Ok(diff)
}

/// The settings in its `config.json`.
pub(crate) fn model_config(checkpoint: &Checkpoint) -> Result<BTreeMap<String, Value>> {
    let text = checkpoint.file(CONFIG)?.unwrap_or_default();
    Ok(serde_json::from_str(&crate::json::text(&text)).unwrap_or_default())
}

/// The first element and the length of each block.
fn blocks(tensor: Tensor<'_>) -> impl Iterator<Item = (u64, usize)> + use<> {
    let elements = tensor.elements();
    (0..elements)
        .step_by(BLOCK_ELEMENTS as usize)
        .map(move |start| (start, (elements - start).min(BLOCK_ELEMENTS) as usize))
}

fn compare_floats(a: &Checkpoint, b: &Checkpoint, tensor: Tensor<'_>) -> Result<TensorDiff> {
    let mut max_abs = 0.0f64;
    let mut gap_squares = 0.0;
    let mut a_squares = 0.0;
    for (start, length) in blocks(tensor) {
        let mut of_a = vec![0.0; length];
        let mut of_b = vec![0.0; length];
        a.read_f32(tensor.name, start, &mut of_a)?;
        b.read_f32(tensor.name, start, &mut of_b)?;
        for (x, y) in of_a.into_iter().zip(of_b) {
            let gap = if x.to_bits() == y.to_bits() { 0.0 } else { f64::from(x) - f64::from(y) };
            max_abs = max_abs.max(gap.abs());
            gap_squares += gap * gap;
            a_squares += f64::from(x) * f64::from(x);
        }
    }
    let relative_l2 = if gap_squares == 0.0 { 0.0 } else { f64::sqrt(gap_squares / a_squares) };
    // `max` passes over a NaN, and a sum does not.
    let max_abs = if gap_squares.is_nan() { f64::NAN } else { max_abs };
    Ok(TensorDiff { name: tensor.name.into(), max_abs, relative_l2 })
}

fn have_same_bytes(a: &Checkpoint, b: &Checkpoint, tensor: Tensor<'_>) -> Result<bool> {
    for (start, length) in blocks(tensor) {
        let mut of_a = vec![0; length * tensor.dtype.size()];
        let mut of_b = of_a.clone();
        a.read(tensor.name, start, &mut of_a)?;
        b.read(tensor.name, start, &mut of_b)?;
        if of_a != of_b {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The step, and the flags that a run or an import saved. Another program's state has none.
fn settings(checkpoint: &Checkpoint) -> Result<BTreeMap<String, String>> {
    let state: Value = serde_json::from_slice(&checkpoint.file(STATE_FILE)?.unwrap_or_default()).unwrap_or_default();
    let flags = state["flags"].as_object().or(state["imported"]["flags"].as_object());
    let mut settings = BTreeMap::from([("step".to_owned(), checkpoint.step().to_string())]);
    for (flag, values) in flags.into_iter().flatten() {
        let words = serde_json::from_value::<Vec<String>>(values.clone());
        settings.insert(flag.clone(), words.map_or_else(|_| values.to_string(), |words| words.join(" ")));
    }
    Ok(settings)
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, values) in &self.settings {
            let [a, b] = values.each_ref().map(|value| match value.as_deref() {
                None => "not set",
                Some("") => "set",
                Some(value) => value,
            });
            writeln!(f, "{name}: {a} in A, {b} in B")?;
        }
        for (name, [a, b]) in &self.shapes {
            writeln!(f, "{name}: {a:?} in A, {b:?} in B")?;
        }
        for (side, names) in [("A", &self.only_in_a), ("B", &self.only_in_b)] {
            for name in names {
                writeln!(f, "{name}: only in {side}")?;
            }
        }
        if let Some(width) = self.differing().map(|tensor| tensor.name.len()).max() {
            let width = width.clamp("tensor".len(), MAX_COLUMN_WIDTH);
            writeln!(f, "{:width$}  {:>10}  {:>11}", "tensor", "max abs", "relative L2")?;
            for TensorDiff { name, max_abs, relative_l2 } in self.differing() {
                writeln!(f, "{name:width$}  {max_abs:>10.3e}  {relative_l2:>11.3e}")?;
            }
        }
        write!(f, "{} of {} common tensors differ", self.differing().count(), self.tensors.len())
    }
}
