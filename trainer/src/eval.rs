//! `flatshard eval`: the loss of some weights on some data, with no update.

use std::fs;
use std::io::Write;
use std::path::Path;

use flatshard_base::IoContext;
use flatshard_collectives::World;
use flatshard_collectives::internal::WorldAgreement;
use flatshard_data::progress::counted;
use flatshard_data::{files, progress};
use flatshard_kernels::{Result, printable};
use flatshard_models::LanguageModel;
use indicatif::{HumanCount, ProgressBar};
use serde_json::{Value, json};

use crate::objective::{self, Halt, Policy};
use crate::rank_device::RankDevice;
use crate::run::EvalSetup;
use crate::settings::{ObjectiveKind, Settings};
use crate::signals::{self, ExitOnSignal};
use crate::validation::{Losses, SourceLoss};
use crate::{logs, metrics};

/// Evaluates as this rank of `world`. The first rank prints the result, as a line of JSON if `as_json`.
pub fn evaluate(settings: &Settings, as_json: bool, world: &World) -> Result<()> {
    let _exit_on_signal = ExitOnSignal::start(world)?;
    let or_signal = |error| signals::caught().map_or(error, |signal| world.stop(signal));
    let metrics = if world.rank() == 0 { settings.logging.metrics.as_deref() } else { None };
    if let Some(path) = metrics {
        logs::check_replaceable(path, "metrics", metrics::METRICS_START)?;
    }
    let eval_setup = EvalSetup::new(settings, world).map_err(or_signal)?;
    let losses = measure(&eval_setup, world).map_err(or_signal)?;
    if world.rank() > 0 {
        return Ok(());
    }

    let mut line = json!({ "step": eval_setup.step });
    losses.add_to(&mut line);
    let objective = eval_setup.job.objective();
    if objective == ObjectiveKind::Sft {
        line["counted_tokens"] = json!(losses.sources.iter().map(|source| source.tokens).sum::<u64>());
    }
    let text = if as_json { line.to_string() } else { as_text(&losses, objective) };
    // A reader that has gone is no failure of the evaluation.
    let _ = writeln!(std::io::stdout(), "{}", printable(text));
    metrics.map_or(Ok(()), |path| append(path, &line))
}

fn measure(setup: &EvalSetup, world: &World) -> Result<Losses> {
    let EvalSetup { job: asked, weights, validation, .. } = setup;
    let rank_device = RankDevice::open(asked, world)?;
    let job = &rank_device.choose(asked)?;
    rank_device.announce_choice(asked, job)?;
    let (spec, blueprint) = job.declare()?;
    world.agree("the data to evaluate", &[("the number of samples".to_owned(), validation.samples().to_string())])?;
    let mut fsdp = job.engine(spec).build(&job.settings.engine.world(world)?, &rank_device.device)?;
    let model = LanguageModel::new(blueprint, &fsdp)?;
    weights.load(&model, &mut fsdp)?;
    let mut objective = objective::new(job, &setup.files, &fsdp, world, setup.reference_seed)?;
    objective.load_reference(&weights.reference)?;
    let mut origin = match (&weights.checkpoint, &weights.model) {
        (Some(path), _) => path.display().to_string(),
        (None, Some(_)) => job.settings.model.model.clone().unwrap_or_default(),
        (None, None) => "random weights".to_owned(),
    };
    if let Some(folder) = &job.settings.lora.adapter {
        origin = format!("{origin} with the adapters of {}", folder.display());
    }
    let precision = job.precision();
    tracing::info!("evaluating {origin} on {}, in {precision}", counted(validation.samples(), job.objective().unit()));
    if job.objective() == ObjectiveKind::Dpo && weights.checkpoint.is_none() && weights.adapter.is_none() {
        tracing::info!(
            "this model is its own reference, so all margins are 0; --load measures a run against its start"
        );
    }
    if job.settings.engine.pretend_world.is_some() {
        tracing::info!("simulation: only rank 0 runs, and the losses mean nothing");
    }

    let bar =
        if world.rank() == 0 { progress::count("evaluating", validation.samples()) } else { ProgressBar::hidden() };
    let losses = validation.run(job.share(world.rank()), |data| {
        let sums = objective.evaluate(Policy { fsdp: &mut fsdp, model: &model, job }, &data?)?;
        bar.inc(job.global_batch_size() as u64);
        Ok(sums)
    })?;
    losses.map_err(|Halt(error)| error)
}

fn as_text(losses: &Losses, objective: ObjectiveKind) -> String {
    let measures = |loss, score| losses.measures(loss, score).join(" | ");
    let line = |source: &SourceLoss| {
        let is_part = source.samples < source.all_samples;
        let part = if is_part { format!("{} of ", HumanCount(source.samples)) } else { String::new() };
        let samples = counted(source.all_samples.max(source.samples), objective.unit());
        let count = match objective {
            ObjectiveKind::Sft => format!("{} in ", counted(source.tokens, "token")),
            ObjectiveKind::Dpo => String::new(),
            ObjectiveKind::Grpo => format!("{} of ", counted(source.tokens, "sample")),
        };
        format!("{} | {count}{part}{samples}", measures(source.loss, source.score))
    };
    match &losses.sources[..] {
        [only] => line(only),
        sources => {
            let each = sources.iter().map(|source| format!("\n{} | {}", line(source), source.name));
            format!("{} | the blend{}", measures(losses.loss, losses.score), String::from_iter(each))
        }
    }
}

/// A run's settings may name its own metrics, which hold its steps and nothing else.
fn append(path: &Path, line: &Value) -> Result<()> {
    let earlier = logs::filled_file(path).map(|path| fs::read_to_string(&path).to("read", &path)).transpose()?;
    if earlier.is_some_and(|text| text.contains("\"grad_norm\"")) {
        tracing::info!("{} holds the steps of a run, so it is left as it is", path.display());
        return Ok(());
    }
    files::create_parent(path)?;
    let mut file = fs::File::options().create(true).append(true).open(path).to("write", path)?;
    logs::append_whole(&mut file, format!("{line}\n").as_bytes()).to("write", path)
}
