//! `flatshard plan`.

use std::process::ExitCode;

use flatshard_data::progress::counted;
use flatshard_fsdp::generation::PlanGeneration;
use flatshard_fsdp::{Keep, MemoryKind, MeshAxis, Transport};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, FreeHostMemory, Result, ensure};
use flatshard_trainer::settings::DeviceChoice;
use flatshard_trainer::{
    Cluster, Job, JobEstimate, NVLINK_GB_PER_S, chosen_flags, describe_mesh, free_bytes, planned_job,
};
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Map, Value, json};

use super::output::say;
use super::train;

const EXAMPLES: &str = "\
Examples:
  flatshard plan --model config.json --nproc-per-node 8 --nnodes 4 --gpu-memory 80GiB --seq-length 4096
      Does it fit on 32 GPUs, and how is it best sharded? Only the config is read.
  flatshard plan --config run.toml --json
      What `flatshard train --config run.toml` would allocate on this machine.";

/// What a rank is taken to have of its host, where that is another machine.
const USUAL_HOST_BYTES: usize = 128 << 30;

#[derive(clap::Args)]
#[group(id = "plan")]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    train: train::Args,
}

struct Answer<'a> {
    given: &'a Job,
    /// With the flags that `train` would add.
    asked: &'a JobEstimate,
    ways: &'a [[JobEstimate; 2]],
    meshes: &'a [[JobEstimate; 2]],
    fastest: Option<&'a JobEstimate>,
    transports: Vec<JobEstimate>,
    cluster: Cluster,
    parameters: u64,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let settings = &args.train.settings;
    let nodes = args.train.nodes.count();
    let device = settings.engine.device;
    let mut gpu_memory = settings.engine.gpu_memory;
    if device == DeviceChoice::Cpu && gpu_memory.take().is_some() {
        tracing::info!("this plan is for the CPU, so --gpu-memory limits nothing");
    }
    let on_gpu = gpu_memory.is_some() || device == DeviceChoice::Cuda || device.gpus()? > 0;
    let per_node = args.train.ranks_per_node(on_gpu);
    let ranks = args.train.ranks(on_gpu);
    ensure!(ranks.is_multiple_of(nodes), "{ranks} ranks cannot be spread over {nodes} nodes");
    let memory = match gpu_memory {
        Some(bytes) => bytes,
        None if on_gpu => {
            let gpu = Device::cuda(0).ok().and_then(|gpu| gpu.context()?.free_and_total_bytes().ok());
            gpu.map_or(80 << 30, |(_, total)| total)
        }
        None => free_bytes(&Device::cpu())?.map_or(usize::MAX, |free| free / per_node.max(1)),
    };
    let host_memory = match settings.engine.host_memory {
        Some(bytes) => bytes / per_node.max(1),
        None if !on_gpu => usize::MAX,
        None if DeviceChoice::Auto.gpus().unwrap_or(0) == 0 => USUAL_HOST_BYTES,
        None => FreeHostMemory::measure().map_or(usize::MAX, |free| free.resident / per_node.max(1)),
    };
    let cluster = Cluster { nodes, memory, host_memory };
    let given = planned_job(settings, ranks, on_gpu)?;
    let job = cluster.choose(&given)?;
    ensure!(
        settings.engine.transport != Transport::Peer || job.settings.engine.replicas.is_multiple_of(nodes),
        "--transport peer needs the ranks that shard a model on one node: give --replicas {nodes}"
    );
    let asked = JobEstimate::new(job.clone())?;
    let parameters = job.declare()?.1.parameter_count();
    let ways = asked.alternatives(nodes)?;
    let meshes = cluster.on_each_mesh(&job);
    let offloaded = Some(&asked).filter(|asked| asked.host_bytes() > 0);
    let fastest = cluster.advise(&asked, ways.iter().chain(&meshes).flatten().chain(offloaded))?;
    let transports = if ranks > nodes { cluster.transports(&given) } else { Vec::new() };
    let answer =
        Answer { given: &given, asked: &asked, ways: &ways, meshes: &meshes, fastest, transports, cluster, parameters };
    say(if args.json { format!("{:#}", answer.json()) } else { answer.text() });
    Ok(ExitCode::SUCCESS)
}

fn bytes(count: usize) -> String {
    HumanBytes(count as u64).to_string()
}

impl Answer<'_> {
    fn way_json(&self, way: &JobEstimate) -> Value {
        let kinds = MemoryKind::ALL.iter().map(|&kind| (kind.name().to_owned(), json!(way.plan.memory_bytes(kind))));
        let reference = way.reference.as_ref().map(|plan| ("reference".to_owned(), json!(plan.peak_memory_bytes())));
        json!({
            "flags": way.flags(),
            "chosen_flags": chosen_flags(self.given, &way.job),
            "peak_memory_bytes": way.device_bytes(),
            "memory_bytes": kinds.chain(reference).collect::<Map<_, _>>(),
            "host_memory_bytes": way.host_bytes(),
            "estimated_library_bytes": way.library_bytes(),
            "total_memory_bytes": way.total_bytes(),
            "bytes_sent_per_step": way.bytes_sent,
            "tensor_bytes_sent_per_step": way.bytes_sent_along(MeshAxis::Tensor),
            "context_bytes_sent_per_step": way.bytes_sent_along(MeshAxis::Context),
            "expert_bytes_sent_per_step": way.bytes_sent_along(MeshAxis::Expert),
            "needed_link_gb_per_s": way.job.on_gpu.then(|| way.needed_link() / 1e9),
            "fits": self.cluster.fits(way),
        })
    }

    fn json(&self) -> Value {
        let job = &self.asked.job;
        let mut json = self.way_json(self.asked);
        for (key, value) in [
            ("parameters", json!(self.parameters)),
            ("checkpoint_bytes", json!(self.asked.plan.checkpoint_bytes())),
            ("seq_length", json!(job.seq_length())),
            ("ranks", json!(job.ranks)),
            ("device", json!(if job.on_gpu { "cuda" } else { "cpu" })),
            ("precision", json!(job.settings.engine.precision(job.on_gpu).name())),
            ("available_memory_bytes", json!(self.cluster.memory)),
            ("available_host_memory_bytes", json!(job.on_gpu.then_some(self.cluster.host_memory))),
            ("fastest_flags", json!(self.fastest.map(|way| way.flags_in_place_of(self.asked)))),
            ("strategies", self.ways.iter().flatten().map(|way| self.way_json(way)).collect()),
            ("meshes", self.meshes.iter().flatten().map(|way| self.way_json(way)).collect()),
            ("transports", self.transports.iter().map(|way| self.way_json(way)).collect()),
        ] {
            json[key] = value;
        }
        json
    }

    /// Marked if it does not fit.
    fn memory_cell(&self, way: &JobEstimate) -> String {
        bytes(way.total_bytes()) + if self.cluster.fits(way) { " " } else { "*" }
    }

    /// Only where plain sharding is not enough, or another mesh is in use.
    fn shown_meshes(&self) -> &[[JobEstimate; 2]] {
        let is_plain = |way: &JobEstimate| {
            let engine = &way.job.settings.engine;
            engine.model_parallel_size() == 1 && !engine.recompute() && self.cluster.fits(way)
        };
        let is_needless = self.meshes.len() < 2 || (is_plain(self.asked) && self.fastest.is_some_and(is_plain));
        if is_needless { &[] } else { self.meshes }
    }

    fn mesh_lines(&self) -> Vec<String> {
        let row = |[a, b, c, d, e, f]: [&str; 6]| format!("{a:>6}{b:>9}{c:>8}{d:>15}{e:>18}{f:>15}");
        let mut lines = Vec::new();
        for [plain, recomputed] in self.shown_meshes() {
            let engine = &plain.job.settings.engine;
            let [data, context, tensor] =
                [plain.job.data_parallel_size(), engine.context_parallel_size, engine.tensor_model_parallel_size]
                    .map(|size| size.to_string());
            let sent = HumanBytes(plain.bytes_sent).to_string();
            lines.push(row([&data, &context, &tensor, &self.memory_cell(plain), &self.memory_cell(recomputed), &sent]));
        }
        if !lines.is_empty() {
            lines.insert(
                0,
                format!("\n{}", row(["data", "context", "tensor", "memory ", "with --recompute ", "sent a step"])),
            );
            lines.push("Each mesh is fully sharded.".to_owned());
        }
        lines
    }

    fn transport_lines(&self) -> Vec<String> {
        let Some(last) = self.transports.last() else { return Vec::new() };
        let on_gpu = last.job.on_gpu;
        let row = |[a, b, c, d]: [&str; 4]| match on_gpu {
            true => format!("{a:<12}{b:>12}{c:>15}  {d}").trim_end().to_owned(),
            false => format!("{a:<12}{b:>12}").trim_end().to_owned(),
        };
        let mut lines = vec![format!("\n{}", row(["transport", "memory ", "link it needs", "train chooses"]))];
        for way in &self.transports {
            let link = format!("{:.0} GB/s", way.needed_link() / 1e9);
            let chosen = chosen_flags(self.given, &way.job);
            lines.push(row([way.job.settings.engine.transport.name(), &self.memory_cell(way), &link, &chosen]));
        }
        if on_gpu {
            lines.push(format!(
                "With such a link, traffic hides behind matmuls of {:.0} TFLOP/s.",
                last.matmul_flops() / 1e12
            ));
            lines.extend(last.tokens_for_link(NVLINK_GB_PER_S * 1e9).map(|tokens| {
                format!(
                    "Over NVLink's {NVLINK_GB_PER_S} GB/s, peer needs {} tokens a micro-batch; `flatshard doctor` times both.",
                    HumanCount(tokens as u64)
                )
            }));
        }
        lines
    }

    fn text(&self) -> String {
        let mut lines = self.job_lines();
        lines.extend(self.memory_lines());
        lines.extend(self.strategy_lines());
        lines.extend(self.mesh_lines());
        lines.extend(self.transport_lines());
        let mut shown = self.ways.iter().chain(self.shown_meshes()).flatten().chain(&self.transports);
        if shown.any(|way| !self.cluster.fits(way)) {
            let place = if self.asked.host_bytes() > 0 { ", on the GPU or on the host" } else { "" };
            lines.push(format!("* does not fit{place}"));
        }
        lines.extend(self.advice_lines());
        lines.join("\n")
    }

    fn job_lines(&self) -> Vec<String> {
        let JobEstimate { job, plan, .. } = self.asked;
        let device = if job.on_gpu { "GPU" } else { "CPU" };
        let precision = job.settings.engine.precision(job.on_gpu);
        let head = if job.settings.engine.fp8_head { " with an FP8 head" } else { "" };
        let samples = job.global_batch_size();
        let length = job.room().1;
        let rounds = job.rounds();
        let mut lines = vec![
            format!("model: {}, {} parameters", job.config.model_type(), HumanCount(self.parameters)),
            format!(
                "ranks: {} x {device} with {} each, {precision}{head}, on {} node(s)",
                job.ranks,
                bytes(self.cluster.memory),
                self.cluster.nodes
            ),
            format!(
                "step:  {} of {length} tokens; up to {rounds} micro-batch(es) of {} a rank",
                counted(samples as u64, job.objective().unit()),
                job.micro_batch_size()
            ),
            format!(
                "save:  {} on the disk for each checkpoint, through {} of the host's memory for each rank",
                HumanBytes(plan.checkpoint_bytes()),
                HumanBytes(plan.snapshot_bytes() / job.ranks as u64)
            ),
        ];
        if job.settings.engine.has_mesh() {
            lines.insert(2, format!("mesh:  {}", describe_mesh(job)));
        }
        if let Some(samples) = job.samples_at_once() {
            let [weights, buffers] = plan.generation_bytes().map(bytes);
            lines.push(format!(
                "generation: {samples} samples at once on a rank, after prompts of up to {} tokens. It gathers {weights} of\nweights, \
                 and has {buffers} for its cache and buffers. Both lie over the activations, and only the rest counts below.",
                job.prompt_length()
            ));
        }
        let chosen = chosen_flags(self.given, job);
        if !chosen.is_empty() {
            lines.push(format!("train chooses: {chosen}"));
        }
        if self.asked.total_bytes() > self.cluster.memory && job.ranks > 1 && job.depends_on_mesh() {
            lines.push("train chooses no mesh in FP8 or deterministic mode, whose results it changes".to_owned());
        }
        if !self.cluster.has_tensor_groups_in_nodes(job) {
            lines.push("a tensor group spans nodes, so each block waits for the network".to_owned());
        }
        if job.settings.data.seq_length.is_none()
            && job.samples_at_once().is_none()
            && length < job.config.max_positions()
        {
            lines.push(format!(
                "\nThis assumes that no chat is over {length} tokens. A run keeps chats of up to {} whole,\nand needs more memory for a longer one; --seq-length plans for that.",
                job.config.max_positions()
            ));
        }
        lines
    }

    fn memory_lines(&self) -> Vec<String> {
        let JobEstimate { job, plan, reference, bytes_sent } = self.asked;
        let total = self.asked.total_bytes();
        let mut lines = vec![format!("\neach rank, with {}:", self.asked.flags())];
        let memory_line = |name: &str, size| format!("  {name:<20}{:>12}", bytes(size));
        for &kind in MemoryKind::ALL {
            if kind != MemoryKind::Generation || job.samples_at_once().is_some() {
                lines.push(memory_line(&kind.name().replace('_', " "), plan.memory_bytes(kind)));
            }
        }
        if let Some(reference) = reference {
            lines.push(memory_line("frozen reference", reference.peak_memory_bytes()));
        }
        let offloaded = self.asked.host_bytes();
        if !job.on_gpu && offloaded > 0 {
            lines.push(memory_line("offloaded", offloaded));
        }
        if job.on_gpu {
            lines.push(memory_line("CUDA (an estimate)", self.asked.library_bytes()));
        }
        let verdict = if total <= self.cluster.memory { "fits" } else { "does not fit" };
        lines.push(format!("  {:<20}{:>12}  {verdict}", "total", bytes(total)));
        if job.on_gpu && offloaded > 0 {
            let verdict = if offloaded <= self.cluster.host_memory { "fits" } else { "does not fit" };
            lines.push(format!(
                "{}  {verdict} in {}",
                memory_line("on the host", offloaded),
                bytes(self.cluster.host_memory)
            ));
            for &kind in MemoryKind::ALL.iter().filter(|&&kind| plan.offloaded_bytes(kind) > 0) {
                lines.push(memory_line(&format!("  {}", kind.name().replace('_', " ")), plan.offloaded_bytes(kind)));
            }
            let uploaded = plan.bytes_uploaded(job.rounds()).iter().sum::<u64>();
            lines.push(memory_line("uploaded a step", uploaded as usize));
        }
        lines.push(format!("  {:<20}{:>12}", "sent a step", HumanBytes(*bytes_sent).to_string()));
        for axis in [MeshAxis::Tensor, MeshAxis::Context, MeshAxis::Expert] {
            let sent = self.asked.bytes_sent_along(axis);
            if sent > 0 {
                lines.push(format!("    along {axis:<12}{:>12}", HumanBytes(sent).to_string()));
            }
        }
        lines
    }

    fn strategy_lines(&self) -> Vec<String> {
        let job = &self.asked.job;
        let row = |[a, b, c, d, e, f]: [&str; 6]| format!("{a:<20}{b:<15}{c:>8}{d:>15}{e:>18}{f:>15}");
        let header = row(["strategy", "keep gathered", "replicas", "memory ", "with --recompute ", "sent a step"]);
        let mut lines = vec![format!("\n{header}")];
        for [plain, recomputed] in self.ways {
            let engine = &plain.job.settings.engine;
            let sent = HumanBytes(plain.bytes_sent).to_string();
            let keep = if engine.keep_gathered == Keep::Never { "" } else { engine.keep_gathered.name() };
            let strategy = engine.data_parallel_sharding_strategy.name();
            let replicas = engine.replicas.to_string();
            lines.push(row([
                strategy,
                keep,
                &replicas,
                &self.memory_cell(plain),
                &self.memory_cell(recomputed),
                &sent,
            ]));
        }
        if self.ways.iter().flatten().any(|way| way.job.settings.engine.replicas > 1) {
            lines.push("Rows with replicas have --outer-dp-sharding-strategy optim.".to_owned());
        }
        lines.extend(job.settings.engine.offload_flag().map(|flag| format!("All rows have {flag}.")));
        if self.cluster.nodes > 1 && job.settings.engine.transport == Transport::Peer {
            lines.push("Rows without replicas have --transport collectives, since peers share a node.".to_owned());
        }
        lines
    }

    fn advice_lines(&self) -> Vec<String> {
        let job = &self.asked.job;
        let mut lines = Vec::new();
        match self.fastest {
            Some(way) => {
                let what = match self.cluster.has_margin(way) {
                    true => "fastest with 5% to spare, by an estimate",
                    false => "none has 5% to spare; the smallest",
                };
                lines.push(format!(
                    "\n{what}, in place of your own such flags:\n  {}",
                    way.flags_in_place_of(self.asked)
                ));
                let suggestion = self.cluster.suggestion(self.given, self.asked);
                if !suggestion.is_empty() {
                    lines.push(suggestion);
                }
            }
            None => lines.push(format!("\nnone fits; {}", self.cluster.remedy(self.given, self.asked))),
        }
        if !job.on_gpu && job.settings.engine.device == DeviceChoice::Auto {
            lines.push("this machine has no GPU; --gpu-memory 80GiB plans for GPUs of that size".to_owned());
        }
        lines
    }
}
