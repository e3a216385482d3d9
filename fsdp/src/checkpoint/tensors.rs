//! A checkpoint's weights and optimizer states, read with no engine.

use std::ops::Range;

use flatshard_checkpoints::{self as format, OPTIMIZER, WEIGHTS};
use flatshard_kernels::{DType, Error, Result, ensure};

use super::Checkpoint;

const BLOCK_ELEMENTS: usize = 1 << 24;

/// One parameter's weights, or one of its optimizer states, on the disk.
#[derive(Clone, Debug)]
pub struct SavedTensor<'a> {
    checkpoint: &'a format::Checkpoint,
    stored: format::Tensor<'a>,
    name: &'a str,
    shape: Vec<usize>,
}

impl Checkpoint {
    /// The weights of every parameter, sorted by name.
    pub fn params(&self) -> impl Iterator<Item = SavedTensor<'_>> {
        self.0.tensors().filter_map(|stored| self.saved_tensor(stored, WEIGHTS))
    }

    /// The weights of one parameter.
    pub fn param(&self, name: &str) -> Result<SavedTensor<'_>> {
        self.find(WEIGHTS, name).ok_or_else(|| {
            let path = self.path().display();
            Error::invalid(format_args!("{path} has no parameter {name:?}; `Checkpoint::params` lists them"))
        })
    }

    /// The names of the optimizer's states, such as `exp_avg`, sorted.
    pub fn optimizer_state_names(&self) -> Vec<&str> {
        self.0.optimizer_states()
    }

    /// One optimizer state of one parameter. A frozen parameter has none.
    pub fn optimizer_state(&self, param: &str, state: &str) -> Result<SavedTensor<'_>> {
        self.param(param)?;
        self.0.check_has_state(state)?;
        self.find(&format!("{OPTIMIZER}{state}/"), param).ok_or_else(|| {
            let path = self.path().display();
            Error::invalid(format_args!("{path} has no {state} of {param}: it was frozen, or has other states"))
        })
    }

    fn find(&self, prefix: &str, name: &str) -> Option<SavedTensor<'_>> {
        self.saved_tensor(self.0.tensor(&format!("{prefix}{name}"))?, prefix)
    }

    fn saved_tensor<'a>(&'a self, stored: format::Tensor<'a>, prefix: &str) -> Option<SavedTensor<'a>> {
        let name = stored.name.strip_prefix(prefix)?;
        let shape = stored.shape.iter().map(|&side| side as usize).collect();
        Some(SavedTensor { checkpoint: &self.0, stored, name, shape })
    }
}

impl<'a> SavedTensor<'a> {
    /// The parameter's name.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// Its sides, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The product of its sides.
    pub fn elements(&self) -> usize {
        self.stored.elements() as usize
    }

    /// The type that it is stored in.
    pub fn dtype(&self) -> DType {
        self.stored.dtype
    }

    /// All its elements in fp32, row by row, however many ranks saved them. Every byte is checked.
    pub fn read(&self) -> Result<Vec<f32>> {
        self.read_range(0..self.elements())
    }

    /// Some of those elements. Only the chunks that hold them are read.
    pub fn read_range(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let elements = self.elements();
        ensure!(
            range.start <= range.end && range.end <= elements,
            "{} has {elements} elements, so {range:?} is no range of them",
            self.name
        );
        // Sizes come from the manifest, and a file that is not there must fail before memory is taken for it.
        let mut values = Vec::new();
        for start in range.clone().step_by(BLOCK_ELEMENTS) {
            let done = values.len();
            values.resize(done + BLOCK_ELEMENTS.min(range.end - start), 0.0);
            self.checkpoint.read_f32(self.stored.name, start as u64, &mut values[done..])?;
        }
        Ok(values)
    }
}
