//! What `generation_config.json` does to the logits before a token is chosen, as in Transformers.

use std::collections::BTreeSet;

use flatshard_data::model::ids;
use serde_json::Value;

#[derive(Clone, Debug)]
pub(super) struct Penalties {
    repetition: f32,
    /// 0 allows any repeat.
    no_repeat_ngram_size: usize,
    suppressed: Vec<u32>,
    /// No stop token comes before so many new tokens.
    min_new_tokens: usize,
    stops: Vec<u32>,
}

impl Penalties {
    pub fn new(config: &Value, repetition: Option<f64>, stops: &[u32]) -> Self {
        let count = |key: &str| config[key].as_u64().unwrap_or(0) as usize;
        Self {
            repetition: repetition.or(config["repetition_penalty"].as_f64().filter(|&by| by > 0.0)).unwrap_or(1.0)
                as f32,
            no_repeat_ngram_size: count("no_repeat_ngram_size"),
            suppressed: ids(config.get("suppress_tokens")),
            min_new_tokens: count("min_new_tokens"),
            stops: stops.to_vec(),
        }
    }

    /// `tokens` are those of the prompt, and `new_tokens` more.
    pub fn apply(&self, logits: &mut [f32], tokens: &[u32], new_tokens: usize) {
        for &token in BTreeSet::from_iter(tokens) {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = if *logit < 0.0 { *logit * self.repetition } else { *logit / self.repetition };
            }
        }

        let mut banned = self.suppressed.clone();
        if new_tokens < self.min_new_tokens {
            banned.extend(&self.stops);
        }
        if let Some(context) = self.no_repeat_ngram_size.checked_sub(1) {
            let ngrams = tokens.windows(context + 1).filter(|ngram| tokens.ends_with(&ngram[..context]));
            banned.extend(ngrams.map(|ngram| ngram[context]));
        }
        for token in banned {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_setting_changes_the_logits_of_its_own_tokens() {
        const BANNED: f32 = f32::NEG_INFINITY;
        for (config, want) in [
            (json!({}), [4.0, -4.0, 1.0, 2.0]),
            (json!({ "repetition_penalty": 2.0 }), [2.0, -8.0, 1.0, 2.0]),
            (json!({ "no_repeat_ngram_size": 2 }), [4.0, BANNED, 1.0, 2.0]),
            (json!({ "suppress_tokens": [2, 99] }), [4.0, -4.0, BANNED, 2.0]),
            (json!({ "min_new_tokens": 2 }), [4.0, -4.0, 1.0, BANNED]),
            (json!({ "min_new_tokens": 1 }), [4.0, -4.0, 1.0, 2.0]),
        ] {
            let mut logits = [4.0, -4.0, 1.0, 2.0];
            Penalties::new(&config, None, &[3]).apply(&mut logits, &[0, 1, 0], 1);
            assert_eq!(logits, want, "{config}");
        }
    }
}
