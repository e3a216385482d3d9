//! The layout of Megatron-core's `GPTModel` in Megatron-FSDP's `fsdp_dtensor` format.
//!
//! | weight | in Megatron |
//! |---|---|
//! | queries, keys and values | one `linear_qkv`; each key-value group has its queries, its key, its value |
//! | gate and up | `linear_fc1.weight_w` and `_v`, or the halves of `linear_fc1.weight` |
//! | a norm | its own module in the local spec; with Transformer Engine, a part of the linear layer after it |
//! | expert N | `local_experts.N.linear_fc1.weight`, or grouped as `linear_fc1.weightN` |

use super::plan::Architecture;
use super::recipe::Recipe;
use super::source::Source;

/// `None` for a parameter that `GPTModel` does not have.
pub(super) fn recipe(source: &Source<'_>, model: &Architecture, name: &str, shape: &[usize]) -> Option<Recipe> {
    let (module, last) = name.rsplit_once('.')?;
    let vocabulary = |own: &str| {
        let mut recipe = Recipe::whole(own, shape);
        recipe.may_be_padded = true;
        Some(recipe)
    };
    match module {
        "model.embed_tokens" | "transformer.wte" => return vocabulary(source.embedding),
        "lm_head" => return vocabulary(&format!("output_layer.{last}")),
        "transformer.wpe" => return Some(Recipe::whole("embedding.position_embeddings.weight", shape)),
        "model.norm" | "transformer.ln_f" => {
            return Some(norm(source, &format!("decoder.final_layernorm.{last}"), shape));
        }
        _ => {}
    }
    if let Some(within) = module.strip_prefix("model.layers.") {
        let (layer, module) = within.split_once('.')?;
        return Block { source, model, layer, last }.recipe(module, shape);
    }
    let (layer, module) = module.strip_prefix("transformer.h.")?.split_once('.')?;
    let block = Block { source, model, layer, last };
    // GPT-2 stores a matrix with its inputs first.
    let &[columns, rows] = shape else { return block.recipe(module, shape) };
    let mut recipe = block.recipe(module, &[rows, columns])?;
    recipe.transposes = Some([rows, columns]);
    Some(recipe)
}

fn norm(source: &Source<'_>, name: &str, shape: &[usize]) -> Recipe {
    let flags = ["apply_layernorm_1p", "layernorm_zero_centered_gamma"];
    let mut recipe = Recipe::whole(name, shape);
    recipe.is_zero_centered = name.ends_with("weight") && flags.iter().any(|flag| source.args[flag] == true);
    recipe
}

#[derive(Clone, Copy)]
enum Qkv {
    Query,
    Key,
    Value,
}

#[derive(Clone, Copy)]
enum Half {
    Gate,
    Up,
}

struct Block<'a> {
    source: &'a Source<'a>,
    model: &'a Architecture,
    layer: &'a str,
    /// The last part of the parameter's name, such as `weight` or `bias`.
    last: &'a str,
}

impl Block<'_> {
    fn name(&self, module: &str) -> String {
        format!("decoder.layers.{}.{module}.{}", self.layer, self.last)
    }

    fn recipe(&self, module: &str, shape: &[usize]) -> Option<Recipe> {
        let whole = |module| Some(Recipe::whole(&self.name(module), shape));
        let own_norm = |module| Some(norm(self.source, &self.name(module), shape));
        match module {
            "input_layernorm" | "ln_1" => Some(self.norm_before("self_attention.linear_qkv", "input_layernorm", shape)),
            "post_attention_layernorm" | "ln_2" => Some(self.norm_before("mlp.linear_fc1", "pre_mlp_layernorm", shape)),
            "self_attn.q_norm" => own_norm("self_attention.q_layernorm"),
            "self_attn.k_norm" => own_norm("self_attention.k_layernorm"),
            "self_attn.q_proj" => self.qkv(&[Qkv::Query], shape),
            "self_attn.k_proj" => self.qkv(&[Qkv::Key], shape),
            "self_attn.v_proj" => self.qkv(&[Qkv::Value], shape),
            "self_attn.qkv_proj" | "attn.c_attn" => self.qkv(&[Qkv::Query, Qkv::Key, Qkv::Value], shape),
            "self_attn.o_proj" | "attn.c_proj" => whole("self_attention.linear_proj"),
            "mlp.gate_proj" => self.gated(&[Half::Gate], shape),
            "mlp.up_proj" => self.gated(&[Half::Up], shape),
            "mlp.gate_up_proj" => self.gated(&[Half::Gate, Half::Up], shape),
            "mlp.c_fc" => whole("mlp.linear_fc1"),
            "mlp.down_proj" | "mlp.c_proj" => whole("mlp.linear_fc2"),
            "mlp.gate" => whole("mlp.router"),
            "mlp.experts" => self.experts(shape),
            _ => None,
        }
    }

    fn norm_before(&self, linear: &str, local: &str, shape: &[usize]) -> Recipe {
        let fused = format!("decoder.layers.{}.{linear}.layer_norm_{}", self.layer, self.last);
        norm(self.source, &self.source.first_of([self.name(local), fused]), shape)
    }

    fn qkv(&self, parts: &[Qkv], shape: &[usize]) -> Option<Recipe> {
        let &Architecture { heads, kv_heads, head_dim, .. } = self.model;
        let query_rows = heads / kv_heads * head_dim;
        let group_rows = query_rows + 2 * head_dim;
        let name = self.name("self_attention.linear_qkv");
        let own_shape = [&[kv_heads * group_rows], shape.get(1..)?].concat();
        let mut recipe = Recipe::default();
        for part in parts {
            let rows = match part {
                Qkv::Query => 0..query_rows,
                Qkv::Key => query_rows..query_rows + head_dim,
                Qkv::Value => query_rows + head_dim..group_rows,
            };
            for group in 0..kv_heads {
                let first = group * group_rows;
                recipe.append_rows(&name, &own_shape, first + rows.start..first + rows.end);
            }
        }
        Some(recipe)
    }

    fn gated(&self, halves: &[Half], shape: &[usize]) -> Option<Recipe> {
        let (rows, rest) = shape.split_first()?;
        let mut recipe = Recipe::default();
        for &half in halves {
            self.append_half(&mut recipe, &self.name("mlp.linear_fc1"), half, rows / halves.len(), rest);
        }
        Some(recipe)
    }

    fn append_half(&self, recipe: &mut Recipe, fc1: &str, half: Half, rows: usize, rest: &[usize]) {
        let (suffix, first) = match half {
            Half::Gate => ("w", 0),
            Half::Up => ("v", rows),
        };
        // An unsplit weight holds both halves of each tensor-parallel rank in turn, so only that of one rank is taken.
        let ranks = self.source.args["tensor_model_parallel_size"].as_u64().unwrap_or(1);
        if self.source.has(fc1) && ranks == 1 {
            recipe.append_rows(fc1, &[&[2 * rows], rest].concat(), first..first + rows);
        } else {
            recipe.append_all(&format!("{fc1}_{suffix}"), &[&[rows], rest].concat());
        }
    }

    fn experts(&self, shape: &[usize]) -> Option<Recipe> {
        let &[count, rows, columns] = shape else { return None };
        let prefix = format!("decoder.layers.{}.mlp.experts", self.layer);
        let is_grouped = self.source.has(&format!("{prefix}.linear_fc2.weight0"));
        let mut recipe = Recipe::default();
        for expert in 0..count {
            let name = |linear: &str| match is_grouped {
                true => format!("{prefix}.{linear}.weight{expert}"),
                false => format!("{prefix}.local_experts.{expert}.{linear}.weight"),
            };
            if self.last == "down_proj" {
                recipe.append_all(&name("linear_fc2"), &[rows, columns]);
            } else {
                self.append_half(&mut recipe, &name("linear_fc1"), Half::Gate, rows / 2, &[columns]);
                self.append_half(&mut recipe, &name("linear_fc1"), Half::Up, rows / 2, &[columns]);
            }
        }
        Some(recipe)
    }
}
