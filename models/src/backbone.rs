//! A stock model as layers in a graph, to which a program adds its own.

use std::path::Path;

use flatshard_fsdp::{Fsdp, ParamSpec};
use flatshard_kernels::{Result, ensure};
use flatshard_layers::internal::ModelOptionsInternals;
use flatshard_layers::{self as nn, Graph, Ids, Loss, Rows, Value};

use crate::batch::Batch;
use crate::config::Config;
use crate::decoder::{BlockConfig, FeedForward, Norms};
use crate::weights;

/// A stock model up to its final norm, as Transformers' `AutoModel` is, with the same names for its parameters.
///
/// Its units are `embedding`, `layers.0` and so on, and `head`, which holds the final norm and is left open.
#[derive(Clone, Debug)]
pub struct Backbone {
    pub(crate) config: Config,
    pub(crate) parameters: Vec<ParamSpec>,
    pub(crate) allows_new_tokens: bool,
    pub(crate) lm_head: Option<Loss>,
    tokens: Ids,
    hidden_states: Vec<Value>,
    last_hidden_state: Value,
}

impl Backbone {
    /// Adds the model's units and layers to `graph`.
    pub fn new(graph: &mut Graph, config: &Config) -> Result<Self> {
        let decoder = config.decoder();
        let earlier_parameters = graph.spec().params().len();

        graph.unit("embedding");
        let tokens = graph.ids("tokens", Rows::Tokens);
        let mut hidden = graph.embedding(tokens, &decoder.embedding);
        if let Some(table) = &decoder.positions {
            let count = table.num_embeddings;
            let length = graph.options().seq_length();
            ensure!(
                length <= count,
                "the model has embeddings for {count} positions (n_positions), too few for a sequence length of {length}"
            );
            let positions = graph.positions();
            let of_positions = graph.embedding(positions, table);
            hidden = graph.add(hidden, of_positions);
        }
        hidden = graph.dropout(hidden, decoder.embedding_dropout);

        let mut hidden_states = Vec::new();
        for (index, config) in decoder.blocks.iter().enumerate() {
            hidden_states.push(hidden);
            graph.unit(format!("layers.{index}"));
            graph.prefix(format!("{}.{index}", decoder.blocks_name));
            hidden = block(graph, hidden, config);
        }

        graph.unit("head");
        let last_hidden_state = graph.norm(hidden, &decoder.final_norm);
        hidden_states.push(last_hidden_state);
        Ok(Self {
            config: config.clone(),
            parameters: graph.spec().params().skip(earlier_parameters).cloned().collect(),
            allows_new_tokens: graph.options().allows_new_tokens(),
            lm_head: None,
            tokens,
            hidden_states,
            last_hidden_state,
        })
    }

    /// Adds the model's own head to the graph's current unit, with the cross-entropy of the next token.
    pub fn lm_head(&mut self, graph: &mut Graph) -> Loss {
        let earlier_parameters = graph.spec().params().len();
        let temperature = graph.options().logit_temperature();
        let hidden = self.last_hidden_state;
        let hidden = if temperature == 1.0 { hidden } else { graph.scale(hidden, temperature.recip()) };
        let loss = graph.lm_head(hidden, &self.config.decoder().head);
        self.parameters.extend(graph.spec().params().skip(earlier_parameters).cloned());
        *self.lm_head.insert(loss)
    }

    /// The input for the token ids.
    pub fn tokens(&self) -> Ids {
        self.tokens
    }

    /// `[tokens, hidden]`: the output of the final norm.
    pub fn last_hidden_state(&self) -> Value {
        self.last_hidden_state
    }

    /// As in Transformers: each block's input, and then the [`last_hidden_state`](Self::last_hidden_state).
    pub fn hidden_states(&self) -> &[Value] {
        &self.hidden_states
    }

    /// A batch of text as one for the graph. Its targets become the labels of the [`lm_head`](Self::lm_head), if any.
    pub fn batch<'a>(&self, batch: Batch<'a>) -> Result<nn::Batch<'a>> {
        let inputs = batch.layout()?.ids(self.tokens, batch.tokens);
        let Some(head) = self.lm_head else { return Ok(inputs) };
        let count = batch.tokens.len();
        ensure!(batch.targets.len() == count, "the batch has {count} tokens and {} targets", batch.targets.len());
        Ok(inputs.labels(head, batch.targets))
    }

    /// Loads the safetensors files of a model folder. Each rank reads only its own shards, and refuses a weight that is
    /// not finite. Other parameters of the engine, such as a head of one's own, are loaded if the folder has them, and
    /// otherwise keep their values. Without the [`lm_head`](Self::lm_head), the folder's is left out.
    pub fn load_weights(&self, fsdp: &mut Fsdp, folder: impl AsRef<Path>) -> Result<()> {
        self.load_weights_except(fsdp, folder, &[])
    }

    /// The same, as if the folder lacked the heads with these module names, such as a classifier's `score`.
    pub fn load_weights_except(&self, fsdp: &mut Fsdp, folder: impl AsRef<Path>, heads: &[&str]) -> Result<()> {
        weights::load(self, fsdp, folder.as_ref(), heads)
    }
}

fn block(graph: &mut Graph, x: Value, config: &BlockConfig) -> Value {
    let dropout = config.residual_dropout;
    let x = residual(graph, x, &config.attention_norms, dropout, |graph, x| graph.attention(x, &config.attention));
    residual(graph, x, &config.mlp_norms, dropout, |graph, x| match &config.feed_forward {
        FeedForward::Mlp(mlp) => graph.mlp(x, mlp),
        FeedForward::Experts(experts) => graph.experts(x, experts),
    })
}

fn residual(
    graph: &mut Graph,
    x: Value,
    norms: &Norms,
    dropout: f32,
    sublayer: impl FnOnce(&mut Graph, Value) -> Value,
) -> Value {
    let mut branch = x;
    if let Some(pre) = &norms.pre {
        branch = graph.norm(branch, pre);
    }
    branch = sublayer(graph, branch);
    if let Some(post) = &norms.post {
        branch = graph.norm(branch, post);
    }
    branch = graph.dropout(branch, dropout);
    graph.add(x, branch)
}
