//! What a user sees of a run: a line a step or a progress bar, and the metrics file.

mod metrics_file;
mod tensorboard;

use std::io::{IsTerminal, Write};
use std::time::Duration;

use flatshard_fsdp::Precision;
use flatshard_kernels::{Device, Result};
use flatshard_models::Blueprint;
use indicatif::{FormattedDuration, HumanBytes, HumanCount, ProgressBar};
use serde_json::json;

use self::metrics_file::MetricsFile;
use self::tensorboard::Events;
use crate::data::Data;
use crate::{Course, Job, Position, progress};

/// Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first entry that a GPU's name holds counts.
const PEAK_TFLOPS: [(&str, f64); 7] = [
    ("H100 PCIe", 756.0),
    ("H100 NVL", 835.5),
    ("H200 NVL", 835.5),
    ("H100", 989.4),
    ("H200", 989.4),
    ("A100", 312.0),
    ("L40S", 362.0),
];

/// What one step did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepMetrics {
    pub step: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub lr: f64,
    pub tokens_per_s: f64,
    pub peak_memory_bytes: usize,
    pub counted_tokens: u64,
    pub samples: u64,
    pub loss_scale: f64,
    pub skipped: bool,
    pub valid_loss: Option<f64>,
}

/// Says what is about to run.
pub(crate) fn announce(job: &Job, origin: &str, model: &Blueprint, data: &Data, course: &Course, device: &Device) {
    let (all, trained) = (model.parameter_count(), model.trained_parameter_count());
    let frozen = if trained < all { format!(", {} of them frozen", HumanCount(all - trained)) } else { String::new() };
    tracing::info!("model: {origin} ({}), {} parameters{frozen}", job.config.model_type(), HumanCount(all));

    let (length, samples, batch) = (job.seq_length(), data.train.samples(), job.global_batch_size());
    let steps = format!("{} steps of {batch} samples of {length} tokens", HumanCount(course.train_iters));
    if job.settings.data.mock_data {
        tracing::info!("data: {steps}, all random");
    } else {
        let epochs = course.train_iters as f64 * batch as f64 / samples as f64;
        let held_out =
            data.validation.as_ref().map(|data| format!(", and {} for validation", HumanCount(data.samples())));
        tracing::info!(
            "data: {steps}: {epochs:.2} epochs of {} samples{}",
            HumanCount(samples),
            held_out.unwrap_or_default()
        );
    }
    if length > job.config.max_positions() {
        tracing::info!(
            "--seq-length is above the {} positions that the model was made for",
            job.config.max_positions()
        );
    }

    let (engine, name) = (&job.settings.engine, device.context().map_or("CPU", |gpu| gpu.name()));
    let (precision, strategy) = (engine.precision(job.on_gpu), engine.data_parallel_sharding_strategy);
    tracing::info!("ranks: {} x {name}, {precision}, {strategy}", job.ranks);
    if engine.pretend_world.is_some() {
        let link = engine.pretend_link.map_or("no limit".to_owned(), |speed| format!("{speed} GB/s"));
        tracing::info!("simulation: only rank 0 runs, on a link with {link}; the losses mean nothing");
    }
}

/// A step's metrics as plain numbers. JSON has null for one that is not finite.
fn scalars(json: &serde_json::Value) -> impl Iterator<Item = (&str, f64)> {
    let fields = json.as_object().into_iter().flatten().filter(|(key, _)| *key != "step");
    fields.map(|(key, value)| (key.as_str(), value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NAN)))
}

/// Reports steps. It does nothing on any rank but the first.
pub(crate) struct Watch {
    is_first_rank: bool,
    device: Device,
    file: Option<MetricsFile>,
    events: Option<Events>,
    bar: ProgressBar,
    log_interval: u64,
    last_step: u64,
    scales_loss: bool,
    simulated: bool,
    /// MFU for each token a second.
    mfu_factor: Option<f64>,
    step_tokens: f64,
    steps_seen: u64,
    /// Seconds a step, averaged over the latest ones.
    pace: f64,
    /// What the driver counts as used on this rank's GPU.
    gpu_bytes: Option<usize>,
}

impl Watch {
    pub fn new(job: &Job, course: &Course, position: Position, device: &Device, rank: usize) -> Result<Self> {
        let (settings, precision) = (&job.settings.watch, job.settings.engine.precision(job.on_gpu));
        let known_peak = device
            .context()
            .filter(|_| precision != Precision::Fp32)
            .and_then(|gpu| PEAK_TFLOPS.iter().find(|(name, _)| gpu.name().contains(name)).map(|&(_, peak)| peak));
        let flops = job.config.training_flops_per_token(job.seq_length());
        let has_bar = rank == 0 && std::io::stdout().is_terminal() && std::io::stderr().is_terminal();
        let path = settings.metrics.as_ref().filter(|_| rank == 0);
        let events = settings.tensorboard_dir.as_ref().filter(|_| rank == 0);
        Ok(Self {
            is_first_rank: rank == 0,
            device: device.clone(),
            file: path.map(|path| MetricsFile::open(path, position.step)).transpose()?,
            events: events.map(|folder| Events::create(folder, position.step + 1)).transpose()?,
            bar: if has_bar { progress::steps(course.train_iters) } else { ProgressBar::hidden() },
            log_interval: settings.log_interval.unwrap_or(if has_bar { 10 } else { 1 }) as u64,
            last_step: course.train_iters,
            simulated: job.settings.engine.pretend_world.is_some(),
            scales_loss: precision == Precision::Fp16,
            mfu_factor: settings.peak_tflops.or(known_peak).map(|peak| flops / (peak * 1e12 * job.ranks as f64)),
            step_tokens: (job.global_batch_size() * job.seq_length()) as f64,
            steps_seen: 0,
            pace: 0.0,
            gpu_bytes: None,
        })
    }

    pub fn record(&mut self, metrics: &StepMetrics) -> Result<()> {
        if !self.is_first_rank {
            return Ok(());
        }
        // The first step compiles kernels, so it leaves the average as soon as there is another.
        self.steps_seen += 1;
        self.pace += (self.step_tokens / metrics.tokens_per_s - self.pace) / (self.steps_seen - 1).clamp(1, 20) as f64;
        if let Some(gpu) = self.device.context().filter(|_| self.steps_seen <= 2) {
            self.gpu_bytes = gpu.free_and_total_bytes().map(|(free, total)| Some(total - free))?;
        }

        let json = self.json(metrics);
        self.file.as_mut().map_or(Ok(()), |file| file.append(&json))?;
        self.events.as_mut().map_or(Ok(()), |events| events.scalars(metrics.step, scalars(&json)))?;
        let line = self.line(metrics);
        let is_due =
            metrics.step.is_multiple_of(self.log_interval) || self.steps_seen == 1 || metrics.step == self.last_step;
        if is_due || metrics.skipped || metrics.valid_loss.is_some() {
            // A reader that has gone, such as `head`, is no reason to end a run.
            self.bar.suspend(|| writeln!(std::io::stdout(), "{line}").ok());
        }
        self.bar.set_position(metrics.step);
        self.bar.set_message(line);
        Ok(())
    }

    fn json(&self, metrics: &StepMetrics) -> serde_json::Value {
        let mut json = json!({
            "step": metrics.step,
            "loss": metrics.loss,
            "grad_norm": metrics.grad_norm,
            "lr": metrics.lr,
            "tokens_per_s": metrics.tokens_per_s,
            "peak_memory_bytes": metrics.peak_memory_bytes,
            "counted_tokens": metrics.counted_tokens,
            "samples": metrics.samples,
        });
        let optional = [
            ("mfu", self.mfu_factor.map(|factor| json!(factor * metrics.tokens_per_s))),
            ("gpu_memory_bytes", self.gpu_bytes.map(|bytes| json!(bytes))),
            ("loss_scale", self.scales_loss.then(|| json!(metrics.loss_scale))),
            ("simulated", self.simulated.then(|| json!(true))),
            ("skipped", metrics.skipped.then(|| json!(true))),
            ("valid_loss", metrics.valid_loss.map(|loss| json!(loss))),
            ("valid_perplexity", metrics.valid_loss.map(|loss| json!(loss.exp()))),
        ];
        for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            json[key] = value;
        }
        json
    }

    fn line(&self, metrics: &StepMetrics) -> String {
        let &StepMetrics { step, loss, grad_norm, lr, tokens_per_s, .. } = metrics;
        let (last, width) = (self.last_step, self.last_step.to_string().len());
        let left = Duration::try_from_secs_f64(self.pace * (last - step) as f64).unwrap_or(Duration::MAX);
        let parts = [
            Some(format!("step {step:width$}/{last} | loss {loss:.4} | grad norm {grad_norm:.3} | lr {lr:.2e}")),
            Some(format!("{} tokens/s", HumanCount(tokens_per_s as u64))),
            self.mfu_factor.map(|factor| format!("MFU {:.1}%", 100.0 * factor * tokens_per_s)),
            Some(format!("{} | {} left", HumanBytes(metrics.peak_memory_bytes as u64), FormattedDuration(left))),
            self.scales_loss.then(|| format!("loss scale {}", metrics.loss_scale)),
            self.simulated.then(|| "simulated".to_owned()),
            metrics.skipped.then(|| "skipped: a gradient is not finite".to_owned()),
            metrics.valid_loss.map(|loss| format!("validation loss {loss:.4}, perplexity {:.2}", loss.exp())),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" | ")
    }
}
