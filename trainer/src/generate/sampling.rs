//! How `flatshard generate` samples: as its flags say, and else as the model's `generation_config.json` does.

use clap::builder::TypedValueParser;
use flatshard_data::model::{GENERATION_CONFIG, ids};
use flatshard_models::Sampling;
use serde_json::Value;

use crate::settings::values::{count, not_negative, positive};

/// Settings of `generation_config.json` that change the text and are not applied, with the values that do nothing.
const IGNORED_SETTINGS: [(&str, f64); 6] = [
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("bad_words_ids", 0.0),
    ("sequence_bias", 0.0),
];

#[derive(Clone, Debug, clap::Args)]
pub(super) struct SamplingFlags {
    /// Samples for each prompt
    #[arg(long, alias = "num-return-sequences", default_value_t = 1, value_parser = count)]
    samples: usize,

    /// Stop after this many tokens, if the model has not stopped by then
    #[arg(long, value_name = "TOKENS", default_value_t = 128, value_parser = count)]
    max_new_tokens: usize,

    /// 0 takes the likeliest token each time [default: 0; to sample, that of generation_config.json or 1]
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
    pub seed: Option<u64>,
}

impl SamplingFlags {
    pub fn over(&self, config: &Value, stop_tokens: &[u32], seed: u64) -> Sampling {
        for (name, neutral) in IGNORED_SETTINGS {
            if !config[name].is_null() && config[name].as_f64() != Some(neutral) {
                tracing::info!("{name} of {GENERATION_CONFIG} is not applied, so Transformers would write other text");
            }
        }
        let number = |key: &str| config[key].as_f64().filter(|number| *number >= 0.0);
        let positive = |key: &str| number(key).filter(|number| *number > 0.0);
        let count = |key: &str| number(key).map(|count| count as usize);
        let samples = config["do_sample"] == true || self.top_k.is_some() || self.top_p.is_some() || self.samples > 1;
        // Transformers' default.
        let usual_top_k = if config["do_sample"] == true && config.get("top_k").is_none() { 50 } else { 0 };

        let mut sampling = Sampling::new(self.max_new_tokens);
        sampling.num_return_sequences = self.samples;
        sampling.seed = seed;
        sampling.stop_tokens = stop_tokens.to_vec();
        sampling.slides = true;
        sampling.repetition_penalty = self.repetition_penalty.or(positive("repetition_penalty")).unwrap_or(1.0) as f32;
        sampling.no_repeat_ngram_size = count("no_repeat_ngram_size").unwrap_or(0);
        sampling.min_new_tokens = count("min_new_tokens").unwrap_or(0);
        sampling.suppress_tokens = ids(config.get("suppress_tokens"));
        sampling.temperature =
            self.temperature.unwrap_or(if samples { number("temperature").unwrap_or(1.0) } else { 0.0 }) as f32;
        sampling.top_k = self.top_k.or(count("top_k")).unwrap_or(usual_top_k);
        sampling.top_p = (self.top_p.or(number("top_p")).unwrap_or(1.0) as f32).clamp(f32::MIN_POSITIVE, 1.0);
        sampling.min_p = number("min_p").unwrap_or(0.0).min(1.0) as f32;
        sampling
    }
}
