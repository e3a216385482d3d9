//! A model's `config.json`, reduced to what decides its math.

use flatshard_kernels::{Error, Result, ensure};
use flatshard_layers::{AttentionConfig, BlockConfig, DecoderConfig, RopeScaling};
use serde_json::Value;

use crate::families::{self, FAMILIES, Family, ModelShape};
use crate::fields::Fields;

/// The shape and math of a decoder-only transformer, read from a Hugging Face `config.json`.
///
/// The model types `gemma3_text`, `gpt2`, `llama`, `mistral`, `olmo2`, `phi3`, `qwen2`, `qwen3` and `smollm3` are known.
/// Absent settings take the defaults of Transformers. Dropout is never applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    model_type: &'static str,
    model: ModelShape,
}

impl Config {
    /// Reads the text of a `config.json`. A setting that changes the math and is not supported is refused by name.
    pub fn from_json(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::invalid)?;
        let fields = Fields::new(&json, "the config")?;
        let family = family_of(fields)?;
        ensure!(
            fields.get("quantization_config").is_none(),
            "quantization_config is not supported; start from the model's unquantized weights"
        );
        fields.allow_only("is_causal", &[Value::Bool(true)])?;
        let model = (family.read)(fields.with_defaults(&(family.defaults)()))?;
        for block in &model.decoder.blocks {
            check_heads(&block.attention)?;
        }
        Ok(Self { model_type: family.model_type, model })
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        self.model_type
    }

    /// How many different tokens there are.
    pub fn vocab_size(&self) -> usize {
        self.decoder().embedding.vocab_size
    }

    /// How many transformer blocks there are.
    pub fn layers(&self) -> usize {
        self.decoder().blocks.len()
    }

    /// The longest sequence that the model was made for, or that its YaRN settings extend it to.
    pub fn max_positions(&self) -> usize {
        let ropes = self.decoder().blocks.iter().filter_map(|block| block.attention.rope.as_ref());
        let extended = ropes.map(|rope| match rope.scaling {
            // Model cards have users add YaRN and leave `max_position_embeddings` as it is.
            RopeScaling::Yarn { factor, original_length, .. } => (factor * original_length) as usize,
            _ => 0,
        });
        extended.fold(self.model.max_positions, usize::max)
    }

    /// The floating-point operations of one token's forward and backward pass. Causal attention counts half, and
    /// recomputation does not count.
    pub fn training_flops_per_token(&self, seq_length: usize) -> f64 {
        let DecoderConfig { embedding, blocks, .. } = self.decoder();
        let in_blocks: f64 = blocks.iter().map(|block| multiply_adds_per_token(block, seq_length)).sum();
        let in_head = embedding.hidden_size as f64 * embedding.vocab_size as f64;
        // A multiply-add is two operations, and the backward pass has two for each of the forward pass.
        6.0 * (in_blocks + in_head)
    }

    pub(crate) fn decoder(&self) -> &DecoderConfig {
        &self.model.decoder
    }
}

fn family_of(config: Fields) -> Result<&'static Family> {
    let model_type = config.text("model_type")?;
    if let Some(family) = model_type.and_then(families::find) {
        return Ok(family);
    }
    let found = model_type.map_or("missing".to_owned(), |name| format!("{name:?}"));
    let text_type = config.get("text_config").and_then(|text| text.get("model_type")?.as_str());
    if let Some(family) = text_type.and_then(families::find) {
        return Err(Error::invalid(format_args!(
            "model_type is {found}, which holds more than a language model; copy the weights of its text model into a {}, \
             as \"Gemma 3 with a vision tower\" in docs/training.md shows",
            family.architecture
        )));
    }
    let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
    Err(Error::invalid(format_args!("model_type is {found}; the supported types are {}", known.join(", "))))
}

fn check_heads(attention: &AttentionConfig) -> Result<()> {
    let &AttentionConfig { heads, kv_heads, head_dim, .. } = attention;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
    );
    ensure!((1..=256).contains(&head_dim), "a head size (head_dim) of {head_dim} is not supported; the most is 256");
    Ok(())
}

fn multiply_adds_per_token(block: &BlockConfig, seq_length: usize) -> f64 {
    let BlockConfig { attention, mlp, .. } = block;
    let linears = [&attention.qkv, &attention.out, &mlp.up, &mlp.down];
    let weights: f64 = linears.iter().map(|linear| linear.inputs as f64 * linear.outputs() as f64).sum();
    let length = seq_length as f64;
    let window = attention.window.map_or(length, |window| length.min(window as f64));
    let mean_keys_seen = window - window * window / (2.0 * length);
    weights + 2.0 * attention.q_width() as f64 * mean_keys_seen
}
