//! A model's `config.json`, reduced to what decides its math.

mod fields;
mod rope;

use flatshard_kernels::{Error, Result, ensure};
use serde_json::{Value, json};

use self::fields::Fields;
pub(crate) use self::rope::Rope;

/// The most layers of a model. The limit keeps a mistyped config from exhausting the host's memory.
const MAX_LAYERS: usize = 4096;

/// How a model's layers are built and its tensors are named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// RMSNorm, RoPE and SwiGLU: Llama, Mistral, Qwen2 and Qwen3.
    Llama,
    /// LayerNorm, learned positions and GELU, with weights stored as `[in, out]`.
    Gpt2,
}

/// Which linear layers add a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub attention_out: bool,
    pub mlp: bool,
}

/// The shape and math of a decoder-only transformer, read from a Hugging Face `config.json`.
///
/// The model types `llama`, `mistral`, `qwen2`, `qwen3` and `gpt2` are known. Absent settings take the defaults of
/// Transformers. Dropout is never applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    model_type: String,
    pub(crate) family: Family,
    pub(crate) vocab: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) max_positions: usize,
    /// For each layer, how many tokens a query sees if not all earlier ones.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) rope: Option<Rope>,
    pub(crate) norm_eps: f32,
    pub(crate) init_std: f32,
    pub(crate) tied: bool,
    pub(crate) qk_norm: bool,
    pub(crate) biases: Biases,
    /// The embedding row that, as in Transformers, gets no gradient from being looked up.
    pub(crate) padding_token: Option<u32>,
}

impl Config {
    /// Reads the text of a `config.json`. A setting that changes the math and is not supported is refused by name.
    pub fn from_json(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Error::invalid)?;
        let fields = Fields::new(&json, "the config")?;
        let config = match fields.text("model_type")? {
            Some(model_type @ ("llama" | "mistral" | "qwen2" | "qwen3")) => Self::llama(model_type, fields)?,
            Some("gpt2") => Self::gpt2(fields)?,
            other => {
                let found = other.map_or("missing".to_owned(), |name| format!("{name:?}"));
                let known = "llama, mistral, qwen2, qwen3 and gpt2";
                return Err(Error::invalid(format_args!("model_type is {found}; the supported types are {known}")));
            }
        };
        ensure!(
            fields.get("quantization_config").is_none(),
            "quantization_config is not supported; start from the model's unquantized weights"
        );
        let Self { heads, kv_heads, head_dim, .. } = config;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        );
        ensure!(
            (1..=256).contains(&head_dim),
            "a head size (head_dim) of {head_dim} is not supported; the most is 256"
        );
        ensure!(config.rope.is_none() || head_dim.is_multiple_of(2), "RoPE needs an even head_dim, not {head_dim}");
        Ok(config)
    }

    fn llama(model_type: &str, fields: Fields) -> Result<Self> {
        fields.require("hidden_act", &[json!("silu"), json!("swish")])?;
        fields.require("rope_interleaved", &[json!(false)])?;
        let (hidden, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
        let attention_bias = matches!(model_type, "llama" | "qwen3") && fields.switch("attention_bias", false)?;
        let (default_kv_heads, default_positions) = match model_type {
            "llama" => (heads, 2048),
            "mistral" => (8, 131_072),
            _ => (32, 32_768),
        };
        let vocab = fields.size("vocab_size")?;
        let padding_token = fields.get("pad_token_id").and_then(Value::as_i64);
        Ok(Self {
            model_type: model_type.to_owned(),
            family: Family::Llama,
            vocab,
            hidden,
            intermediate: fields.size("intermediate_size")?,
            heads,
            kv_heads: fields.nullable_size("num_key_value_heads", default_kv_heads)?.unwrap_or(heads),
            head_dim: match fields.optional_size("head_dim")? {
                Some(size) => size,
                None if model_type == "qwen3" => 128,
                None => hidden / heads,
            },
            max_positions: fields.optional_size("max_position_embeddings")?.unwrap_or(default_positions),
            windows: windows(model_type, fields)?,
            rope: Some(Rope::read(fields)?),
            norm_eps: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            init_std: fields.number("initializer_range")?.unwrap_or(0.02) as f32,
            tied: fields.switch("tie_word_embeddings", false)?,
            qk_norm: model_type == "qwen3",
            biases: Biases {
                qkv: attention_bias || model_type == "qwen2",
                attention_out: attention_bias,
                mlp: model_type == "llama" && fields.switch("mlp_bias", false)?,
            },
            // PyTorch counts a negative index from the end.
            padding_token: padding_token.filter(|&id| id < vocab as i64).map(|id| id.rem_euclid(vocab as i64) as u32),
        })
    }

    fn gpt2(fields: Fields) -> Result<Self> {
        fields.require("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
        fields.require("scale_attn_weights", &[json!(true)])?;
        fields.require("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
        fields.require("add_cross_attention", &[json!(false)])?;
        // Transformers takes each of these under two names.
        let size = |usual: &str, own: &str, default: usize| -> Result<usize> {
            Ok(fields.optional_size(usual)?.or(fields.optional_size(own)?).unwrap_or(default))
        };
        let (hidden, heads) = (size("hidden_size", "n_embd", 768)?, size("num_attention_heads", "n_head", 12)?);
        ensure!(hidden.is_multiple_of(heads), "n_embd ({hidden}) must be a multiple of n_head ({heads})");
        let layers = size("num_hidden_layers", "n_layer", 12)?;
        ensure!(layers <= MAX_LAYERS, "n_layer is {layers}; the most is {MAX_LAYERS}");
        Ok(Self {
            model_type: "gpt2".to_owned(),
            family: Family::Gpt2,
            vocab: fields.optional_size("vocab_size")?.unwrap_or(50_257),
            hidden,
            intermediate: fields.optional_size("n_inner")?.unwrap_or(4 * hidden),
            heads,
            kv_heads: heads,
            head_dim: hidden / heads,
            max_positions: size("max_position_embeddings", "n_positions", 1024)?,
            windows: vec![None; layers],
            rope: None,
            norm_eps: fields.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
            init_std: fields.number("initializer_range")?.unwrap_or(0.02) as f32,
            tied: fields.switch("tie_word_embeddings", true)?,
            qk_norm: false,
            biases: Biases { qkv: true, attention_out: true, mlp: true },
            padding_token: None,
        })
    }

    /// The config's `model_type`.
    pub fn model_type(&self) -> &str {
        &self.model_type
    }

    /// How many different tokens there are.
    pub fn vocab_size(&self) -> usize {
        self.vocab
    }

    /// How many transformer blocks there are.
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// The longest sequence that the model was made for.
    pub fn max_positions(&self) -> usize {
        self.max_positions
    }

    /// The floating-point operations of one token's forward and backward pass. Causal attention counts half, and
    /// recomputation does not count.
    pub fn training_flops_per_token(&self, seq_length: usize) -> f64 {
        let [hidden, q, kv] = [self.hidden, self.q_width(), self.kv_width()].map(|size| size as f64);
        let block = hidden * (2.0 * (q + kv) + self.up_width() as f64 + self.intermediate as f64);
        let length = seq_length as f64;
        let keys_seen = |window: &Option<usize>| {
            let window = window.map_or(length, |window| length.min(window as f64));
            window - window * window / (2.0 * length)
        };
        let attention = 2.0 * q * self.windows.iter().map(keys_seen).sum::<f64>();
        6.0 * (block * self.layers() as f64 + attention + hidden * self.vocab as f64)
    }

    pub(crate) fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub(crate) fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The outputs of the MLP's first matmul, which holds the gate too where there is one.
    pub(crate) fn up_width(&self) -> usize {
        match self.family {
            Family::Llama => 2 * self.intermediate,
            Family::Gpt2 => self.intermediate,
        }
    }
}

fn windows(model_type: &str, fields: Fields) -> Result<Vec<Option<usize>>> {
    let layers = fields.size("num_hidden_layers")?;
    ensure!(layers <= MAX_LAYERS, "num_hidden_layers is {layers}; the most is {MAX_LAYERS}");
    let qwen = model_type.starts_with("qwen");
    if model_type == "llama" || qwen && !fields.switch("use_sliding_window", false)? {
        return Ok(vec![None; layers]);
    }
    let window = fields.nullable_size("sliding_window", 4096)?;
    let Some(types) = fields.get("layer_types") else {
        let full_layers = if qwen { fields.number("max_window_layers")?.unwrap_or(28.0) as usize } else { 0 };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= full_layers)).collect());
    };
    let types = types.as_array().filter(|types| types.len() == layers);
    let types = types.ok_or_else(|| Error::invalid(format_args!("layer_types must list {layers} layers")))?;
    let window_of = |kind: &Value| match kind.as_str() {
        Some("full_attention") => Ok(None),
        Some("sliding_attention") => Ok(window),
        _ => Err(Error::invalid(format_args!("{kind} in layer_types is not supported"))),
    };
    types.iter().map(window_of).collect()
}
