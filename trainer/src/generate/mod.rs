//! Sampling text from a checkpoint or a model folder, on one device.

mod penalties;
mod sampler;

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use clap::builder::TypedValueParser;
use flatshard_checkpoints::hf::{Adapter, Lora};
use flatshard_collectives::World;
use flatshard_data::Tokenizer;
use flatshard_data::chat::{Chat, ChatOptions, ChatTemplate, Message};
use flatshard_data::model::{GENERATION_CONFIG, ModelFiles, ModelSource, TOKENIZER};
use flatshard_fsdp::{Fsdp, ModelSpec, Options, Precision};
use flatshard_kernels::{Device, Result, ensure};
use flatshard_models::{Blueprint, LanguageModel, ModelOptions};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use self::penalties::Penalties;
use self::sampler::Sampler;
use crate::job::may_have_new_tokens;
use crate::model_config;
use crate::run::RunCheckpoint;
use crate::settings::values::{count, not_negative, one_of, positive};
use crate::settings::{DeviceChoice, TokenizerSettings};
use crate::weights::{BaseModel, WeightSources, is_checkpoint};

/// Settings of `generation_config.json` that change the text and are not applied, with the values that do nothing.
const IGNORED_SETTINGS: [(&str, f64); 6] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("bad_words_ids", 0.0),
    ("sequence_bias", 0.0),
];

/// The flags of `flatshard generate`, but for the prompt.
#[derive(Clone, Debug, clap::Args)]
pub struct Generation {
    /// A run's folder, for its newest checkpoint; one step's folder; or a Hugging Face folder or hub name
    #[arg(long, visible_alias = "load")]
    model: String,

    /// The branch, tag or commit of a model on the hub
    #[arg(long, default_value = "main")]
    revision: String,

    /// A PEFT folder or a LoRA run, whose adapters go on top of the model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,

    #[command(flatten)]
    tokenizer: TokenizerSettings,

    /// The system message of the chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Continue the prompt as it is, without the model's chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,

    /// Stop after this many tokens, if the model has not stopped by then
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = count)]
    max_new_tokens: usize,

    /// 0 takes the likeliest token each time [default: from generation_config.json if that samples, else 0]
    #[arg(long, value_parser = not_negative)]
    temperature: Option<f64>,

    /// Sample among only the K likeliest tokens; 0 means all [default: from generation_config.json; 50 if that samples, else 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Sample among only the likeliest tokens that add up to this probability [default: from generation_config.json, else 1]
    #[arg(long, value_name = "P", value_parser = positive.try_map(|p: f64| if p <= 1.0 { Ok(p) } else { Err("a probability is at most 1") }))]
    top_p: Option<f64>,

    /// Make the tokens of the prompt and of the new text less likely by this factor [default: from generation_config.json, else 1]
    #[arg(long, value_name = "FACTOR", value_parser = positive)]
    repetition_penalty: Option<f64>,

    /// Makes sampling repeat [default: random]
    #[arg(long)]
    seed: Option<u64>,

    /// Where to compute
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,

    /// 16 bits halve the memory, and can round a short fine-tune away
    #[arg(long, default_value_t, value_parser = one_of(&[Precision::Fp32, Precision::Bf16, Precision::Fp16], Precision::name))]
    precision: Precision,
}

impl Generation {
    /// Answers or continues `prompt`, and hands the new text to `write` as it grows, until that returns false.
    pub fn run(&self, prompt: &str, mut write: impl FnMut(&str) -> bool) -> Result<()> {
        let (source, checkpoint) = self.open()?;
        let source = self.with_adapters_tokenizer(source)?;
        let config = model_config::read(&source.files)?;
        let tokenizer = Tokenizer::new(&source.files)?;
        let mut tokens = self.encode(prompt, &source.files, &tokenizer)?;
        let limit = config.max_positions();
        let first_new = tokens.len();
        ensure!(
            first_new <= limit,
            "the prompt has {first_new} tokens, and the model was made for {limit}; shorten it"
        );
        let generation_config = source.files.json(GENERATION_CONFIG)?;
        let sampler = self.sampler(&generation_config);
        let penalties = Penalties::new(&generation_config, self.repetition_penalty, tokenizer.stop_tokens());
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        for (name, neutral) in IGNORED_SETTINGS {
            if !generation_config[name].is_null() && generation_config[name].as_f64() != Some(neutral) {
                tracing::info!("{name} of {GENERATION_CONFIG} is not applied, so Transformers would write other text");
            }
        }

        let world = World::alone();
        let mut spec = ModelSpec::new();
        let device = if self.device.gpus()? > 0 { world.gpu()? } else { Device::cpu() };
        let context = first_new.saturating_add(self.max_new_tokens).min(limit);
        let options = ModelOptions::new(1, context).forward_only(true).logits_at_once(config.vocab_size());
        let (weights, lora, run_seed) = self.weights(&source, checkpoint)?;
        let options = options
            .allow_new_tokens(source.files.grown_from.is_some() || lora.as_ref().is_some_and(may_have_new_tokens));
        let options = lora.into_iter().fold(options, ModelOptions::lora);
        let blueprint = Blueprint::new(&mut spec, &config, &options)?;
        let mut fsdp = Fsdp::builder(spec)
            .options(Options::new().precision(self.precision).seed(run_seed))
            .build(&world, &device)?;
        let model = LanguageModel::new(blueprint, &fsdp)?;
        weights.load(&model, &mut fsdp)?;

        // A token's text can depend on those before it, so the whole is decoded, and only what is new is written.
        let mut shown = tokenizer.decode(&tokens)?;
        let mut show = |tokens: &[u32], is_last: bool| {
            let text = tokenizer.decode(tokens)?;
            // A character may be split between tokens.
            let text = if is_last { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
            let same = text.chars().zip(shown.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
            let is_wanted = same == text.len() || write(&text[same..]);
            shown = if same < text.len() { text.to_owned() } else { std::mem::take(&mut shown) };
            Result::Ok(is_wanted)
        };
        for index in 0..self.max_new_tokens as u64 {
            let mut pass = fsdp.evaluate(1)?;
            let mut logits =
                model.next_logits(&mut pass.micro_batch()?, &tokens[tokens.len().saturating_sub(context)..])?;
            pass.finish(0)?;
            let draw = (xxh3_64_with_seed(&index.to_le_bytes(), seed) >> 11) as f64 / (1u64 << 53) as f64;
            penalties.apply(&mut logits, &tokens, index as usize);
            let token = sampler.choose(&logits, draw)?;
            if tokenizer.stop_tokens().contains(&token) {
                break;
            }
            tokens.push(token);
            if !show(&tokens, false)? {
                break;
            }
        }
        show(&tokens, true).map(drop)
    }

    fn open(&self) -> Result<(ModelSource, Option<RunCheckpoint>)> {
        let path = Path::new(&self.model);
        if is_checkpoint(path) {
            let checkpoint = RunCheckpoint::open(path)?;
            return Ok((ModelSource::from_files(checkpoint.model_files()?), Some(checkpoint)));
        }
        let source = ModelSource::open(&self.model, &self.revision)?;
        ensure!(source.has_weights(), "{} is only a config; name a model's folder or a checkpoint", self.model);
        Ok((source, None))
    }

    /// Adapters may have been trained with more tokens, or another template. The flags win over those.
    fn with_adapters_tokenizer(&self, mut source: ModelSource) -> Result<ModelSource> {
        let mut flags = self.tokenizer.clone();
        match &self.adapter {
            Some(run) if is_checkpoint(run) => source.files = RunCheckpoint::open(run)?.model_files()?,
            Some(folder) if folder.join(TOKENIZER).exists() => {
                flags.tokenizer_model.get_or_insert(folder.display().to_string());
            }
            _ => {}
        }
        flags.apply(source)
    }

    /// Where the weights lie, the adapters among them, and the seed of any that are random.
    fn weights(
        &self,
        source: &ModelSource,
        checkpoint: Option<RunCheckpoint>,
    ) -> Result<(WeightSources, Option<Lora>, u64)> {
        let mut weights = WeightSources { model: source.weights_folder()?, ..WeightSources::default() };
        let mut lora = None;
        if let Some(checkpoint) = &checkpoint {
            weights.checkpoint = Some(checkpoint.path().into());
            if let Some(config) = checkpoint.adapter_config()? {
                ensure!(
                    self.adapter.is_none(),
                    "{} has adapters of its own; give --model their base model",
                    self.model
                );
                weights.model = BaseModel::of(&config).folder()?;
                lora = Some(config.lora);
            }
        }
        match &self.adapter {
            Some(run) if is_checkpoint(run) => {
                let run = RunCheckpoint::open(run)?;
                lora = run.adapter_config()?.map(|config| config.lora);
                ensure!(lora.is_some(), "{} has no adapters; give it as --model", run.path().display());
                weights.model = weights.checkpoint.replace(run.path().into()).or(weights.model);
            }
            Some(folder) => lora = Some(weights.adapter.insert(Adapter::open(folder)?).lora().clone()),
            None => {}
        }
        Ok((weights, lora, checkpoint.and_then(|checkpoint| checkpoint.seed()).unwrap_or_default()))
    }

    fn encode(&self, prompt: &str, files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let tokens = if !self.raw && (self.system.is_some() || files.chat_templates()?.is_some()) {
            let turns = [("system", self.system.as_deref()), ("user", Some(prompt))];
            let messages = turns.into_iter().filter_map(|(role, text)| Some(Message::new(role, text?))).collect();
            let template = ChatTemplate::new(files, tokenizer, ChatOptions::default())?;
            tokenizer.encode(&template.prompt(&Chat { messages, ..Chat::default() })?)?
        } else {
            tokenizer.encode_with_start(prompt)?
        };
        // In training, a document follows the end of the one before.
        if tokens.is_empty() { Ok(vec![tokenizer.end_token()?]) } else { Ok(tokens) }
    }

    fn sampler(&self, config: &serde_json::Value) -> Sampler {
        let number = |key: &str| config[key].as_f64().filter(|number| *number >= 0.0);
        let samples = config["do_sample"] == true || self.top_k.is_some() || self.top_p.is_some();
        // Transformers' default.
        let usual_top_k = if config["do_sample"] == true && config.get("top_k").is_none() { 50 } else { 0 };
        Sampler {
            temperature: self.temperature.unwrap_or(if samples { number("temperature").unwrap_or(1.0) } else { 0.0 }),
            top_k: self.top_k.or(number("top_k").map(|count| count as usize)).unwrap_or(usual_top_k),
            top_p: self.top_p.or(number("top_p")).unwrap_or(1.0),
            min_p: number("min_p").unwrap_or(0.0),
        }
    }
}
