//! Adapters in one's own loop, with their checkpoints and exports.

use std::fs;

use flatshard::models::{Backbone, Batch, Blueprint, Config, LanguageModel, ModelOptions};
use flatshard::nn::{Adapter, Graph, LinearConfig, Lora};
use flatshard::{AdamW, Device, Export, Fsdp, ModelSpec, Result, World};
use serde_json::Value;

use crate::support::{Folder, fixture};

const DATA: &str = "--data-path @tokens.npy --seq-length 8";

fn with_base() -> Folder {
    let folder = Folder::new();
    folder.copy(&fixture("llama"), "base");
    folder
}

fn config() -> Result<Config> {
    Config::from_json(&fs::read_to_string(fixture("llama/config.json")).unwrap())
}

fn build(spec: ModelSpec) -> Result<Fsdp> {
    Fsdp::builder(spec).optimizer(AdamW::new(0.01)).build(&World::alone(), &Device::cpu())
}

/// With random weights.
fn declare(lora: Option<Lora>) -> Result<(LanguageModel, Fsdp)> {
    let mut spec = ModelSpec::new();
    let options = lora.into_iter().fold(ModelOptions::new(1, 4), ModelOptions::lora);
    let blueprint = Blueprint::new(&mut spec, &config()?, &options)?;
    let fsdp = build(spec)?;
    Ok((LanguageModel::new(blueprint, &fsdp)?, fsdp))
}

fn on_base(folder: &Folder, lora: Option<Lora>) -> Result<(LanguageModel, Fsdp)> {
    let (model, mut fsdp) = declare(lora)?;
    model.load_weights(&mut fsdp, folder.path("base"))?;
    Ok((model, fsdp))
}

fn step_and_save(folder: &Folder, run: &str, (model, mut fsdp): (LanguageModel, Fsdp)) -> Result<Fsdp> {
    let mut step = fsdp.step(1)?;
    model.train(&mut step.micro_batch()?, Batch::new(4, &[1, 2, 3, 4], &[2, 3, 4, 5]))?;
    step.finish(4)?;
    fsdp.save(folder.path(run), &())?;
    fsdp.wait_for_save().map(|_| fsdp)
}

fn loss(folder: &Folder, flags: &str) -> f64 {
    folder.eval(&format!("{flags} {DATA}"))["valid_loss"].as_f64().unwrap()
}

fn assert_refused<T>(outcome: Result<T>, words: &str) {
    let error = outcome.err().expect(words).to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn checkpoints_and_exports_keep_the_scale_and_the_base_model() -> Result<()> {
    let folder = with_base();
    let lora = |alpha| Some(Lora::new(4).alpha(alpha));
    let fsdp = step_and_save(&folder, "run", on_base(&folder, lora(32.0))?)?;
    let run = folder.path("run");
    on_base(&folder, lora(32.0))?.1.load::<()>(&run)?;
    assert_refused(on_base(&folder, lora(4.0))?.1.load::<()>(&run), "have a scale of 8, and the model's 1");
    assert_refused(declare(lora(32.0))?.1.load::<()>(&run), "call `load_weights` first");
    let into_base = Export::new().merge(true).overwrite(true).base_model("owner/model");
    assert_refused(into_base.write(&fsdp, folder.path("base")), "is the base model");

    Export::new().write(&fsdp, folder.path("adapter"))?;
    let adapter = Adapter::open(folder.path("adapter"))?;
    assert_eq!((adapter.lora().scale(), adapter.base_model()), (8.0, folder.path("base").to_str()));
    let (model, mut other) = on_base(&folder, Some(Lora::new(4).alpha(32.0).targets(["q_proj"])))?;
    assert_refused(model.load_adapter(&mut other, &adapter), "`Adapter::lora`");

    Export::new().merge(true).write(&fsdp, folder.path("engine"))?;
    Export::new().merge(true).write_checkpoint(&run, folder.path("checkpoint"))?;
    folder.run("checkpoint export run command --merge");
    let adapted = loss(&folder, "--load run");
    for model in ["engine", "checkpoint", "command", "base --adapter adapter"] {
        assert!((loss(&folder, &format!("--model {model}")) - adapted).abs() < 1e-5, "{model}");
    }
    assert!((loss(&folder, "--model base") - adapted).abs() > 1e-3);
    Ok(())
}

#[test]
fn a_checkpoint_of_all_weights_is_a_base_model_and_no_step_to_resume() -> Result<()> {
    let folder = with_base();
    step_and_save(&folder, "whole", on_base(&folder, None)?)?;
    let (model, mut fsdp) = on_base(&folder, Some(Lora::new(4)))?;
    assert_refused(fsdp.load::<()>(folder.path("whole")), "`load_checkpoint_weights`");

    fsdp.load_checkpoint_weights(folder.path("whole"))?;
    let fsdp = step_and_save(&folder, "run", (model, fsdp))?;
    assert_eq!(fsdp.base_model(), folder.path("whole/step-00000001").to_str());
    assert_ne!(loss(&folder, "--load run --model base/config.json"), loss(&folder, "--model base"));
    Ok(())
}

#[test]
fn a_new_head_must_be_among_the_modules_to_save() -> Result<()> {
    let open = |lora: Lora| {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &ModelOptions::new(1, 4).lora(lora));
        let backbone = Backbone::new(&mut graph, &config()?)?;
        let score = graph.linear(backbone.last_hidden_state(), &LinearConfig::new("score", config()?.hidden_size(), 1));
        graph.output(score);
        graph.finish()?;
        backbone.load_weights(&mut build(spec)?, fixture("llama"))
    };
    assert_refused(open(Lora::new(4)), "has no score.weight, which LoRA would leave random");
    open(Lora::new(4).modules_to_save(["score"]))
}

#[test]
fn new_tokens_need_their_modules_to_save_and_a_config_of_their_own() -> Result<()> {
    let mut grown: Value = fs::read_to_string(fixture("llama/config.json")).unwrap().parse().unwrap();
    grown["vocab_size"] = (config()?.vocab_size() + 2).into();
    let open = |lora: Lora| {
        let mut spec = ModelSpec::new();
        let options = ModelOptions::new(1, 4).lora(lora).allow_new_tokens(true);
        let blueprint = Blueprint::new(&mut spec, &Config::from_json(&grown.to_string())?, &options)?;
        let mut fsdp = build(spec)?;
        LanguageModel::new(blueprint, &fsdp)?.load_weights(&mut fsdp, fixture("llama")).map(|()| fsdp)
    };
    assert_refused(open(Lora::new(4)), "lacks the new tokens");

    let folder = Folder::new();
    let fsdp = open(Lora::new(4).modules_to_save(["embed_tokens", "lm_head"]))?;
    let merge = Export::new().merge(true);
    assert_refused(merge.write(&fsdp, folder.path("merged")), "`Export::pretrained`");
    merge.file("config.json", grown.to_string()).write(&fsdp, folder.path("merged"))?;
    assert!(loss(&folder, "--model merged").is_finite());
    Ok(())
}
