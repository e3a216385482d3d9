//! The flags that are chosen for a job on GPUs, as `plan` shows them.

use serde_json::Value;

use crate::support::{Folder, succeed};

const DATA_PARALLEL: &str = "--tensor-model-parallel-size 1 --context-parallel-size 1";

fn plan(model: &str, flags: &str) -> Value {
    let mut command = Folder::new().command(&format!("plan --json {flags} --model"));
    command.arg(format!("{}/benches/models/llama-{model}.json", env!("CARGO_MANIFEST_DIR"))).current_dir("/");
    succeed(&mut command).0.parse().unwrap()
}

fn chosen(model: &str, flags: &str) -> String {
    plan(model, flags)["chosen_flags"].as_str().unwrap().to_owned()
}

#[test]
fn it_takes_large_micro_batches_and_little_traffic_where_there_is_room() {
    assert_eq!(chosen("1b", "--gpu-memory 80 --nproc-per-node 1"), "--micro-batch-size 8 --global-batch-size 8");
    assert_eq!(
        chosen("1b", "--gpu-memory 80 --nproc-per-node 8 --global-batch-size 64"),
        "--micro-batch-size 8 --keep-gathered backward"
    );
    assert!(chosen("8b", "--gpu-memory 80 --nproc-per-node 8 --nnodes 4 --transport peer").contains("--replicas 4"));
}

#[test]
fn what_is_given_stays_and_a_cpu_chooses_nothing() {
    let job = "--gpu-memory 80 --nproc-per-node 8 --nnodes 2 --global-batch-size 128";
    let given = "--micro-batch-size 1 --data-parallel-sharding-strategy optim_grads_params --keep-gathered never";
    assert_eq!(chosen("1b", &format!("{job} {given} --replicas 1")), "");
    assert_eq!(chosen("135m", "--device cpu --nproc-per-node 2"), "");
}

#[test]
fn a_size_that_decides_results_does_not_follow_from_the_memory() {
    for gibibytes in [16, 80] {
        let job = format!("--gpu-memory {gibibytes} --nproc-per-node 1 --global-batch-size 16");
        assert_eq!(chosen("135m", &format!("{job} --deterministic-mode")), "");
        assert_eq!(chosen("135m", &format!("{job} --precision fp8")), "--micro-batch-size 8");
    }
}

#[test]
fn recomputation_can_be_refused() {
    let job = &format!("--gpu-memory 30 --nproc-per-node 8 --seq-length 4096 {DATA_PARALLEL}");
    assert!(chosen("8b", job).contains("--recompute"));
    assert!(!chosen("8b", &format!("{job} --recompute=false")).contains("--recompute"));
}

#[test]
fn the_choice_leaves_a_margin_recomputes_last_and_means_the_same_when_it_is_given() {
    for (gibibytes, recomputes) in [(80, false), (40, false), (30, true)] {
        let job = format!(
            "--gpu-memory {gibibytes} --nproc-per-node 8 --seq-length 4096 --global-batch-size 30 {DATA_PARALLEL}"
        );
        let unasked = plan("8b", &job);
        let flags = unasked["chosen_flags"].as_str().unwrap();
        let bytes = unasked["total_memory_bytes"].as_f64().unwrap();
        assert!(bytes <= 0.95 * f64::from(gibibytes) * 2f64.powi(30), "{flags}");
        assert_eq!(flags.contains("--recompute"), recomputes, "{flags}");
        let asked = plan("8b", &format!("{job} {flags}"));
        assert_eq!((&asked["chosen_flags"], asked["total_memory_bytes"].as_f64()), (&Value::from(""), Some(bytes)));
    }
}

#[test]
fn a_micro_batch_that_was_sized_to_fill_the_memory_gets_no_recomputation() {
    let job = "--gpu-memory 71 --nproc-per-node 8 --seq-length 4096 --global-batch-size 32 --micro-batch-size 4";
    assert_eq!(chosen("8b", job), "");
}

#[test]
fn a_given_micro_batch_that_does_not_fit_gets_recomputation() {
    assert_eq!(
        chosen("1b", "--gpu-memory 23 --nproc-per-node 1 --seq-length 2048 --micro-batch-size 1"),
        "--recompute"
    );
}

#[test]
fn peers_with_one_gpu_a_node_become_replicas() {
    assert!(chosen("1b", "--gpu-memory 80 --nproc-per-node 1 --nnodes 2 --transport peer").contains("--replicas 2"));
}

#[test]
fn a_frozen_head_takes_no_memory_for_fp8() {
    let bytes = |flags: &str| plan("8b", &format!("--device cpu {flags}"))["peak_memory_bytes"].as_u64().unwrap();
    assert!(bytes("--fp8-head") > bytes(""));
    assert_eq!(bytes("--fp8-head --freeze lm_head"), bytes("--freeze lm_head"));
}

#[test]
fn the_ranks_that_are_advised_are_the_fewest_that_fit() {
    let job = "--gpu-memory 10 --nproc-per-node 8 --seq-length 4096 --offload none";
    let mut command = Folder::new().command(&format!("plan {job} --nnodes 2 --transport peer --model"));
    command.arg(format!("{}/benches/models/llama-8b.json", env!("CARGO_MANIFEST_DIR"))).current_dir("/");
    let text = succeed(&mut command).0;
    let (ranks, flags) =
        text.split_once("it would fit on ").unwrap().1.split_once(" ranks that each have as much, with").unwrap();
    let flags = flags.split(';').next().unwrap();
    let nodes = ranks.parse::<usize>().unwrap() / 8;
    assert_eq!(plan("8b", &format!("{job} --nnodes {nodes} {flags}"))["fits"], true, "{text}");
    let fewer = plan("8b", &format!("{job} --nnodes {} --micro-batch-size 1", nodes - 1));
    assert!(fewer["meshes"].as_array().unwrap().iter().all(|mesh| mesh["fits"] == false), "{text}");
}

#[test]
fn long_sequences_get_a_mesh_unless_that_would_change_results() {
    let job = "--gpu-memory 80 --nproc-per-node 8 --seq-length 131072";
    let unasked = plan("8b", job);
    assert!(
        unasked["fits"] == true && unasked["chosen_flags"].as_str().unwrap().contains("-parallel-size"),
        "{unasked}"
    );
    for pinned in ["--deterministic-mode", DATA_PARALLEL] {
        assert!(!chosen("8b", &format!("{job} {pinned}")).contains("-parallel-size"));
    }
}

#[test]
fn a_70b_model_fits_on_64_gpus_at_131072_tokens() {
    assert_eq!(plan("70b", "--gpu-memory 80 --nproc-per-node 8 --nnodes 8 --seq-length 131072")["fits"], true);
}

#[test]
fn a_context_size_that_does_not_divide_the_heads_is_chosen_where_no_other_fits() {
    let mut command =
        Folder::new().command("plan --json --gpu-memory 8 --nproc-per-node 8 --seq-length 131072 --model");
    command.arg(format!("{}/benches/models/qwen2.5-0.5b.json", env!("CARGO_MANIFEST_DIR"))).current_dir("/");
    let plan: serde_json::Value = succeed(&mut command).0.parse().unwrap();
    assert_eq!(plan["fits"], true, "{plan}");
}
