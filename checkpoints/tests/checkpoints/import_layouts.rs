//! The names and settings that no fixture has, in made-up checkpoints whose elements count up.

use flatshard_checkpoints::{Checkpoint, ImportModel, Imported};

use crate::torch_files::{
    Dcp, archive, assert_says, call, counting, float, import_in, int, json_file, model, object, read_all, sizes, text,
    tuple, view,
};

const EMBEDDING: (&str, &[usize]) = ("model.embed_tokens.weight", &[3, 1]);
const NORM: (&str, &[usize]) = ("model.norm.weight", &[2]);
const TRUE: &[u8] = b"\x88";
const FALSE: &[u8] = b"\x89";

/// Imports, and compares these tensors.
#[track_caller]
fn assert_imports(source: &Dcp, model: &ImportModel, wanted: &[(&str, Vec<f32>)]) -> Imported {
    let folder = source.write();
    let imported = import_in(&folder, model).unwrap();
    let checkpoint = Checkpoint::open(&imported.path).unwrap();
    for (name, values) in wanted {
        assert!(read_all(&checkpoint, name) == *values, "{name}");
    }
    imported
}

fn add_adamw(source: &mut Dcp, name: &str, shape: &[u64]) {
    source.tensor(&format!("optimizer.state.{name}.exp_avg"), shape, 100);
    source.tensor(&format!("optimizer.state.{name}.exp_avg_sq"), shape, 200);
}

#[test]
fn transformer_engine_names_with_zero_centered_norms_and_a_fused_optimizer() {
    let mut source = Dcp::new();
    let weights: [(&str, &[u64]); 6] = [
        ("embedding.word_embeddings.weight", &[4, 1]),
        ("decoder.layers.0.self_attention.linear_qkv.layer_norm_weight", &[2]),
        ("decoder.layers.0.mlp.experts.linear_fc1.weight0_w", &[1, 2]),
        ("decoder.layers.0.mlp.experts.linear_fc1.weight0_v", &[1, 2]),
        ("decoder.layers.0.mlp.experts.linear_fc2.weight0", &[2, 1]),
        ("decoder.layers.1.mlp.linear_fc1.weight", &[4, 1]),
    ];
    for (index, (name, shape)) in (0..).zip(weights) {
        source.tensor(&format!("model.module.{name}"), shape, 10 * index);
        add_adamw(&mut source, &format!("module.module.{name}"), shape);
        let unsplit = name.trim_end_matches("_w");
        source.value(&format!("optimizer.param_to_group_meta.module.module.{unsplit}.step"), &int(7));
    }
    source.tensor("model.module.decoder.final_layernorm._extra_state", &[0], 0);
    let backend = call("megatron.core.transformer.enums", "AttnBackend", &[int(5)]);
    let args =
        [("apply_layernorm_1p", TRUE.into()), ("attention_backend", backend), ("lr", int(1)), ("decoupled_lr", int(3))];
    source.value("args", &object("argparse", "Namespace", &args)).value("iteration", &int(8));
    let parameters: [(&str, &[usize]); 6] = [
        EMBEDDING,
        ("model.layers.0.input_layernorm.weight", &[2]),
        ("model.layers.0.mlp.experts.gate_up_proj", &[1, 2, 2]),
        ("model.layers.0.mlp.experts.down_proj", &[1, 2, 1]),
        ("model.layers.1.mlp.gate_proj.weight", &[2, 1]),
        ("model.layers.1.mlp.up_proj.weight", &[2, 1]),
    ];
    let wanted = [
        ("weights/model.embed_tokens.weight", counting(0..3)),
        ("weights/model.layers.0.input_layernorm.weight", counting(11..13)),
        ("optimizer/exp_avg/model.layers.0.input_layernorm.weight", counting(100..102)),
        ("weights/model.layers.0.mlp.experts.gate_up_proj", counting([20, 21, 30, 31])),
        ("weights/model.layers.1.mlp.up_proj.weight", counting(52..54)),
    ];
    let imported = assert_imports(&source, &model("qwen3_moe", &parameters), &wanted);
    assert_eq!(imported.step, 7);
    assert_says(&imported.notes.concat(), &["at its step 8"]);
    assert_eq!([&imported.flags["--lr"], &imported.flags["--decoupled-lr"]], [&["1"], &["3"]]);
}

#[test]
fn megatron_args_that_compute_another_model_are_refused() {
    let mut model = model("qwen3_moe", &[EMBEDDING]);
    model.config = r#"{"num_attention_heads": 2, "head_dim": 4, "rms_norm_eps": 1e-6, "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 32.0}, "num_experts_per_tok": 2, "norm_topk_prob": true}"#
        .into();
    let alike = [
        ("position_embedding_type", text("rope")),
        ("use_rope_scaling", TRUE.into()),
        ("rope_scaling_factor", float(32.0)),
        ("rotary_base", int(500_000)),
        ("layernorm_epsilon", float(1e-6)),
        ("num_experts", int(4)),
        ("moe_router_topk", int(2)),
        ("moe_router_pre_softmax", FALSE.into()),
    ];
    let import = |changes: &[(&str, Vec<u8>)]| {
        let mut source = Dcp::new();
        source.tensor("embedding.word_embeddings.weight", &[3, 1], 0);
        source.value("args", &object("argparse", "Namespace", &[&alike[..], changes].concat()));
        import_in(&source.write(), &model)
    };
    import(&[]).unwrap();
    for (name, value, message) in [
        ("layernorm_epsilon", float(1e-5), "--norm-epsilon of 0.00001, and the model 0.000001"),
        ("rotary_base", int(10_000), "--rotary-base of 10000, and the model 500000"),
        ("rotary_percent", float(0.5), "--rotary-percent of 0.5, and the model 1"),
        ("use_rope_scaling", FALSE.into(), "--rope-scaling-factor of 1, and the model 32"),
        ("rotary_interleaved", TRUE.into(), "--rotary-interleaved, which"),
        ("moe_router_topk", int(1), "--moe-router-topk of 1, and the model 2"),
        ("moe_router_pre_softmax", TRUE.into(), "norm_topk_prob is false"),
        ("moe_router_score_function", text("sigmoid"), "--moe-router-score-function sigmoid"),
    ] {
        assert_says(&import(&[(name, value)]).unwrap_err(), &[message]);
    }
}

#[test]
fn megatron_gpt2_is_ungrouped_and_transposed_across_blocks_of_the_writer() {
    // More elements than the writer's block of 16 MiB, which so ends within a row.
    let width = 180_000;
    let mut source = Dcp::new();
    source.tensor("embedding.word_embeddings.weight", &[3, 1], 0);
    source.tensor("decoder.layers.0.self_attention.linear_qkv.weight", &[24, width.into()], 0);
    let name = "transformer.h.0.attn.c_attn.weight";
    let model = model("gpt2", &[("transformer.wte.weight", &[3, 1]), (name, &[width as usize, 24])]);
    let rows = || [0, 12, 4, 16, 8, 20].into_iter().flat_map(|first| first..first + 4);
    let wanted = counting((0..width).flat_map(|column| rows().map(move |row| row * width + column)));
    assert_imports(&source, &model, &[(&format!("weights/{name}"), wanted)]);
}

#[test]
fn torchtitan_permutes_the_rows_of_llama_and_not_of_qwen() {
    let mut source = Dcp::new();
    source.tensor("tok_embeddings.weight", &[3, 1], 0).tensor("layers.0.attention.qkv_linear.wq.weight", &[8, 1], 0);
    source.tensor("layers.0.moe.experts.w1", &[2, 1, 1], 10).tensor("layers.0.moe.experts.w3", &[2, 1, 1], 20);
    source.tensor("train_state.step", &[], 40);
    let queries = "model.layers.0.self_attn.q_proj.weight";
    let parameters = [EMBEDDING, (queries, &[8, 1]), ("model.layers.0.mlp.experts.gate_up_proj", &[2, 2, 1])];
    for (family, rows) in [("llama", counting([0, 2, 1, 3, 4, 6, 5, 7])), ("qwen3_moe", counting(0..8))] {
        let experts = ("weights/model.layers.0.mlp.experts.gate_up_proj", counting([10, 20, 11, 21]));
        let imported =
            assert_imports(&source, &model(family, &parameters), &[(&format!("weights/{queries}"), rows), experts]);
        assert!(!imported.has_optimizer);
        assert_eq!(imported.step, 40);
    }
}

#[test]
fn separate_experts_are_stacked_and_a_tied_head_may_own_the_moments() {
    let mut source = Dcp::new();
    source.tensor("model._orig_mod.model.embed_tokens.weight", &[3, 1], 0).tensor(
        "ema.model.embed_tokens.weight",
        &[3, 1],
        9,
    );
    let expert = |w| format!("model.layers.0.block_sparse_moe.experts.0.{w}.weight");
    for (name, first) in [("lm_head.weight".into(), 0), (expert("w1"), 10), (expert("w3"), 20)] {
        source.tensor(&format!("model._orig_mod.{name}"), &[3, 1], first);
        add_adamw(&mut source, &name, &[3, 1]);
        source.tensor(&format!("optimizer.state.{name}.step"), &[], 2);
    }
    let wanted = [
        ("weights/model.embed_tokens.weight", counting(0..3)),
        ("optimizer/exp_avg_sq/model.embed_tokens.weight", counting(200..203)),
        ("weights/model.layers.0.mlp.experts.gate_up_proj", counting((10..13).chain(20..23))),
    ];
    let model = model("mixtral", &[EMBEDDING, ("model.layers.0.mlp.experts.gate_up_proj", &[1, 6, 1])]);
    assert_says(&assert_imports(&source, &model, &wanted).notes.concat(), &["\"ema.\""]);
}

#[test]
fn chunks_of_columns_with_strides_and_offsets_are_put_together() {
    let storage = counting(0..6);
    let left = (vec![0, 0], vec![2, 1], archive(&view(0, &[2, 1], &[3, 1]), &storage));
    let right = (vec![0, 1], vec![2, 2], archive(&view(1, &[2, 2], &[3, 1]), &storage));
    let mut source = Dcp::new();
    source.chunks(EMBEDDING.0, &[2, 3], &[right, left]);
    assert_imports(
        &source,
        &model("llama", &[(EMBEDDING.0, &[2, 3])]),
        &[("weights/model.embed_tokens.weight", storage)],
    );
}

#[test]
fn each_weight_keeps_its_count_unless_megatron_fsdp_saved_an_idle_ranks() {
    for (wrapper, wanted) in [("", 1), ("module.", 5)] {
        let mut source = Dcp::new();
        for (name, shape, step) in [(EMBEDDING.0, &[3, 1][..], 5), (NORM.0, &[2], 1)] {
            source.tensor(&format!("model.{wrapper}{name}"), shape, 0);
            source.tensor(&format!("optimizer.state.{wrapper}{name}.step"), &[], step);
            add_adamw(&mut source, &format!("{wrapper}{name}"), shape);
        }
        let folder = source.write();
        let imported = import_in(&folder, &model("llama", &[EMBEDDING, NORM])).unwrap();
        let engine = json_file(&Checkpoint::open(imported.path).unwrap(), "engine.json");
        assert_eq!(engine["updates"][NORM.0], wanted);
    }
}

#[test]
fn numbered_state_follows_the_saved_order_unless_a_shape_is_in_two_groups() {
    let norms = ["model.layers.0.post_attention_layernorm.weight", "model.layers.0.input_layernorm.weight"];
    let numbered = |groups: [&[u64]; 2]| {
        let mut source = Dcp::new();
        source.tensor(EMBEDDING.0, &[3, 1], 0).tensor(norms[0], &[2], 0).tensor(norms[1], &[2], 0);
        source.tensor("lm_head.weight", &[3, 1], 0);
        for (number, shape) in [(0, &[2][..]), (1, &[2]), (2, &[3, 1])] {
            for (field, shape) in [("exp_avg", shape), ("exp_avg_sq", shape), ("step", &[])] {
                source.tensor(&format!("optimizer.state.{number}.{field}"), shape, 10 * number);
            }
        }
        for (group, numbers) in groups.iter().enumerate() {
            source.value(&format!("optimizer.param_groups.{group}.params"), &sizes(numbers));
        }
        source
    };
    let model = model("llama", &[EMBEDDING, (norms[1], &[2]), (norms[0], &[2])]);
    let wanted = [
        ("optimizer/exp_avg/model.layers.0.post_attention_layernorm.weight", counting(0..2)),
        ("optimizer/exp_avg/model.layers.0.input_layernorm.weight", counting(10..12)),
        ("optimizer/exp_avg/model.embed_tokens.weight", counting(20..23)),
    ];
    assert_imports(&numbered([&[0, 1], &[2]]), &model, &wanted);
    assert_says(&import_in(&numbered([&[0], &[1, 2]]).write(), &model).unwrap_err(), &["get_state_dict"]);
}

fn with_one_group() -> Dcp {
    let mut source = Dcp::new();
    for (name, shape) in [(EMBEDDING.0, &[3, 1][..]), (NORM.0, &[2])] {
        source.tensor(name, shape, 0).tensor(&format!("optimizer.state.{name}.step"), &[], 5);
        add_adamw(&mut source, name, shape);
    }
    source.value("optimizer.param_groups.0.params", &tuple(&[text(EMBEDDING.0), text(NORM.0)]));
    source.value("optimizer.param_groups.0.weight_decay", &float(0.1));
    source.value("optimizer.param_groups.0.lr", &float(0.25)).value("optimizer.param_groups.0.initial_lr", &float(0.5));
    source
}

#[test]
fn decayed_norms_are_noted_and_the_rate_is_the_schedules_peak() {
    let imported = assert_imports(&with_one_group(), &model("llama", &[EMBEDDING, NORM]), &[]);
    assert_eq!(imported.notes, ["the source decays norms or biases, and flatshard does not: model.norm.weight"]);
    assert_eq!(imported.flags["--lr"], ["0.5"]);
}

#[test]
fn other_optimizers_and_stray_or_missing_state_are_refused() {
    let model = model("llama", &[EMBEDDING, NORM]);
    let error = |source: &mut Dcp| import_in(&source.write(), &model).unwrap_err();
    let momentum = "optimizer.state.model.norm.weight.momentum_buffer";
    assert_says(&error(with_one_group().tensor(momentum, &[2], 0)), &["not plain AdamW", "momentum_buffer"]);
    assert_says(
        &error(with_one_group().value("optimizer.param_groups.0.decoupled_weight_decay", FALSE)),
        &["as Adam does"],
    );
    assert_says(&error(with_one_group().tensor("optimizer.state.0.exp_avg", &[2], 0)), &["get_state_dict"]);

    let mut frozen = Dcp::new();
    add_adamw(frozen.tensor(EMBEDDING.0, &[3, 1], 0).tensor(NORM.0, &[2], 0), NORM.0, &[2]);
    assert_says(&error(&mut frozen), &["not in the optimizer's state: exp_avg of model.embed_tokens.weight"]);
}

#[test]
fn second_optimizer_does_not_replace_the_models_moments() {
    let mut source = with_one_group();
    source.tensor("value_optimizer.state.model.norm.weight.exp_avg", &[2], 900);
    let error = import_in(&source.write(), &model("llama", &[EMBEDDING, NORM])).unwrap_err();
    assert_says(&error, &["several optimizers", "value_optimizer.state.model.norm.weight.exp_avg"]);
}

#[test]
fn optimizers_of_different_weights_each_keep_their_groups() {
    let mut source = Dcp::new();
    for (optimizer, name, shape, lr) in [("a", EMBEDDING.0, &[3, 1][..], 0.5), ("b", NORM.0, &[2], 0.25)] {
        source.tensor(name, shape, 0);
        for (field, shape) in [("exp_avg", shape), ("exp_avg_sq", shape), ("step", &[])] {
            source.tensor(&format!("{optimizer}.state.{name}.{field}"), shape, 5);
        }
        source.value(&format!("{optimizer}.param_groups.0.params"), &tuple(&[text(name)]));
        source.value(&format!("{optimizer}.param_groups.0.lr"), &float(lr));
    }
    let imported = assert_imports(&source, &model("llama", &[EMBEDDING, NORM]), &[]);
    assert_eq!(imported.flags["--lr"], ["0.5"]);
    assert_says(&imported.notes.concat(), &["groups differ in --lr"]);
}

#[test]
fn diverged_weights_are_refused() {
    let mut source = Dcp::new();
    source.chunks(EMBEDDING.0, &[3, 1], &[(vec![0, 0], vec![3, 1], archive(&view(0, &[3, 1], &[0, 0]), &[f32::NAN]))]);
    assert_says(&import_in(&source.write(), &model("llama", &[EMBEDDING])).unwrap_err(), &["is not finite"]);
}
