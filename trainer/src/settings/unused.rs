//! Flags that are given, and do nothing beside the others.

use flatshard_fsdp::Precision;

use super::{DecayStyle, OptimizerKind, Settings};

impl Settings {
    /// A sentence for each kind. They are not refused, since scripts pass such flags whatever they choose.
    pub(crate) fn describe_unused_flags(&self, on_gpu: bool) -> Vec<String> {
        let optimizer = self.optimizer.optimizer;
        let trains_embeddings = !self.is_given("--lora-rank") || self.is_given("--lora-modules-to-save");
        let kinds: [(&[&str], bool, &str); 7] = [
            (&["--adam-beta1", "--adam-beta2", "--adam-eps"], optimizer != OptimizerKind::Sgd, "--optimizer adam"),
            (&["--sgd-momentum"], optimizer == OptimizerKind::Sgd, "--optimizer sgd"),
            (&["--muon-momentum"], optimizer == OptimizerKind::Muon, "--optimizer muon"),
            (&["--lr-wsd-decay-style"], self.optimizer.lr_decay_style == DecayStyle::Wsd, "--lr-decay-style WSD"),
            (&["--min-lr"], self.optimizer.lr_decay_style != DecayStyle::Constant, "a --lr-decay-style that decays"),
            (&["--decoupled-lr"], trains_embeddings, "--lora-modules-to-save"),
            (
                &["--initial-loss-scale", "--loss-scale-window"],
                self.engine.precision(on_gpu) == Precision::Fp16,
                "--precision fp16",
            ),
        ];
        let mut sentences = Vec::new();
        for (flags, are_used, needed) in kinds {
            let given = self.given.among(flags);
            if !are_used && !given.is_empty() {
                sentences.push(format!("without {needed}, nothing uses {}", given.join(" and ")));
            }
        }
        sentences
    }
}
