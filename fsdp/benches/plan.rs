//! Times layout, plan and schedule for Llama 3.1 405B on 16,384 ranks: `cargo bench -p flatshard-fsdp`.

use std::time::Instant;

use flatshard_fsdp::{Init, Keep, ModelSpec, Options, Plan, Precision};
use flatshard_kernels::Result;

fn llama_405b() -> ModelSpec {
    let vocabulary = 128_256;
    let hidden = 16_384;
    let inner = 53_248;
    let key_width = 1024;
    let mut spec = ModelSpec::new();
    let init = Init::normal(0.02);
    let embedding = spec.unit("embedding");
    spec.param(embedding, "embedding", [vocabulary, hidden], init);
    for layer in 0..126 {
        let unit = spec.unit(format!("layers.{layer}"));
        let rows = [hidden, key_width, key_width, hidden, inner, inner, inner, 1, 1];
        for (index, rows) in rows.into_iter().enumerate() {
            spec.param(unit, format!("layers.{layer}.{index}"), [rows, hidden], init);
        }
    }
    let head = spec.unit("head");
    spec.param(head, "head", [vocabulary, hidden], init);
    spec
}

fn main() -> Result<()> {
    let spec = llama_405b();
    let bf16 = Options::new().precision(Precision::Bf16);
    let settings = [
        ("sharded over all", bf16.clone()),
        ("128 replicas", bf16.clone().replicas(128)),
        ("deterministic, kept gathered", bf16.deterministic(true).keep_gathered(Keep::Backward)),
    ];
    for (name, options) in settings {
        let begun = Instant::now();
        let plan = Plan::new(&spec, &options, 16_384, 2)?;
        // This builds the schedules of one round and of two.
        let sent = plan.bytes_sent(2);
        let elapsed = begun.elapsed();
        let memory = plan.peak_memory_bytes();
        println!("{name}: {elapsed:.1?} ({} GiB a rank, {} GiB sent a step)", memory >> 30, sent >> 30);
    }
    Ok(())
}
