//! A model's `config.json`, reduced to what decides its math.

use flatshard_kernels::{Error, Result, ensure};
use flatshard_layers::{AttentionConfig, ExpertsConfig, LinearConfig, RopeScaling};
use serde_json::Value;

use crate::decoder::{BlockConfig, DecoderConfig, FeedForward};
use crate::families::{self, FAMILIES, Family, ModelShape};
use crate::fields::Fields;

/// The shape and math of a decoder-only transformer, read from a Hugging Face `config.json`.
///
/// The model types `gemma3_text`, `gpt2`, `llama`, `mistral`, `mixtral`, `olmo2`, `olmoe`, `phi3`, `qwen2`, `qwen3`,
/// `qwen3_moe` and `smollm3` are known. Absent settings take the defaults of Transformers.
/// A training step applies the dropout and the balance loss that the config asks for.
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
        let mut model = (family.read)(fields.with_defaults(&(family.defaults)()))?;
        let is_causal = fields.optional_switch("is_causal")?.unwrap_or(true);
        for BlockConfig { attention, .. } in &mut model.decoder.blocks {
            check_heads(attention)?;
            attention.is_causal = is_causal;
            if !is_causal {
                // In both directions, Transformers' window includes the token that is `sliding_window` places away.
                attention.window = attention.window.map(|window| window + 1);
            }
        }
        Ok(Self { model_type: family.model_type, model })
    }

    /// Drops attention's probabilities with this one, whatever the config says.
    #[must_use]
    pub fn attention_dropout(mut self, probability: f32) -> Self {
        for block in &mut self.model.decoder.blocks {
            block.attention.dropout = probability;
        }
        self
    }

    /// Drops elements of the embeddings and of each sublayer's output with this probability, whatever the config says.
    #[must_use]
    pub fn hidden_dropout(mut self, probability: f32) -> Self {
        self.model.decoder.embedding_dropout = probability;
        for block in &mut self.model.decoder.blocks {
            block.residual_dropout = probability;
        }
        self
    }

    /// Gives the balance loss of any experts this coefficient, whatever the config says.
    #[must_use]
    pub fn balance_loss(mut self, coefficient: f32) -> Self {
        for experts in self.all_experts() {
            experts.balance_loss = coefficient;
        }
        self
    }

    /// Gives the z-loss of any routers this coefficient. It is 0 otherwise.
    #[must_use]
    pub fn router_z_loss(mut self, coefficient: f32) -> Self {
        for experts in self.all_experts() {
            experts.router_z_loss = coefficient;
        }
        self
    }

    fn all_experts(&mut self) -> impl Iterator<Item = &mut ExpertsConfig> {
        self.model.decoder.blocks.iter_mut().filter_map(|block| match &mut block.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Mlp(_) => None,
        })
    }

    /// The mixture of its blocks, if they have one.
    pub fn experts(&self) -> Option<&ExpertsConfig> {
        self.decoder().blocks.iter().find_map(|block| match &block.feed_forward {
            FeedForward::Experts(experts) => Some(experts),
            FeedForward::Mlp(_) => None,
        })
    }

    /// Whether training drops anything.
    pub fn has_dropout(&self) -> bool {
        let decoder = self.decoder();
        let in_block = |block: &BlockConfig| block.attention.dropout > 0.0 || block.residual_dropout > 0.0;
        decoder.embedding_dropout > 0.0 || decoder.blocks.iter().any(in_block)
    }

    /// Whether a token sees only itself and those before it.
    pub fn is_causal(&self) -> bool {
        self.decoder().blocks.iter().all(|block| block.attention.is_causal)
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        self.model_type
    }

    /// Transformers' class for this backbone under another head, such as `LlamaForSequenceClassification` for the `task`
    /// `SequenceClassification`. An export's `architectures` should name it.
    pub fn architecture_for(&self, task: &str) -> String {
        let family = match self.model_type {
            // `Gemma3ForSequenceClassification` is the one with a vision tower.
            "gemma3_text" => "Gemma3Text",
            "gpt2" => "GPT2",
            other => families::architecture_of(other).unwrap_or(other).trim_end_matches("ForCausalLM"),
        };
        format!("{family}For{task}")
    }

    /// How many different tokens there are.
    pub fn vocab_size(&self) -> usize {
        self.decoder().embedding.num_embeddings
    }

    /// The width of the hidden states.
    pub fn hidden_size(&self) -> usize {
        self.decoder().embedding.embedding_dim
    }

    /// The query heads of a block. A tensor-parallel size must divide them.
    pub fn heads(&self) -> usize {
        self.decoder().blocks[0].attention.num_heads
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
            RopeScaling::Yarn { factor, original_length, .. } => (factor * original_length as f64) as usize,
            _ => 0,
        });
        extended.fold(self.model.max_positions, usize::max)
    }

    /// The floating-point operations of one token's forward and backward pass. Causal attention counts half, and
    /// neither recomputation nor the experts that it does not pick count.
    pub fn training_flops_per_token(&self, seq_length: usize) -> f64 {
        let blocks = &self.decoder().blocks;
        let in_blocks: f64 = blocks.iter().map(|block| multiply_adds_per_token(block, seq_length)).sum();
        let in_head = self.hidden_size() as f64 * self.vocab_size() as f64;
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
    let &AttentionConfig { num_heads: heads, num_kv_heads: kv_heads, head_dim, .. } = attention;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
    );
    ensure!((1..=256).contains(&head_dim), "a head size (head_dim) of {head_dim} is not supported; the most is 256");
    Ok(())
}

fn multiply_adds_per_token(block: &BlockConfig, seq_length: usize) -> f64 {
    let BlockConfig { attention, feed_forward, .. } = block;
    let of_linear = |linear: &LinearConfig| linear.in_features as f64 * linear.out_features() as f64;
    let of_feed_forward = match feed_forward {
        FeedForward::Mlp(mlp) => of_linear(&mlp.up) + of_linear(&mlp.down),
        FeedForward::Experts(experts) => {
            let outputs = experts.num_experts + 3 * experts.top_k * experts.intermediate_size;
            experts.hidden_size as f64 * outputs as f64
        }
    };
    let weights = of_linear(&attention.qkv) + of_linear(&attention.out) + of_feed_forward;
    let length = seq_length as f64;
    let window = attention.window.map_or(length, |window| length.min(window as f64));
    let directions = if attention.is_causal { 1.0 } else { 2.0 };
    let mean_keys_seen = directions * (window - window * window / (2.0 * length));
    weights + 2.0 * attention.q_width() as f64 * mean_keys_seen
}
