//! A PyTorch distributed checkpoint becomes a run's folder. `docs/importing.md` says which ones.
//!
//! `source` sorts its items. A layout (`transformers`, `torchtitan` or `megatron`) has a `recipe` for each
//! parameter, which serves for the weight and both moments. `plan` checks that all fits before anything is written.

mod megatron;
mod megatron_args;
mod numbered;
mod optimizer;
mod plan;
mod recipe;
mod source;
mod torchtitan;
mod transformers;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use self::optimizer::Optimizer;
use self::source::{Kind, MOMENTS, Source};
use crate::dtype::DType;
use crate::error::{Result, failure};
use crate::hf::CONFIG;
use crate::shard::StreamedTensor;
use crate::torch::Dcp;
use crate::{ENGINE_FILE, OPTIMIZER, STATE_FILE, WEIGHTS, new_run};

/// The model that a PyTorch checkpoint is of.
#[derive(Clone, Debug, Default)]
pub struct ImportModel {
    /// What `state.json` calls it.
    pub name: String,
    /// The text of its `config.json`.
    pub config: String,
    /// Files to attach, by name. If `config.json` is not among them, `config` is attached as that.
    pub files: Vec<(String, Vec<u8>)>,
    /// The names and shapes of its parameters, as a checkpoint holds them. A tied weight appears once.
    pub parameters: Vec<(String, Vec<usize>)>,
}

/// A finished import.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Imported {
    /// The new checkpoint's own folder.
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
    /// Whose names the source has: `Transformers`, `torchtitan` or `Megatron`.
    pub layout: &'static str,
    /// The optimizer's own count. Without an optimizer, it is the step that the source names, or else 0.
    pub step: u64,
    /// How many samples the source says that it has consumed.
    pub samples: Option<u64>,
    /// Whether Megatron's training script wrote the source.
    pub megatron: bool,
    /// Whether AdamW's moments came along, and not only the weights.
    pub has_optimizer: bool,
    /// The source's settings, as flags of `flatshard train` with their values.
    pub flags: BTreeMap<String, Vec<String>>,
    /// Where training will differ from the source's, in sentences for the user.
    pub notes: Vec<String>,
}

/// Makes the run's folder `out` from the `torch.distributed.checkpoint` at `source`, a few megabytes at a time.
///
/// A weight or a moment that is missing, left over or of another shape is an error. So is an `out` with a run.
pub fn import(source: &Path, out: &Path, model: &ImportModel) -> Result<Imported> {
    new_run::check_unused(out)?;
    let dcp = Dcp::open(source)?;
    let source = Source::sort(&dcp, model)?;
    optimizer::check_states(&source)?;
    let mut notes = source.notes.clone();
    let recipes = plan::recipes(&source, model, &mut notes)?;
    let optimizer = Optimizer::read(&source, model, &recipes, &mut notes)?;

    let mut kinds = vec![(Kind::Weight, WEIGHTS.to_owned())];
    if source.has_optimizer() {
        kinds.extend(MOMENTS.map(|moment| (Kind::Moment(moment), format!("{OPTIMIZER}{moment}/"))));
    }
    let mut tensors = Vec::new();
    for (kind, prefix) in kinds {
        for ((name, shape), recipe) in model.parameters.iter().zip(&recipes) {
            let source = &source;
            let fill = move |start, bytes: &mut [u8]| {
                let values = bytemuck::cast_slice_mut(bytes);
                recipe.read(source, kind, start, values)?;
                if values.iter().fold(true, |all, value| all & value.is_finite()) {
                    return Ok(());
                }
                Err(failure(format_args!("the source's {kind} of {name} is not finite; import an earlier checkpoint")))
            };
            let shape = shape.iter().map(|&side| side as u64).collect();
            let name = format!("{prefix}{name}");
            tensors.push(StreamedTensor { name, dtype: DType::F32, shape, fill: Box::new(fill) });
        }
    }

    let Optimizer { step, updates, flags } = optimizer;
    let samples = source.args["consumed_train_samples"].as_u64();
    let megatron = samples.is_some();
    let has_optimizer = source.has_optimizer();
    let state = json!({"imported": {
        "model": model.name, "step": step, "samples": samples, "megatron": megatron, "has_optimizer": has_optimizer,
        "flags": flags,
    }});
    let engine = json!({
        "updates": updates, "optimizer_states": MOMENTS, "learning_rate": null, "loss_scale": null, "good_steps": 0,
        "skipped_in_a_row": 0,
    });
    let mut files = BTreeMap::from([(CONFIG.to_owned(), model.config.clone().into_bytes())]);
    files.extend(model.files.iter().cloned());
    files.insert(STATE_FILE.into(), state.to_string().into_bytes());
    files.insert(ENGINE_FILE.into(), engine.to_string().into_bytes());
    let saved = new_run::write(out, step, &tensors, &files)?;
    let layout = source.layout.name();
    Ok(Imported { path: saved.path, bytes: saved.bytes, layout, step, samples, megatron, has_optimizer, flags, notes })
}

/// The first few of many things, on one line.
fn some_of(things: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 12;
    let mut things = things.into_iter();
    let shown: Vec<String> = things.by_ref().take(SHOWN).map(|thing| thing.to_string()).collect();
    match things.count() {
        0 => shown.join(", "),
        more => format!("{}, and {more} more", shown.join(", ")),
    }
}
