//! torchtitan's layout.

use super::plan::Architecture;
use super::recipe::Recipe;
use super::source::Source;

/// `None` for a parameter that torchtitan's models do not have.
pub(super) fn recipe(source: &Source<'_>, model: &Architecture, name: &str, shape: &[usize]) -> Option<Recipe> {
    let whole = |own: &str| Some(Recipe::whole(own, shape));
    match name {
        "model.embed_tokens.weight" => return whole("tok_embeddings.weight"),
        "model.norm.weight" => return whole("norm.weight"),
        "lm_head.weight" => return whole(&source.first_of(["output.weight".into(), name.into()])),
        _ => {}
    }
    let (layer, within) = name.strip_prefix("model.layers.")?.split_once('.')?;
    let (module, last) = within.rsplit_once('.')?;
    let own = |module: &str| format!("layers.{layer}.{module}.{last}");
    let projection =
        |w: &str| source.first_of([own(&format!("attention.{w}")), own(&format!("attention.qkv_linear.{w}"))]);
    let experts = |w: &str| format!("layers.{layer}.moe.experts.{w}");
    match (module, last) {
        ("input_layernorm", _) => whole(&own("attention_norm")),
        ("post_attention_layernorm", _) => whole(&own("ffn_norm")),
        ("self_attn.q_proj", _) => rotated(model, &projection("wq"), shape),
        ("self_attn.k_proj", _) => rotated(model, &projection("wk"), shape),
        ("self_attn.v_proj", _) => whole(&projection("wv")),
        ("self_attn.o_proj", _) => whole(&own("attention.wo")),
        ("self_attn.q_norm", _) => rotated(model, &own("attention.q_norm"), shape),
        ("self_attn.k_norm", _) => rotated(model, &own("attention.k_norm"), shape),
        ("mlp.gate_proj", _) => whole(&own("feed_forward.w1")),
        ("mlp.down_proj", _) => whole(&own("feed_forward.w2")),
        ("mlp.up_proj", _) => whole(&own("feed_forward.w3")),
        ("mlp.gate", _) => whole(&own("moe.router.gate")),
        ("mlp.experts", "down_proj") => whole(&experts("w2")),
        ("mlp.experts", "gate_up_proj") => {
            let &[count, rows, columns] = shape else { return None };
            let mut recipe = Recipe::default();
            for expert in 0..count {
                recipe.append_rows(&experts("w1"), &[count, rows / 2, columns], expert..expert + 1);
                recipe.append_rows(&experts("w3"), &[count, rows / 2, columns], expert..expert + 1);
            }
            Some(recipe)
        }
        _ => None,
    }
}

/// A weight whose rows go through RoPE. torchtitan's Llama turns a head's rows 2i and 2i + 1 together, and Transformers
/// its rows i and i + half. torchtitan's Qwen turns them as Transformers does.
fn rotated(model: &Architecture, name: &str, shape: &[usize]) -> Option<Recipe> {
    if model.model_type.starts_with("qwen") {
        return Some(Recipe::whole(name, shape));
    }
    let mut recipe = Recipe::default();
    for head in 0..shape.first()? / model.head_dim {
        let rows = head * model.head_dim..(head + 1) * model.head_dim;
        for row in rows.clone().step_by(2).chain(rows.skip(1).step_by(2)) {
            recipe.append_rows(name, shape, row..row + 1);
        }
    }
    Some(recipe)
}
