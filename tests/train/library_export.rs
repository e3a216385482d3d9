//! A loop on the library's parts against `train`, and its exports against the command's.

use std::collections::BTreeMap;

use flatshard::data::DataLoader;
use flatshard::models::{Blueprint, Config, LanguageModel};
use flatshard::pretrained::Pretrained;
use flatshard::{AdamW, Checkpoint, DType, Device, Export, Fsdp, Init, LrSchedule, ModelSpec, Options, Result, World};
use flatshard_checkpoints::hf::Weights;
use serde_json::{Value, json};

use crate::support::{Folder, fixture};

/// The files of a folder, by their own names.
fn files(folder: &Folder, name: &str) -> BTreeMap<String, Vec<u8>> {
    folder.contents(name).into_iter().map(|(path, bytes)| (path[name.len() + 1..].to_owned(), bytes)).collect()
}

fn tensors(folder: &Folder, name: &str) -> BTreeMap<String, Vec<f32>> {
    let weights = Weights::open(folder.path(name)).unwrap();
    let read = weights.tensors().iter().map(|tensor| {
        let mut values = vec![0.0; tensor.elements()];
        weights.read_f32(&tensor.name, 0, &mut values).unwrap();
        (tensor.name.clone(), values)
    });
    read.collect()
}

#[test]
fn own_loop_exports_the_bytes_that_the_command_trains_and_exports() {
    let folder = Folder::new();
    folder.copy(&fixture("../../../docs/tutorial/chats.jsonl"), "chats.jsonl");
    let data = "--data-path chats.jsonl --seq-length 140 --global-batch-size 5 --micro-batch-size 2";
    let rate = "--lr 1e-3 --min-lr 1e-4 --lr-warmup-iters 1 --lr-decay-style cosine";
    folder
        .run(&format!("train --model @../chat-model {data} {rate} --deterministic-mode --nproc-per-node 1 --save run"));
    folder.run("checkpoint export run command --max-shard-size 100kB");

    let results = World::run_threads(3, |world| {
        let device = Device::cpu();
        let mut pretrained = Pretrained::open(fixture("../chat-model"), world)?;
        let builder = DataLoader::builder([folder.path("chats.jsonl")], 5).pretrained(&pretrained);
        let builder = builder.seq_length(140).micro_batch_size(2).deterministic(true);
        let mut loader = builder.cache_path(folder.path("cache")).build(world, &device)?;
        let mut spec = ModelSpec::new();
        let blueprint =
            Blueprint::new(&mut spec, &Config::from_json(pretrained.config_json()?)?, &loader.model_options())?;
        let optimizer = AdamW::new(1e-3).betas(0.9, 0.95).weight_decay(0.1);
        let options = Options::new().deterministic(true);
        let mut fsdp = Fsdp::builder(spec).options(options).optimizer(optimizer).build(world, &device)?;
        let model = LanguageModel::new(blueprint, &fsdp)?;
        model.load_weights(&mut fsdp, pretrained.weights_folder(world)?)?;

        let schedule = LrSchedule::cosine(1e-3, loader.steps_left()).min_lr(1e-4).warmup_iters(1);
        while let Some(data) = loader.next_step()? {
            fsdp.set_learning_rate(schedule.rate(fsdp.steps())?);
            let mut step = fsdp.step(data.micro_batches().len())?;
            for micro_batch in data.micro_batches() {
                model.train(&mut step.micro_batch()?, micro_batch.batch())?;
            }
            step.finish(data.counted_tokens())?;
        }
        fsdp.save(folder.path("own run"), &loader.position())?;
        fsdp.wait_for_save()?;
        loader.update_configs(&mut pretrained)?;
        let export = Export::new().pretrained(&pretrained).max_shard_size(100_000);
        export.write(&fsdp, folder.path("engine")).map(|()| export)
    });
    let export = results.into_iter().map(Result::unwrap).next_back().unwrap();
    export.write_checkpoint(folder.path("own run"), folder.path("checkpoint")).unwrap();

    let want = files(&folder, "command");
    assert!(want.contains_key("model.safetensors.index.json") && want.contains_key("tokenizer.json"));
    for name in ["engine", "checkpoint"] {
        let got = files(&folder, name);
        let differing = Vec::from_iter(want.keys().chain(got.keys()).filter(|file| got.get(*file) != want.get(*file)));
        assert!(differing.is_empty(), "{name}: {differing:?}");
    }
}

/// After one step, in which `body.weight` has the gradient 0, 1, 2, … and `head.weight` is frozen at 2.
fn own_model(world: &World) -> Result<Fsdp> {
    let device = Device::cpu();
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let body = spec.param(unit, "body.weight", [20, 30], Init::normal(1.0));
    let head = spec.param(unit, "head.weight", [1, 30], Init::constant(2.0));
    spec.freeze(head);
    let builder = Fsdp::builder(spec).options(Options::new().clip_grad(0.0));
    let mut fsdp = builder.optimizer(AdamW::new(0.1).betas(0.5, 0.5)).build(world, &device)?;
    let gradient = device.tensor(&Vec::from_iter((0..600).map(|index| index as f32)), 20, 30)?;
    let mut step = fsdp.step(1)?;
    step.micro_batch()?.backward(unit, |unit| unit.main_grad(body)?.accumulate(gradient.view()))?;
    step.finish(1)?;
    Ok(fsdp)
}

#[test]
fn a_state_is_read_and_exported_in_place_of_the_weights_that_have_it() {
    let folder = Folder::new();
    let results = World::run_threads(3, |world| {
        let mut fsdp = own_model(world)?;
        fsdp.save(folder.path("run"), &7)?;
        fsdp.wait_for_save()?;
        Export::new().state("exp_avg").write(&fsdp, folder.path("engine"))?;
        fsdp.read_param(fsdp.spec().params().next().unwrap().id())
    });
    let weights = results.into_iter().map(Result::unwrap).next_back().unwrap();
    Export::new().state("exp_avg").write_checkpoint(folder.path("run"), folder.path("checkpoint")).unwrap();
    folder.run("checkpoint export run command --state exp_avg");
    let mean = Vec::from_iter((0..600).map(|index| index as f32 / 2.0));
    let want = BTreeMap::from([("body.weight".to_owned(), mean.clone()), ("head.weight".to_owned(), vec![2.0; 30])]);
    for name in ["engine", "checkpoint", "command"] {
        assert_eq!(tensors(&folder, name), want, "{name}");
        assert_eq!(Vec::from_iter(files(&folder, name).into_keys()), ["model.safetensors"]);
    }
    assert!(folder.refusal("checkpoint export run out --state ema").contains("only exp_avg, exp_avg_sq"));

    let checkpoint = Checkpoint::open(folder.path("run")).unwrap();
    let listed = Vec::from_iter(checkpoint.params().map(|param| (param.name(), param.shape().to_vec())));
    assert_eq!(listed, [("body.weight", vec![20, 30]), ("head.weight", vec![1, 30])]);
    assert_eq!(checkpoint.param("body.weight").unwrap().read().unwrap(), weights);
    let state = checkpoint.optimizer_state("body.weight", "exp_avg").unwrap();
    assert_eq!(state.read_range(150..450).unwrap(), mean[150..450]);
    assert!(state.read_range(0..601).unwrap_err().to_string().contains("has 600 elements"));
    assert!(checkpoint.optimizer_state("head.weight", "exp_avg").unwrap_err().to_string().contains("frozen"));
}

#[test]
fn a_frozen_weight_is_exported_as_it_was_loaded_and_not_as_bf16_rounds_it() {
    let folder = Folder::new();
    let values = Vec::from_iter((0..900).map(|index| 1.0 + index as f32 * 1e-4));
    let results = World::run_threads(3, |world| {
        let mut spec = ModelSpec::new();
        let unit = spec.unit("unit");
        let weight = spec.param(unit, "weight", [30, 30], Init::constant(0.0));
        spec.freeze(weight);
        spec.param(unit, "trained", [1], Init::constant(0.0));
        let options = Options::new().precision(flatshard::Precision::Bf16);
        let mut fsdp = Fsdp::builder(spec).options(options).optimizer(AdamW::new(0.1)).build(world, &Device::cpu())?;
        fsdp.write_param(weight, &values)?;
        assert_ne!(fsdp.read_param(weight)?, values);
        Export::new().write(&fsdp, folder.path("out"))
    });
    assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
    assert_eq!(tensors(&folder, "out")["weight"], values);
}

#[test]
fn a_head_that_transformers_would_not_load_is_refused_and_one_that_it_would_loads_back() -> Result<()> {
    use flatshard::models::{Backbone, ModelOptions};
    use flatshard::nn::{Graph, LinearConfig};

    let folder = Folder::new();
    let world = &World::alone();
    let pretrained = Pretrained::open(fixture("mistral"), world)?;
    let config = Config::from_json(pretrained.config_json()?)?;
    let with_head = |head: LinearConfig| {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &ModelOptions::new(1, 4));
        let backbone = Backbone::new(&mut graph, &config)?;
        let scores = graph.linear(backbone.last_hidden_state(), &head);
        graph.output(scores);
        graph.finish()?;
        Result::Ok((Fsdp::builder(spec).build(world, &Device::cpu())?, backbone))
    };
    let head = |name, labels| LinearConfig::new(name, config.hidden_size(), labels).bias(false);
    let plain = || Export::new().pretrained(&pretrained);
    let classifier = || plain().config("architectures", [config.architecture_for("SequenceClassification")]);
    for (head, export, want) in [
        (head("score", 3).bias(true), classifier(), "no bias"),
        (head("classifier", 3), classifier(), "call the layer `score`"),
        (head("score", 3), classifier().config("id2label", BTreeMap::from([(0, "one")])), "names 1 labels"),
        (head("score", 3), plain(), "no lm_head.weight"),
    ] {
        let error = export.write(&with_head(head)?.0, folder.path("out")).unwrap_err().to_string();
        assert!(error.contains(want), "{error}");
    }

    let score = |fsdp: &Fsdp| fsdp.spec().params().last().unwrap().id();
    let (mut fsdp, _) = with_head(head("score", 3))?;
    fsdp.write_param(score(&fsdp), &vec![0.5; 3 * config.hidden_size()])?;
    classifier().write(&fsdp, folder.path("out"))?;
    let written: Value = serde_json::from_slice(&files(&folder, "out")["config.json"]).unwrap();
    assert_eq!(written["id2label"], json!({ "0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2" }));

    let (mut same, backbone) = with_head(head("score", 3))?;
    backbone.load_weights(&mut same, folder.path("out"))?;
    assert_eq!(same.read_param(score(&same))?, fsdp.read_param(score(&fsdp))?);
    for other in [head("score", 2), head("value", 3)] {
        let (mut fsdp, backbone) = with_head(other)?;
        let first = fsdp.read_param(score(&fsdp))?;
        let error = backbone.load_weights(&mut fsdp, folder.path("out")).unwrap_err().to_string();
        assert!(error.contains("load_weights_except"), "{error}");
        backbone.load_weights_except(&mut fsdp, folder.path("out"), &["score"])?;
        assert_eq!(fsdp.read_param(score(&fsdp))?, first);
    }
    Ok(())
}

#[test]
fn names_and_config_change_as_asked() {
    let folder = Folder::new();
    let world = &World::alone();
    Export::new()
        .pretrained(&Pretrained::open(fixture("llama"), world).unwrap())
        .filter(|name| name != "body.weight")
        .rename(|name| name.replace("head", "score"))
        .config("architectures", ["LlamaForSequenceClassification"])
        .config("id2label", BTreeMap::from([(0, "reward")]))
        .remove_config("use_cache")
        .file("README.md", "Hello")
        .dtype(DType::BF16)
        .write(&own_model(world).unwrap(), folder.path("out"))
        .unwrap();
    assert_eq!(tensors(&folder, "out"), BTreeMap::from([("score.weight".to_owned(), vec![2.0; 30])]));
    let files = files(&folder, "out");
    assert_eq!(Vec::from_iter(files.keys()), ["README.md", "config.json", "model.safetensors"]);
    let config: Value = serde_json::from_slice(&files["config.json"]).unwrap();
    let got = ["architectures", "id2label", "use_cache", "dtype", "hidden_size"].map(|key| config[key].clone());
    assert_eq!(json!(got), json!([["LlamaForSequenceClassification"], { "0": "reward" }, null, "bfloat16", 48]));
}

#[test]
fn a_failed_export_gives_all_ranks_its_cause_and_leaves_the_engine_whole() {
    let folder = Folder::new();
    folder.write("taken/model.safetensors", "another model");
    let results = World::run_threads(3, |world| {
        let mut fsdp = own_model(world)?;
        let head = fsdp.spec().params().last().unwrap().id();
        fsdp.write_param(head, &[1e6; 30])?;
        let cases = [
            (Export::new(), "taken", "pass true to `Export::overwrite`"),
            (Export::new().state("ema"), "out", "has no \"ema\""),
            (Export::new().dtype(DType::F16), "out", "head.weight holds 1000000"),
            (Export::new().filter(|_| false), "out", "no parameter"),
            (Export::new().rename(|_| "x".into()), "out", "give each its own name"),
            (Export::new().file("../x", ""), "out", "no plain file name"),
            (Export::new().file("model.safetensors", ""), "out", "taken by the weights"),
            (Export::new().file("config.json", "[]"), "out", "config.json: "),
        ];
        for (export, out, want) in cases {
            let error = export.write(&fsdp, folder.path(out)).unwrap_err().to_string();
            assert!(error.contains(want) && !folder.path("out").exists(), "{error}");
            world.barrier("the next case")?;
        }
        Export::new().write(&fsdp, folder.path("out"))
    });
    assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
    assert_eq!(tensors(&folder, "out")["head.weight"], [1e6; 30]);
}
