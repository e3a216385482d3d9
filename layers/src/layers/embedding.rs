//! A table of embeddings, for tokens or positions.

use flatshard_fsdp::{BackwardUnit, Init, MeshAxis, ParamId, Unit};
use flatshard_kernels::{Result, Stream, Write, ensure, ops};

use super::linear::INIT_STD;
use super::operation::{Backward, Forward, Needs, Operation};
use crate::batch::{Data, Input, InputKind, Layout};
use crate::buffer::Buffer;
use crate::builder::{Builder, Role, U32, check_size};
use crate::context::Context;
use crate::parallel::{Scope, SequenceParallel};

/// PyTorch's `nn.Embedding`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EmbeddingConfig {
    /// The module's name.
    pub name: String,
    /// The table's rows.
    pub num_embeddings: usize,
    /// Its columns.
    pub embedding_dim: usize,
    /// The standard deviation of its initialisation.
    pub init_std: f32,
    /// The row that gets no gradient from being looked up.
    pub padding_idx: Option<u32>,
    /// What the result is multiplied by.
    pub scale: Option<f32>,
}

impl EmbeddingConfig {
    /// A table that starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, num_embeddings: usize, embedding_dim: usize) -> Self {
        Self { name: name.into(), num_embeddings, embedding_dim, init_std: INIT_STD, padding_idx: None, scale: None }
    }

    /// Sets the standard deviation of its initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// Sets the row that gets no gradient from being looked up.
    #[must_use]
    pub fn padding_idx(self, padding_idx: u32) -> Self {
        Self { padding_idx: Some(padding_idx), ..self }
    }

    /// Sets what the result is multiplied by.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

/// Under tensor parallelism each rank has some of a vocabulary's rows. It looks up those that it has, and the sum over
/// the ranks is the result.
pub(crate) struct Embedding {
    weight: ParamId,
    config: EmbeddingConfig,
    /// Which of the model's inputs holds the ids.
    input: usize,
    /// `[rows, 1]`: each row's place in this rank's table, or ignored if it is in another's.
    ids: Buffer,
    /// `[rows, 1]`: the same, with the `padding_idx` ignored too.
    trained_ids: Buffer,
    parallel: Option<SequenceParallel>,
}

impl Embedding {
    /// `input` is the model's input number `input_index`.
    pub fn declare(builder: &mut Builder, config: &EmbeddingConfig, input_index: usize, input: &Input) -> Result<Self> {
        let &EmbeddingConfig { num_embeddings, embedding_dim, init_std, .. } = config;
        check_size("num_embeddings", num_embeddings)?;
        if let Some(row) = config.padding_idx {
            let name = &config.name;
            ensure!(
                (row as usize) < num_embeddings,
                "{name} has {num_embeddings} rows, so its padding_idx cannot be {row}"
            );
        }
        let has_words = input.kind != InputKind::Positions;
        let role = if has_words { builder.vocabulary_role(num_embeddings) } else { Role::OnOwnRows };
        let parallel = (role != Role::OnOwnRows).then(|| SequenceParallel::at_exit(builder, embedding_dim));
        let shape = [num_embeddings, embedding_dim];
        let weight = builder.matrix(&format!("{}.weight", config.name), &shape, Init::normal(init_std), role);
        builder.spec.embedding_or_output(weight);
        if builder.options.allows_new_tokens && has_words {
            builder.spec.allow_new_rows(weight);
        }
        builder.scope = Scope::Whole;
        let ids = if parallel.is_some() { builder.unshared("own ids", U32, 1) } else { input.buffer };
        let trained_ids = if config.padding_idx.is_some() { builder.unshared("trained ids", U32, 1) } else { ids };
        Ok(Self { weight, config: config.clone(), input: input_index, ids, trained_ids, parallel })
    }
}

impl Operation for Embedding {
    fn needs(&self) -> Needs {
        Needs::default()
    }

    fn begin(&self, stream: &Stream, cx: Context, _: &Layout, data: &[Option<Data>]) -> Result<()> {
        let Some(Data::Ids(ids)) = data[self.input] else { return Ok(()) };
        let words = self.config.num_embeddings;
        let own = if self.parallel.is_some() { cx.mesh().share(MeshAxis::Tensor, words) } else { 0..words };
        let write = |buffer, left_out: Option<u32>| {
            let is_kept = |id: u32| own.contains(&(id as usize)) && Some(id) != left_out;
            let places = ids.iter().map(|&id| if is_kept(id) { id - own.start as u32 } else { ops::IGNORED });
            cx.write(stream, buffer, &Vec::from_iter(places), ops::IGNORED)
        };
        if self.parallel.is_some() {
            write(self.ids, None)?;
        }
        if self.config.padding_idx.is_some() && cx.is_training() {
            write(self.trained_ids, self.config.padding_idx)?;
        }
        Ok(())
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        let stream = unit.stream();
        let table = unit.weight(self.weight)?;
        match self.parallel {
            None => ops::embedding(stream, table, cx.part(self.ids, Scope::Own)?, io.y, Write::Set)?,
            Some(parallel) => {
                ops::embedding(stream, table, cx.part(self.ids, Scope::Gathered)?, parallel.partial(cx)?, Write::Set)?;
                parallel.start_reduce_scatter(unit, cx, io.y)?.wait()?;
            }
        }
        self.config.scale.map_or(Ok(()), |scale| ops::scale(stream, io.y, scale))
    }

    fn recompute(&self, _: &Unit, _: Context, _: Forward) -> Result<()> {
        Ok(())
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        if let Some(scale) = self.config.scale {
            ops::scale(unit.stream(), io.dy, scale)?;
        }
        let (dy, scope) = match self.parallel {
            Some(parallel) => (parallel.gather(unit, cx, io.dy)?, Scope::Gathered),
            None => (io.dy, Scope::Own),
        };
        unit.main_grad(self.weight)?.accumulate_rows(dy, cx.part(self.trained_ids, scope)?)
    }
}
