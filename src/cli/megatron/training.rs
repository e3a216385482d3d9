//! Megatron's training flags that have another name or default here.

use std::path::{Path, PathBuf};

use flatshard_data::blend_weights;

use super::line::{Flag, Line};

/// Those of [`rewrite`] that no command takes.
pub(super) const FLAGS: &str = "
    fp8-format fp8-output-proj exp-avg-dtype exp-avg-sq-dtype optimizer-cpu-offload cpu-offloading-num-layers
    distributed-timeout-minutes";

/// For a command that describes its model in Megatron's flags.
pub(super) fn add_defaults(line: &mut Line, command: &str) {
    line.set("defaults-of", "megatron");
    // A checkpoint has the flags that a new run must give. Scripts name `--load` from their first start on.
    let has_checkpoint = |folder: String| flatshard_checkpoints::find(Path::new(&folder)).is_ok();
    let may_resume = command == "import" || line.text("load").is_some_and(has_checkpoint);
    if !["bf16", "fp16", "fp8-format"].into_iter().any(|name| line.has(name)) {
        line.set_default("precision", "fp32");
    }
    let has_batch_size = line.has("global-batch-size") || line.has("step-batch-size-schedule");
    if !may_resume && !has_batch_size {
        line.refuse(
            "global-batch-size",
            "Megatron's default follows its mesh; give --micro-batch-size times its data-parallel size",
        );
    }
    for name in ["seq-length", "lr"].into_iter().filter(|_| command == "train" && !may_resume) {
        if !line.has(name) {
            line.refuse(name, "Megatron has no default for it");
        }
    }

    let data = line.get("data-path").or(line.get("train-data-path"));
    match data.map(is_all_indexed) {
        Some(true) if !line.has("no-shuffle") => line.set_default("sample-order", "megatron"),
        Some(false) if command == "train" => {
            line.notes
                .push("the data is not all .bin and .idx files, so the order of samples is flatshard's own".into());
        }
        _ => {}
    }
    if line.has("eod-mask-loss") && !line.has("calculate-per-token-loss") {
        line.notes.push("the loss is the mean over a step's tokens, as with --calculate-per-token-loss".into());
    }
}

/// Whether each path of the flag is a dataset of `.bin` and `.idx` files.
fn is_all_indexed(flag: &Flag) -> bool {
    let words = Vec::from_iter(flag.values().map(PathBuf::from));
    match blend_weights(&words) {
        Some(_) => words.chunks(2).all(|pair| is_indexed(&pair[1])),
        None => words.iter().all(|word| is_indexed(word)),
    }
}

fn is_indexed(word: &Path) -> bool {
    let is_half = word.extension().is_some_and(|ending| ending == "bin" || ending == "idx");
    let prefix = if is_half { word.with_extension("") } else { word.to_owned() };
    Path::new(&[prefix.as_os_str(), ".idx".as_ref()].join("".as_ref())).is_file()
}

/// `is_megatron` if the command describes its model in Megatron's flags.
pub(super) fn rewrite(line: &mut Line, is_megatron: bool) {
    rewrite_precision(line);
    let mut offloaded = Vec::new();
    if line.take_switch("optimizer-cpu-offload") {
        offloaded.push("optimizer");
    }
    if line.take("cpu-offloading-num-layers").is_some_and(|layers| layers != "0") {
        offloaded.push("activations");
    }
    if !offloaded.is_empty() {
        line.set_default("offload", offloaded.join(","));
    }
    if let Some(minutes) = line.take_number::<f64>("distributed-timeout-minutes") {
        line.set_default("timeout", 60.0 * minutes);
    }
    if line.text("recompute-granularity").as_deref() == Some("selective") {
        line.ignore("recompute-granularity");
    }
    if !is_megatron {
        return;
    }

    // Scripts put quotes in it that no shell removes, and Megatron reads only its numbers.
    if let Some(split) = line.text("split") {
        line.set("split", split.replace(['\'', '"'], ""));
    }
    let held_out = line.text("split").and_then(|split| split.split([',', '/']).nth(1)?.trim().parse::<f64>().ok());
    // Megatron needs an interval even where nothing is held out.
    if held_out.unwrap_or(0.0) == 0.0
        && !line.has("valid-data-path")
        && (line.has("split") || line.has("train-data-path"))
    {
        line.ignore("eval-interval");
    }
    // Megatron-FSDP needs the first; the second scales a mean there, and a sum here.
    line.ignore("no-gradient-accumulation-fusion");
    line.ignore("initial-loss-scale");
    if line.text("optimizer").is_some_and(|name| !["adam", "sgd"].contains(&name.as_str())) {
        line.take("optimizer");
        line.refuse(
            "optimizer",
            "only adam and sgd are Megatron's here; for PyTorch's muon, describe the model with --model config.json",
        );
    }
}

fn rewrite_precision(line: &mut Line) {
    let has_fp8_head = line.take_switch("fp8-output-proj");
    if line.take("fp8-format").is_some() {
        line.take("bf16");
        if line.take_switch("fp16") {
            line.refuse("fp8-format", "flatshard's FP8 goes with bf16, not with --fp16");
        }
        line.set_default("precision", "fp8");
        if has_fp8_head {
            line.set("fp8-head", true);
        }
        line.notes.push("FP8 follows flatshard's recipe, which rounds in other ways than Transformer Engine's".into());
    }
    let [first, second] = ["exp-avg-dtype", "exp-avg-sq-dtype"].map(|name| line.take(name));
    match [&first, &second].map(|dtype| dtype.as_deref().unwrap_or("fp32")) {
        ["fp32", "fp32"] => {}
        ["bf16", "bf16"] => line.set_default("optimizer-state-dtype", "bf16"),
        _ => line.refuse("exp-avg-dtype", "it and --exp-avg-sq-dtype must both be fp32, or both bf16"),
    }
}
