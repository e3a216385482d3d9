//! A model as shapes only: its units, parameters and activations, declared in a spec.

use flatshard_fsdp::{ActivationId, ModelSpec};
use flatshard_kernels::{Result, ensure};
use flatshard_layers::{Builder, Decoder, Keep, Parameter, Settings};
use wildmatch::WildMatch;

use crate::config::Config;
use crate::options::ModelOptions;

/// Kernels count a micro-batch's tokens in 32 bits.
const MAX_TOKENS: usize = 1 << 24;

/// A model that is declared and has no memory yet. [`LanguageModel::new`](crate::LanguageModel::new) joins it to the
/// engine that was built from its spec.
#[derive(Debug)]
pub struct Blueprint {
    pub(crate) config: Config,
    pub(crate) options: ModelOptions,
    pub(crate) decoder: Decoder,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) activations: Vec<ActivationId>,
}

impl Blueprint {
    /// Declares a model in `spec`, with the names and shapes that Transformers gives its parameters.
    pub fn new(spec: &mut ModelSpec, config: &Config, options: &ModelOptions) -> Result<Self> {
        let settings = settings(config, options)?;
        let patterns: Vec<_> = options.frozen.iter().map(|text| NamePattern::new(text)).collect();
        let is_frozen = |name: &str| options.forward_only || patterns.iter().any(|pattern| pattern.matches(name));
        let mut builder = Builder::new(spec, settings, &is_frozen);
        let decoder = Decoder::declare(&mut builder, config.decoder());
        let (activations, parameters) = builder.finish();
        if options.allows_new_tokens {
            decoder.allow_new_tokens(spec);
        }

        for (pattern, text) in patterns.iter().zip(&options.frozen) {
            ensure!(
                parameters.iter().any(|parameter| pattern.matches(&parameter.name)),
                "no parameter to freeze matches {text:?}; names look like {} and {}",
                parameters[0].name,
                parameters[3].name
            );
        }
        let trains_any = parameters.iter().any(|parameter| parameter.trained);
        ensure!(options.forward_only || trains_any, "every parameter is frozen");
        Ok(Self { config: config.clone(), options: options.clone(), decoder, parameters, activations })
    }

    /// The elements of all parameters.
    pub fn parameter_count(&self) -> u64 {
        self.parameters.iter().map(elements).sum()
    }

    /// The elements of the parameters that are not frozen.
    pub fn trained_parameter_count(&self) -> u64 {
        self.parameters.iter().filter(|parameter| parameter.trained).map(elements).sum()
    }
}

fn settings(config: &Config, options: &ModelOptions) -> Result<Settings> {
    let &ModelOptions { sequences, seq_length, fp8, logits_at_once, .. } = options;
    ensure!(
        (1..=MAX_TOKENS).contains(&sequences.saturating_mul(seq_length)),
        "a micro-batch must hold 1 to {MAX_TOKENS} tokens, not {sequences} x {seq_length}"
    );
    if let Some(positions) = config.decoder().embedding.positions {
        ensure!(
            seq_length <= positions.count,
            "the model has embeddings for {} positions (n_positions), too few for a sequence length of {seq_length}",
            positions.count
        );
    }
    let keep = if options.forward_only {
        Keep::Nothing
    } else if options.recompute {
        Keep::BlockInputs
    } else {
        Keep::Activations
    };
    Ok(Settings { sequences, seq_length, keep, fp8, logits_at_once })
}

fn elements(parameter: &Parameter) -> u64 {
    parameter.shape.iter().product::<usize>() as u64
}

/// Matches whole parts of a name, between its dots.
struct NamePattern(WildMatch);

impl NamePattern {
    fn new(text: &str) -> Self {
        Self(WildMatch::new(&format!("*.{}.*", text.trim_matches('.'))))
    }

    fn matches(&self, name: &str) -> bool {
        self.0.matches(&format!(".{name}."))
    }
}
