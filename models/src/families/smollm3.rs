//! SmolLM3: Llama with no position embedding in every fourth block.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, allow_only_silu, read_attention_bias};
use crate::fields::Fields;
use crate::rope::RopeReader;
use crate::windows::set_windows;

pub(super) const FAMILY: Family = Family {
    model_type: "smollm3",
    architecture: "SmolLM3ForCausalLM",
    expert_names: None,
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": true,
            "pad_token_id": 128_004,
            "no_rope_layer_interval": 4,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    allow_only_silu(config)?;
    let standard = StandardConfig::read(config)?;
    let rope = RopeReader { default_theta: 2_000_000.0, ..RopeReader::new(config, standard.head_dim)? };
    let mut block = standard.block(rope.read()?);
    read_attention_bias(config, &mut block.attention)?;
    block.feed_forward = standard.read_mlp(config)?;
    let mut model = standard.model(block);

    let has_rope = has_rope(config, standard.num_hidden_layers)?;
    for (block, has_rope) in model.decoder.blocks.iter_mut().zip(&has_rope) {
        if !has_rope {
            block.attention.rope = None;
        }
    }
    if config.switch("use_sliding_window")? {
        set_windows(config, &mut model.decoder.blocks, |layer| !has_rope[layer])?;
    }
    Ok(model)
}

fn has_rope(config: Fields, layers: usize) -> Result<Vec<bool>> {
    // In spite of its name, the list holds a 1 for each block that has RoPE.
    if let Some(listed) = config.list("no_rope_layers", (layers, "layers"), |entry| Some(entry.as_u64()? != 0))? {
        return Ok(listed);
    }
    let interval = config.size("no_rope_layer_interval")?;
    Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect())
}
