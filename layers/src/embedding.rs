//! Token embeddings, and learned position embeddings.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Result, View, Write, ops};

use crate::buffer::Buffer;
use crate::builder::{Builder, U32};
use crate::context::Context;

/// A table with a row for each token of the vocabulary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EmbeddingConfig {
    /// The weight's name.
    pub name: &'static str,
    /// Its rows.
    pub vocab_size: usize,
    /// Its columns.
    pub hidden_size: usize,
    /// The standard deviation of its initialisation.
    pub init_std: f32,
    /// The row that, as in PyTorch, gets no gradient from being looked up.
    pub padding_idx: Option<u32>,
    /// A second table, whose row for each token's position is added.
    pub positions: Option<LearnedPositions>,
    /// What the result is multiplied by.
    pub scale: Option<f32>,
}

/// A table with a row for each position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LearnedPositions {
    /// The weight's name.
    pub name: &'static str,
    /// Its rows.
    pub count: usize,
}

/// The first hidden states of the batch's tokens.
#[derive(Debug)]
pub struct Embedding {
    pub(crate) unit: UnitId,
    pub(crate) weight: ParamId,
    positions: Option<ParamId>,
    padding: Option<Padding>,
    scale: Option<f32>,
}

#[derive(Debug)]
struct Padding {
    index: u32,
    /// `[tokens, 1]`: the tokens, with the padding marked as ignored.
    trained_tokens: Buffer,
}

impl Embedding {
    /// Declares its parameters in `unit`.
    pub fn declare(builder: &mut Builder, unit: UnitId, config: &EmbeddingConfig) -> Self {
        let mut table =
            |name, rows| builder.param(unit, name, &[rows, config.hidden_size], Init::normal(config.init_std));
        let weight = table(config.name, config.vocab_size);
        let positions = config.positions.map(|positions| table(positions.name, positions.count));
        let padding = config.padding_idx.map(|index| Padding {
            index,
            trained_tokens: builder.backward_scratch("trained tokens", U32, builder.settings.tokens(), 1),
        });
        Self { unit, weight, positions, padding, scale: config.scale }
    }

    /// Writes `y`.
    pub fn forward(&self, unit: &Unit, cx: Context, y: View) -> Result<()> {
        let stream = unit.stream();
        ops::embedding(stream, unit.weight(self.weight)?, cx.view(cx.inputs.tokens)?, y, Write::Set)?;
        if let Some(table) = self.positions {
            let positions = cx.view(cx.inputs.positions)?;
            if cx.batch.positions().is_none() {
                stream.write(positions, &Vec::from_iter(cx.batch.columns()))?;
            }
            ops::embedding(stream, unit.weight(table)?, positions, y, Write::Add)?;
        }
        if let Some(scale) = self.scale {
            ops::scale(stream, y, scale)?;
        }
        Ok(())
    }

    /// Adds to the tables' gradients. It may overwrite `dy`, and reads no weights.
    pub fn backward(&self, unit: &BackwardUnit, cx: Context, dy: View) -> Result<()> {
        let stream = unit.stream();
        if let Some(scale) = self.scale {
            ops::scale(stream, dy, scale)?;
        }
        let mut tokens = cx.view(cx.inputs.tokens)?;
        if let Some(padding) = &self.padding {
            tokens = cx.view(padding.trained_tokens)?;
            let marked = cx.batch.tokens.iter().map(|&id| if id == padding.index { ops::IGNORED } else { id });
            stream.write(tokens, &Vec::from_iter(marked))?;
        }
        let scatter =
            |table, rows| unit.main_grad(table)?.write_sparse(|sum| ops::embedding_backward(stream, dy, rows, sum));
        scatter(self.weight, tokens)?;
        if let Some(table) = self.positions {
            scatter(table, cx.view(cx.inputs.positions)?)?;
        }
        Ok(())
    }
}
