//! The first unit: token embeddings, and GPT-2's position embeddings.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Result, View, Write, ops};

use super::Parameters;
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(crate) struct Embedding {
    pub unit: UnitId,
    pub tokens: ParamId,
    positions: Option<ParamId>,
}

impl Embedding {
    pub fn declare(params: &mut Parameters) -> Self {
        let (config, unit) = (params.config, params.spec.unit("embedding"));
        params.spec.backward_without_weights(unit);
        let mut table =
            |name: &str, rows| params.add(unit, name.to_owned(), &[rows, config.hidden], Init::normal(config.init_std));
        let (tokens, positions) = match config.family {
            Family::Llama => (table("model.embed_tokens.weight", config.vocab), None),
            Family::Gpt2 => (
                table("transformer.wte.weight", config.vocab),
                Some(table("transformer.wpe.weight", config.max_positions)),
            ),
        };
        Self { unit, tokens, positions }
    }

    pub fn forward(&self, unit: &Unit, frame: Frame, out: View) -> Result<()> {
        let (stream, batch, shared) = (unit.stream(), frame.batch, frame.shared);
        stream.write(frame.rows(shared.tokens)?, batch.tokens)?;
        stream.write(frame.rows(shared.targets)?, batch.targets)?;
        let columns = (0..batch.seq_length as u32).cycle().take(batch.tokens.len());
        if let Some(places) = batch.places {
            let starts: Vec<u32> = columns.clone().zip(places).map(|(column, place)| column - place).collect();
            stream.write(frame.rows(shared.starts)?, &starts)?;
        }
        if let Some(positions) = batch.positions() {
            stream.write(frame.rows(shared.positions)?, positions)?;
        } else if self.positions.is_some() {
            stream.write(frame.rows(shared.positions)?, &Vec::from_iter(columns))?;
        }

        ops::embedding(stream, unit.weight(self.tokens)?, frame.rows(shared.tokens)?, out, Write::Set)?;
        let Some(positions) = self.positions else { return Ok(()) };
        ops::embedding(stream, unit.weight(positions)?, frame.rows(shared.positions)?, out, Write::Add)
    }

    pub fn backward(&self, unit: &BackwardUnit, frame: Frame) -> Result<()> {
        let (stream, shared) = (unit.stream(), frame.shared);
        let (d_out, tokens) = (frame.rows(shared.residual)?, frame.rows(shared.tokens)?);
        if let Some(padding) = frame.config.padding_token {
            let without_padding = frame.batch.tokens.iter().map(|&id| if id == padding { ops::IGNORED } else { id });
            stream.write(tokens, &Vec::from_iter(without_padding))?;
        }
        let scatter =
            |table, ids| unit.main_grad(table)?.write_sparse(|sum| ops::embedding_backward(stream, d_out, ids, sum));
        scatter(self.tokens, tokens)?;
        self.positions.map_or(Ok(()), |positions| scatter(positions, frame.rows(shared.positions)?))
    }
}
