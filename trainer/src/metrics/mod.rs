//! What a user sees of a run: a line a step or a progress bar, and the metrics file. No failure of these ends it.

mod announce;
mod line;
mod metrics_file;
mod tensorboard;

use std::io::{IsTerminal, Write};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use flatshard_data::progress;
use flatshard_fsdp::{Fsdp, Precision, lineage};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Result, ensure, printable};
use flatshard_models::RoutingReport;
use indicatif::{FormattedDuration, HumanBytes, HumanCount, ProgressBar};
use serde_json::{Map, Value, json};
use terminal_size::Width;

pub(crate) use self::announce::announce;
use self::line::{Priority, StepLine};
use self::metrics_file::MetricsFile;
pub(crate) use self::metrics_file::START as METRICS_START;
use self::tensorboard::EventWriter;
use crate::logs;
use crate::objective::StepOutcome;
use crate::run::Setup;
use crate::schedule::Position;
use crate::settings::LoggingSettings;
use crate::validation::Losses;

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

/// In columns, with its brackets and the spaces around them.
const SHORTEST_BAR: usize = 12;

/// What one step did.
#[derive(Clone, Debug)]
pub(crate) struct StepMetrics {
    /// After it.
    pub position: Position,
    pub outcome: StepOutcome,
    pub seconds: f64,
    pub lr: f64,
    /// Whether `--iterations-to-skip` named it.
    pub iteration_skipped: bool,
    pub slowest: SlowestRank,
    pub validation: Option<Losses>,
    pub routing: Option<RoutingReport>,
}

impl StepMetrics {
    fn tokens_per_s(&self) -> f64 {
        self.outcome.tokens as f64 / self.seconds
    }
}

/// The rank that the others waited for.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct SlowestRank {
    rank: usize,
    /// How much longer it took than the median rank.
    lag_seconds: f64,
}

impl SlowestRank {
    /// From the time of each rank's own work.
    pub fn among(mut seconds: Vec<f64>) -> Self {
        let rank = (0..seconds.len()).rev().max_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0);
        seconds.sort_by(f64::total_cmp);
        Self { rank, lag_seconds: seconds[seconds.len() - 1] - seconds[(seconds.len() - 1) / 2] }
    }
}

/// A step's metrics as plain numbers. JSON has null for one that is not finite.
fn scalars(json: &Value) -> Vec<(String, f64)> {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from)).unwrap_or(f64::NAN);
    let mut scalars = Vec::new();
    for (key, value) in json.as_object().into_iter().flatten() {
        match value {
            // An event has its own step and time.
            _ if ["step", "time", "start_id"].contains(&key.as_str()) => {}
            Value::Object(units) => {
                scalars.extend(units.iter().map(|(unit, norm)| (format!("{key}/{unit}"), number(norm))))
            }
            _ => scalars.push((key.clone(), number(value))),
        }
    }
    scalars
}

/// Reports steps. It does nothing on any rank but the first.
pub(crate) struct MetricsLogger {
    is_first_rank: bool,
    device: Device,
    start_id: String,
    file: Option<MetricsFile>,
    events: Option<EventWriter>,
    /// Whether the last write to each of those two failed.
    is_failing: [bool; 2],
    bar: ProgressBar,
    log_interval: u64,
    last_step: u64,
    scales_loss: bool,
    simulated: bool,
    /// Of all ranks together.
    peak_flops: Option<f64>,
    steps_seen: u64,
    /// Seconds a step, averaged over the latest ones.
    mean_step_seconds: f64,
    /// What the driver counts as used on this rank's GPU.
    gpu_bytes: Option<usize>,
}

impl MetricsLogger {
    /// Refuses paths that are not for metrics, and changes nothing.
    pub fn check(settings: &LoggingSettings) -> Result<()> {
        if let Some(folder) = &settings.tensorboard_dir {
            ensure!(!folder.is_file(), "{} is a file; give --tensorboard-dir a folder", folder.display());
            logs::check_writable(folder, "tensorboard-dir")?;
        }
        let Some(path) = &settings.metrics else { return Ok(()) };
        logs::check_replaceable(path, "metrics", metrics_file::START)
    }

    pub fn new(setup: &Setup, fsdp: &Fsdp) -> Result<Self> {
        let Setup { job, schedule, .. } = setup;
        let settings = &job.settings.logging;
        let precision = job.settings.engine.precision(job.on_gpu);
        let known_peak = fsdp
            .device()
            .context()
            .filter(|_| precision != Precision::Fp32)
            .and_then(|gpu| PEAK_TFLOPS.iter().find(|(name, _)| gpu.name().contains(name)).map(|&(_, peak)| peak));
        let is_first_rank = fsdp.world().rank() == 0;
        let has_bar = is_first_rank && std::io::stdout().is_terminal() && std::io::stderr().is_terminal();
        let path = if is_first_rank { settings.metrics.as_ref() } else { None };
        let events = if is_first_rank { settings.tensorboard_dir.as_ref() } else { None };
        let line = lineage(fsdp);
        Ok(Self {
            is_first_rank,
            device: fsdp.device().clone(),
            start_id: line.latest().id.clone(),
            file: path.map(|path| MetricsFile::open(path, &line)).transpose()?,
            events: events.map(|folder| EventWriter::create(folder, line.step() + 1)).transpose()?,
            is_failing: [false; 2],
            bar: if has_bar { progress::steps(schedule.train_iters) } else { ProgressBar::hidden() },
            log_interval: settings.log_interval.unwrap_or(if has_bar { 10 } else { 1 }) as u64,
            last_step: schedule.train_iters,
            simulated: job.settings.engine.pretend_world.is_some(),
            scales_loss: precision == Precision::Fp16,
            peak_flops: settings.peak_tflops.or(known_peak).map(|peak| peak * 1e12 * job.ranks as f64),
            steps_seen: 0,
            mean_step_seconds: 0.0,
            gpu_bytes: None,
        })
    }

    pub fn record(&mut self, metrics: &StepMetrics) -> Result<()> {
        if !self.is_first_rank {
            return Ok(());
        }
        if !metrics.iteration_skipped {
            // The first step compiles kernels, so it leaves the average as soon as there is another.
            self.steps_seen += 1;
            self.mean_step_seconds +=
                (metrics.seconds - self.mean_step_seconds) / (self.steps_seen - 1).clamp(1, 20) as f64;
        }
        if let Some(gpu) = self.device.context()
            && self.steps_seen <= 2
        {
            self.gpu_bytes = gpu.free_and_total_bytes().map(|(free, total)| Some(total - free))?;
        }

        let step = metrics.position.step;
        let json = self.json(metrics);
        let scalars = scalars(&json);
        let outcomes = [
            self.file.as_mut().map(|file| file.append(&json)),
            self.events
                .as_mut()
                .map(|events| events.scalars(step, scalars.iter().map(|(key, value)| (key.as_str(), *value)))),
        ];
        for (was_failing, outcome) in self.is_failing.iter_mut().zip(outcomes) {
            let error = outcome.and_then(Result::err);
            if let Some(error) = error.as_ref()
                && !*was_failing
            {
                tracing::warn!("{error}; the run goes on, and its steps are missing there until that is mended");
            }
            *was_failing = error.is_some();
        }

        let columns =
            terminal_size::terminal_size_of(std::io::stdout()).map(|(Width(columns), _)| usize::from(columns));
        let prefix = format!("step {step}/{}", self.last_step);
        let room = columns.map(|columns| columns.saturating_sub(prefix.len() + SHORTEST_BAR));
        self.bar.set_message(self.status(metrics).fitted(room));
        self.bar.set_prefix(prefix);
        self.bar.set_position(step);
        let is_due = step.is_multiple_of(self.log_interval) || self.steps_seen == 1 || step == self.last_step;
        if is_due || metrics.outcome.report.skipped() || metrics.validation.is_some() {
            // A reader that has gone, such as `head`, is no reason to end a run.
            progress::suspend(|| writeln!(std::io::stdout(), "{}", self.line(metrics).fitted(columns)).ok());
        }
        Ok(())
    }

    /// Takes the bar off the terminal.
    pub fn close(&self) {
        self.bar.finish_and_clear();
    }

    fn mfu(&self, metrics: &StepMetrics) -> Option<f64> {
        self.peak_flops.map(|peak| metrics.tokens_per_s() * metrics.outcome.flops_per_token / peak)
    }

    fn json(&self, metrics: &StepMetrics) -> Value {
        let report = &metrics.outcome.report;
        let measured = |value: f64| (!metrics.iteration_skipped).then_some(value);
        let unit_norms = report.unit_grad_norms().iter().map(|(unit, norm)| (unit.clone(), json!(measured(*norm))));
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut json = json!({
            "step": metrics.position.step,
            "loss": measured(report.loss()),
            "grad_norm": measured(report.grad_norm()),
            "lr": metrics.lr,
            "tokens_per_s": metrics.tokens_per_s(),
            "peak_memory_bytes": self.device.memory().peak_bytes,
            "counted_tokens": metrics.outcome.counted_tokens,
            "samples": metrics.position.samples,
            "time": time.as_millis() as f64 / 1e3,
            "slowest_rank": metrics.slowest.rank,
            "slowest_rank_lag_s": metrics.slowest.lag_seconds,
        });
        let routing = metrics.routing.as_ref();
        let optional = [
            ("balance_loss", routing.map(|routing| json!(measured(routing.balance_loss())))),
            ("busiest_expert_share", routing.map(|routing| json!(measured(routing.busiest_share())))),
            ("mfu", self.mfu(metrics).map(|mfu| json!(mfu))),
            ("gpu_memory_bytes", self.gpu_bytes.map(|bytes| json!(bytes))),
            ("loss_scale", self.scales_loss.then(|| json!(report.loss_scale()))),
            ("simulated", self.simulated.then(|| json!(true))),
            ("skipped", report.skipped().then(|| json!(true))),
        ];
        for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            json[key] = value;
        }
        for metric in &metrics.outcome.metrics {
            json[metric.key] = json!(measured(metric.value));
        }
        if let Some(losses) = &metrics.validation {
            losses.add_to(&mut json);
        }
        json["unit_grad_norms"] = unit_norms.collect::<Map<_, _>>().into();
        json["start_id"] = json!(self.start_id);
        json
    }

    fn line(&self, metrics: &StepMetrics) -> StepLine {
        let StepMetrics { outcome: StepOutcome { report, .. }, lr, .. } = metrics;
        let step = metrics.position.step;
        let last = self.last_step;
        let width = last.to_string().len();
        let mut line = StepLine::new(format!("step {step:width$}/{last}"));
        if metrics.iteration_skipped {
            line.add(Priority::Always, "skipped, as --iterations-to-skip asks".to_owned());
        } else {
            line.add(Priority::Always, format!("loss {:.4}", report.loss()));
            for metric in metrics.outcome.metrics.iter().filter(|metric| metric.is_shown) {
                line.add(Priority::High, format!("{} {:.3}", metric.key.replace('_', " "), metric.value));
            }
            line.add(Priority::High, format!("grad norm {:.3}", report.grad_norm()));
            if let Some(routing) = &metrics.routing {
                line.add(Priority::Low, format!("balance {:.3}", routing.balance_loss()));
                line.add(Priority::Medium, format!("busiest expert {:.1}%", 100.0 * routing.busiest_share()));
            }
            line.add(Priority::Medium, format!("lr {lr:.2e}"));
            line.add(Priority::Low, format!("{} tokens/s", HumanCount(metrics.tokens_per_s() as u64)));
            if let Some(mfu) = self.mfu(metrics) {
                line.add(Priority::Low, format!("MFU {:.1}%", 100.0 * mfu));
            }
            line.add(Priority::Low, HumanBytes(self.device.memory().peak_bytes as u64).to_string());
            line.add(Priority::Always, self.time_left(step));
            if self.scales_loss {
                line.add(Priority::Low, format!("loss scale {}", report.loss_scale()));
            }
            if self.simulated {
                line.add(Priority::Always, "simulated".to_owned());
            }
            if report.skipped() {
                line.add(Priority::OwnLine, "skipped: a gradient is not finite".to_owned());
            }
        }
        if let Some(losses @ Losses { sources, .. }) = &metrics.validation {
            line.add(
                Priority::OwnLine,
                format!("validation {}", losses.measures(losses.loss, losses.score).join(", ")),
            );
            if sources.len() > 1 {
                for source in sources {
                    line.add(Priority::OwnLine, format!("{:.4} on {}", source.loss, printable(&source.name)));
                }
            }
        }
        line
    }

    /// What stands beside the bar, which has the step.
    fn status(&self, metrics: &StepMetrics) -> StepLine {
        let mut line = StepLine::new(format!("{} tokens/s", HumanCount(metrics.tokens_per_s() as u64)));
        if let Some(mfu) = self.mfu(metrics) {
            line.add(Priority::Medium, format!("MFU {:.1}%", 100.0 * mfu));
        }
        line.add(Priority::Low, format!("loss {:.4}", metrics.outcome.report.loss()));
        line.add(Priority::Always, self.time_left(metrics.position.step));
        line
    }

    fn time_left(&self, step: u64) -> String {
        let left = Duration::try_from_secs_f64(self.mean_step_seconds * (self.last_step - step) as f64)
            .unwrap_or(Duration::MAX);
        format!("{} left", FormattedDuration(left))
    }
}
