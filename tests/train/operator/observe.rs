//! What a run really did, from its checkpoints and from `data show`.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{Folder, succeed};

/// With plain SGD and a head of its own, a step changes just the embeddings of the tokens that it read.
pub const MODEL: &str = r#"{"model_type": "llama", "vocab_size": 288, "hidden_size": 8, "intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": false}"#;
const EMBEDDING_BYTES: usize = 8 * 4;

/// The targets of each sample of a step. They are what `data show` says, checked against the weights that changed.
pub fn targets(folder: &Folder, run: &str, step: usize) -> Vec<Vec<u16>> {
    let (shown, _) = succeed(&mut folder.command(&format!("data show --load {run} --step {step} --json")));
    let mut inputs = BTreeSet::new();
    let mut samples = Vec::new();
    for sample in shown.lines().map(|line| line.parse::<Value>().unwrap()) {
        let [tokens, targets]: [Vec<Option<u16>>; 2] =
            ["tokens", "targets"].map(|key| serde_json::from_value(sample[key].clone()).unwrap());
        for (token, target) in tokens.iter().zip(&targets).filter_map(|(token, target)| token.zip(*target)) {
            assert_eq!(token + 1, target);
            inputs.insert(token);
        }
        samples.push(targets.into_iter().flatten().collect());
    }
    if step > 1 {
        assert_eq!(inputs, changed_embeddings(folder, run, step), "step {step}");
    }
    samples
}

fn changed_embeddings(folder: &Folder, run: &str, step: usize) -> BTreeSet<u16> {
    let embeddings =
        |step: usize| folder.tensors(&format!("{run}/step-{step:08}")).remove("weights/model.embed_tokens.weight");
    let [before, after] = [step - 1, step].map(|step| embeddings(step).unwrap());
    let rows = before.chunks(EMBEDDING_BYTES).zip(after.chunks(EMBEDDING_BYTES));
    (0..).zip(rows).filter(|(_, (before, after))| before != after).map(|(token, _)| token).collect()
}
