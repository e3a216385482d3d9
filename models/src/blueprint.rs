//! A language model as shapes only: its units, parameters and activations, declared in a spec.

use flatshard_fsdp::ModelSpec;
use flatshard_kernels::Result;
use flatshard_layers::internal::DecoderBlueprint;
use flatshard_layers::{self as nn, Graph, Loss, ModelOptions};

use crate::backbone::Backbone;
use crate::config::Config;

/// A model that is declared and has no memory yet. [`LanguageModel::new`](crate::LanguageModel::new) joins it to the
/// engine that was built from its spec.
#[derive(Debug)]
pub struct Blueprint {
    pub(crate) backbone: Backbone,
    pub(crate) head: Loss,
    pub(crate) graph: nn::Blueprint,
    pub(crate) decoder: Option<DecoderBlueprint>,
    pub(crate) options: ModelOptions,
}

impl Blueprint {
    /// Declares a model in `spec`, with the names and shapes that Transformers gives its parameters.
    pub fn new(spec: &mut ModelSpec, config: &Config, options: &ModelOptions) -> Result<Self> {
        let mut graph = Graph::new(spec, options);
        let mut backbone = Backbone::new(&mut graph, config)?;
        let head = backbone.lm_head(&mut graph);
        let graph = graph.finish()?;
        let decoder = DecoderBlueprint::new(spec, &graph, config.vocab_size(), |graph| {
            Backbone::new(graph, config)?.lm_head(graph);
            Ok(())
        })?;
        Ok(Self { backbone, head, graph, decoder, options: options.clone() })
    }

    /// The elements of all parameters.
    pub fn parameter_count(&self) -> u64 {
        self.graph.parameter_count()
    }

    /// The elements of the parameters that are not frozen.
    pub fn trained_parameter_count(&self) -> u64 {
        self.graph.trained_parameter_count()
    }
}
