//! Reads a checkpoint of adapters as a whole model, with the weights that it leaves out from their own files.

use std::path::Path;

use super::experts::ExpertNames;
use super::model::BASE;
use super::weights::Weights;
use crate::base::{BaseWeight, BaseWeights, Fingerprint};
use crate::error::{Error, Result};
use crate::read::Checkpoint;
use crate::{WEIGHTS, folder};

enum BaseFiles {
    Folder(Weights, Option<ExpertNames>),
    Checkpoint(Box<Checkpoint>),
}

/// A checkpoint of adapters, together with the model that it was trained on.
pub struct WithBase<'a> {
    checkpoint: &'a Checkpoint,
    expected: BaseWeights,
    base: BaseFiles,
    /// Of the weight that is being read.
    fingerprint: Fingerprint,
}

impl<'a> WithBase<'a> {
    /// `base` is a model's folder, whose experts have these names, or one step's checkpoint.
    pub fn open(checkpoint: &'a Checkpoint, base: &Path, experts: Option<ExpertNames>) -> Result<Self> {
        let base = match base.is_dir() && folder::has_shards(base)? {
            true => BaseFiles::Checkpoint(Box::new(Checkpoint::open(base)?)),
            false => BaseFiles::Folder(Weights::open(base)?, experts),
        };
        Ok(Self { checkpoint, expected: checkpoint.base_weights()?, base, fingerprint: Fingerprint::default() })
    }

    /// A [`ReadTensor`](super::ReadTensor) for [`Model::of`](super::Model::of) the checkpoint. With a base weight's last
    /// element, it checks the fingerprint.
    pub fn read(&mut self, source: &str, start: u64, out: &mut [f32]) -> Result<()> {
        let Some((name, expected)) = source.strip_prefix(BASE).and_then(|name| self.expected.get_key_value(name))
        else {
            return self.checkpoint.read_f32(source, start, out);
        };
        let read = match &self.base {
            BaseFiles::Folder(weights, experts) => {
                weights.read_param(*experts, name, &expected.shape, start as usize, out)
            }
            BaseFiles::Checkpoint(base) => base.read_f32(&format!("{WEIGHTS}{name}"), start, out),
        };
        read.map_err(|error: Error| error.context("the base model"))?;
        self.fingerprint.add(start as usize, out);
        if start as usize + out.len() < expected.shape.iter().product() {
            return Ok(());
        }
        let found = BaseWeight { fingerprint: std::mem::take(&mut self.fingerprint), shape: expected.shape.clone() };
        expected.check(name, &found, self.checkpoint.path())
    }
}
