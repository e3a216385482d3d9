//! Megatron's model flags, as the `config.json` of the family that computes the same.

use flatshard_data::Tokenizer;
use flatshard_data::model::{CONFIG, ModelFiles, ModelSource};
use flatshard_kernels::Result;
use serde_json::{Value, json};

use super::line::Line;

/// All that [`describe`] takes.
pub(super) const FLAGS: &str = "
    num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels group-query-attention num-query-groups
    max-position-embeddings position-embedding-type use-rotary-position-embeddings no-position-embedding rotary-base
    use-rope-scaling rope-scaling-factor normalization norm-epsilon swiglu openai-gelu disable-bias-linear add-qkv-bias
    qk-layernorm untie-embeddings-and-output-weights init-method-std window-size num-experts moe-router-topk
    moe-ffn-hidden-size moe-router-pre-softmax moe-router-load-balancing-type vocab-size padded-vocab-size
    make-vocab-size-divisible-by no-pad-vocab-size null-tokenizer-eod-id";

/// What the flags say, with Megatron's defaults.
struct Model {
    layers: u32,
    hidden: u32,
    ffn_hidden: u64,
    heads: u32,
    query_groups: u32,
    head_dim: u32,
    positions: u32,
    norm_epsilon: f64,
    init_std: f64,
    has_rope: bool,
    has_rms_norm: bool,
    has_swiglu: bool,
    has_biases: bool,
    has_qkv_bias: bool,
    has_qk_norm: bool,
    experts: Option<u32>,
    window: Option<u32>,
}

/// Replaces the flags by `--model`. It fails only if the tokenizer cannot be read.
pub(super) fn describe(line: &mut Line) -> Result<()> {
    if line.take("model").is_some() {
        line.refuse("model", "--num-layers describes a model too; leave one out, or give --pretrained-checkpoint");
    }
    let model = Model::read(line);
    let mut config = if model.has_rope { model.with_rope(line) } else { model.as_gpt2(line) };
    config["tie_word_embeddings"] = json!(!line.take_switch("untie-embeddings-and-output-weights"));
    // Transformers would fill in its family's.
    config["bos_token_id"] = Value::Null;
    config["initializer_range"] = json!(model.init_std);
    add_vocabulary(line, &mut config)?;
    line.set("model", config);
    Ok(())
}

fn required(line: &mut Line, name: &str) -> u32 {
    if !line.has(name) {
        line.refuse(name, "the model needs it");
    }
    line.take_number(name).unwrap_or(1)
}

impl Model {
    fn read(line: &mut Line) -> Self {
        let hidden = required(line, "hidden-size");
        let heads = required(line, "num-attention-heads");
        let has_swiglu = line.take_switch("swiglu");
        let usual_ffn = if has_swiglu { u64::from(hidden) * 8 / 3 / 64 * 64 } else { 4 * u64::from(hidden) };
        let query_groups = line.take_number("num-query-groups").unwrap_or(1);
        let positions = line.take("position-embedding-type");
        let has_rope = line.take_switch("use-rotary-position-embeddings") || positions.as_deref() == Some("rope");
        if positions.is_some_and(|kind| !["rope", "learned_absolute"].contains(&kind.as_str())) {
            line.refuse("position-embedding-type", "flatshard's models have rope or learned_absolute");
        }
        if line.take_switch("no-position-embedding") && !has_rope {
            line.refuse("no-position-embedding", "it needs --position-embedding-type rope");
        }
        let normalization = line.take("normalization").unwrap_or("LayerNorm".to_owned());
        if !["LayerNorm", "RMSNorm"].contains(&normalization.as_str()) {
            line.refuse("normalization", "it must be LayerNorm or RMSNorm");
        }
        Self {
            layers: required(line, "num-layers"),
            hidden,
            ffn_hidden: line.take_number("ffn-hidden-size").unwrap_or(usual_ffn),
            heads,
            query_groups: if line.take_switch("group-query-attention") { query_groups } else { heads },
            head_dim: line.take_number("kv-channels").unwrap_or(hidden / heads),
            positions: required(line, "max-position-embeddings"),
            norm_epsilon: line.take_number("norm-epsilon").unwrap_or(1e-5),
            init_std: line.take_number("init-method-std").unwrap_or(0.02),
            has_rope,
            has_rms_norm: normalization == "RMSNorm",
            has_swiglu,
            has_biases: !line.take_switch("disable-bias-linear"),
            has_qkv_bias: line.take_switch("add-qkv-bias"),
            has_qk_norm: line.take_switch("qk-layernorm"),
            experts: line.take_number("num-experts"),
            window: read_window(line),
        }
    }

    fn as_gpt2(&self, line: &mut Line) -> Value {
        // Only Megatron's fused GELU is GPT-2's approximation.
        if !line.take_switch("openai-gelu") && line.take_switch("no-bias-gelu-fusion") {
            line.refuse(
                "no-bias-gelu-fusion",
                "Megatron's GELU is then exact, and GPT-2's is tanh's approximation; leave it out",
            );
        }
        let [hidden_dropout, attention_dropout] = ["hidden-dropout", "attention-dropout"]
            .map(|name| line.text(name).and_then(|text| text.parse().ok()).unwrap_or(0.1));
        for (is_given, name) in [
            (self.has_swiglu, "swiglu"),
            (self.has_rms_norm, "normalization RMSNorm"),
            (!self.has_biases, "disable-bias-linear"),
            (self.query_groups != self.heads, "group-query-attention"),
            (self.head_dim != self.hidden / self.heads, "kv-channels"),
            (self.has_qk_norm, "qk-layernorm"),
            (self.experts.is_some(), "num-experts"),
            (self.window.is_some(), "window-size"),
        ] {
            if is_given {
                line.refuse(name, "with learned positions the model is GPT-2, which does not have that");
            }
        }
        for name in ["rotary-base", "use-rope-scaling", "rope-scaling-factor"] {
            line.ignore(name);
        }
        ignore_expert_flags(line);
        json!({
            "model_type": "gpt2",
            "n_layer": self.layers,
            "n_embd": self.hidden,
            "n_inner": self.ffn_hidden,
            "n_head": self.heads,
            "n_positions": self.positions,
            "layer_norm_epsilon": self.norm_epsilon,
            "activation_function": "gelu_new",
            "embd_pdrop": hidden_dropout,
            "resid_pdrop": hidden_dropout,
            "attn_pdrop": attention_dropout,
        })
    }

    fn with_rope(&self, line: &mut Line) -> Value {
        if !self.has_swiglu || !self.has_rms_norm || line.take_switch("openai-gelu") {
            line.refuse(
                "position-embedding-type rope",
                "flatshard's models with it have --swiglu and --normalization RMSNorm",
            );
        }
        let family = self.family(line);
        let mut config = json!({
            "model_type": family,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn_hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.query_groups,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.positions,
            "rms_norm_eps": self.norm_epsilon,
            "rope_theta": line.take_number("rotary-base").unwrap_or(10_000.0),
            "output_layer_init_std": self.init_std / (2.0 * f64::from(self.layers)).sqrt(),
        });
        let factor = line.take_number("rope-scaling-factor").unwrap_or(8.0);
        if line.take_switch("use-rope-scaling") {
            config["rope_scaling"] = json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            });
        }
        if self.has_biases {
            config["attention_bias"] = json!(true);
            config["mlp_bias"] = json!(true);
        }
        if ["mistral", "mixtral"].contains(&family) {
            config["sliding_window"] = json!(self.window);
        }
        match self.experts {
            Some(experts) => self.add_experts(line, experts, &mut config),
            None => ignore_expert_flags(line),
        }
        config
    }

    fn family(&self, line: &mut Line) -> &'static str {
        let has_qkv_bias = self.has_qkv_bias && !self.has_biases;
        let family = match (self.experts, self.has_qk_norm) {
            (Some(_), true) => "qwen3_moe",
            (Some(_), false) => "mixtral",
            (None, true) => "qwen3",
            (None, false) if has_qkv_bias => "qwen2",
            (None, false) if self.window.is_some() => "mistral",
            (None, false) => "llama",
        };
        if self.has_biases && family != "llama" {
            line.refuse("disable-bias-linear", format_args!("the nearest family, {family}, needs it"));
        }
        for (is_given, name, families) in [
            (has_qkv_bias, "add-qkv-bias", &["qwen2"][..]),
            (self.window.is_some(), "window-size", &["mistral", "mixtral"]),
        ] {
            if is_given && !families.contains(&family) {
                line.refuse(name, format_args!("the nearest family, {family}, does not have that"));
            }
        }
        family
    }

    fn add_experts(&self, line: &mut Line, experts: u32, config: &mut Value) {
        let top_k: u32 = line.take_number("moe-router-topk").unwrap_or(2);
        let width = line.take_number("moe-ffn-hidden-size").unwrap_or(self.ffn_hidden);
        let renormalizes = !line.take_switch("moe-router-pre-softmax");
        if top_k == 1 && renormalizes {
            line.refuse(
                "moe-router-topk",
                "one expert's score is always 1, so the router could not learn; as in Megatron, \
                 1 needs --moe-router-pre-softmax",
            );
        }
        if self.has_qk_norm {
            config["num_experts"] = json!(experts);
            config["moe_intermediate_size"] = json!(width);
            config["norm_topk_prob"] = json!(renormalizes);
        } else {
            config["num_local_experts"] = json!(experts);
            config["intermediate_size"] = json!(width);
            if !renormalizes {
                line.refuse(
                    "moe-router-pre-softmax",
                    "mixtral does not have that; qwen3_moe does, with --qk-layernorm",
                );
            }
        }
        config["num_experts_per_tok"] = json!(top_k);
        config["router_aux_loss_per_layer"] = json!(true);

        let text = line.take("moe-aux-loss-coeff").unwrap_or("0".to_owned());
        match (line.take("moe-router-load-balancing-type").as_deref(), text.parse::<f64>()) {
            (_, Err(_)) => line.refuse("moe-aux-loss-coeff", format_args!("it needs one number, not {text:?}")),
            (Some("none"), _) => line.set("moe-aux-loss-coeff", 0),
            // Megatron divides each expert's share of the tokens by k.
            (None | Some("aux_loss"), Ok(coefficient)) => {
                line.set("moe-aux-loss-coeff", coefficient / f64::from(top_k))
            }
            (Some(_), _) => line.refuse("moe-router-load-balancing-type", "flatshard has aux_loss and none"),
        }
    }
}

/// Megatron ignores them too in a dense model.
fn ignore_expert_flags(line: &mut Line) {
    let of_experts = FLAGS.split_whitespace().filter(|name| name.starts_with("moe-"));
    for name in of_experts.chain(["moe-aux-loss-coeff", "moe-z-loss-coeff"]) {
        line.ignore(name);
    }
}

/// Megatron counts the tokens before the query, and Transformers the query too.
fn read_window(line: &mut Line) -> Option<u32> {
    let text = line.take("window-size")?;
    let before =
        text.trim_matches(['(', ')']).replace(' ', "").strip_suffix(",0").and_then(|before| before.parse().ok());
    if before.is_none() {
        line.refuse("window-size", "it must be the tokens before a query and 0, such as 4095,0");
    }
    before.map(|before: u32| before.saturating_add(1))
}

/// The padding takes part in Megatron's softmax, so it is part of the model.
fn add_vocabulary(line: &mut Line, config: &mut Value) -> Result<()> {
    let given: Option<u32> = line.take_number("vocab-size");
    let end_token = line.take("null-tokenizer-eod-id");
    if line.text("tokenizer-type").as_deref() == Some("NullTokenizer") {
        line.take("tokenizer-type");
        line.ignore("tokenizer-model");
    }
    let has_other_tokenizer = line.text("tokenizer-type").is_some_and(|kind| kind != "HuggingFaceTokenizer");
    let tokens = match (line.text("tokenizer-model"), given) {
        // It is refused, with its reason.
        _ if has_other_tokenizer || line.has("vocab-file") => 1,
        (Some(name), _) => read_tokenizer(&name, config).map_err(|error| error.context("--tokenizer-model"))?,
        (None, Some(tokens)) => {
            match end_token.map_or(Ok(tokens - 1), |text| text.parse()) {
                Ok(token) => config["eos_token_id"] = json!(token),
                Err(_) => line.refuse("null-tokenizer-eod-id", "it needs a token's id"),
            }
            tokens
        }
        (None, None) => {
            line.refuse("vocab-size", "the model needs it, or --tokenizer-model");
            1
        }
    };
    let tensor_ranks: u32 = line.text("tensor-model-parallel-size").and_then(|text| text.parse().ok()).unwrap_or(1);
    let divisor: u32 = line.take_number("make-vocab-size-divisible-by").unwrap_or(128);
    let multiple =
        if line.take_switch("no-pad-vocab-size") { 1 } else { u64::from(divisor) * u64::from(tensor_ranks.max(1)) };
    let padded = line.take_number("padded-vocab-size").unwrap_or(u64::from(tokens).next_multiple_of(multiple));
    if padded < u64::from(tokens) {
        line.refuse("padded-vocab-size", format_args!("the tokenizer has {tokens} tokens"));
    }
    config["vocab_size"] = json!(padded);
    Ok(())
}

/// Returns how many tokens it has, and gives `config` its end token.
fn read_tokenizer(name: &str, config: &mut Value) -> Result<u32> {
    let mut files = ModelFiles::default();
    files.replace_tokenizer(name)?;
    let tokenizer = Tokenizer::new(&files)?;
    config["eos_token_id"] = match tokenizer.end_token() {
        Ok(token) => json!(token),
        // GPT-2 names it only in its model's config.
        Err(_) => ModelSource::open(name, "main")?.files.json(CONFIG)?["eos_token_id"].take(),
    };
    Ok(tokenizer.highest_token() + 1)
}
