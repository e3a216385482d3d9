//! `--trace` and `--pretend-world`.

use std::fs;

use serde_json::Value;

use crate::support::{Folder, assert_matches_pytorch, column, fail, fixture_flags, succeed};

fn read_trace(folder: &Folder) -> Value {
    fs::read_to_string(folder.path("trace.json")).unwrap().parse().unwrap()
}

#[test]
fn a_trace_holds_every_rank_and_changes_no_result() {
    let folder = Folder::new();
    let words =
        format!("train --model @llama {} --nproc-per-node 2 --trace trace.json --trace-steps 2", fixture_flags());
    let (_, stderr) = succeed(&mut folder.command(&words));
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama", 1e-4);
    assert!(stderr.contains("steps 3 to 4") && stderr.contains("exposed communication"), "{stderr}");

    let trace = read_trace(&folder);
    for rank in 0..2 {
        let events: Vec<_> =
            trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["pid"] == rank).collect();
        let named = |name: &str| events.iter().filter(|event| event["name"] == name).collect::<Vec<_>>();
        let streams: Vec<_> =
            named("thread_name").iter().map(|event| event["args"]["name"].as_str().unwrap()).collect();
        assert!(["compute", "gather", "reduce", "update"].iter().all(|name| streams.contains(name)), "{streams:?}");
        assert_eq!(named("the update of layers.1").len(), 2);

        let (gather, visit) =
            (named("all-gather of layers.1")[0], named("the forward visit of layers.1 in round 0")[0]);
        let number = |event: &Value, key: &str| event[key].as_f64().unwrap();
        assert!(number(gather, "ts") + number(gather, "dur") <= number(visit, "ts"), "{gather} {visit}");
    }
}

#[test]
fn a_pretended_world_says_so_and_takes_a_real_ranks_memory() {
    let (folder, train) = (Folder::new(), "train --model @llama --mock-data --seq-length 16 --train-iters 1");
    succeed(&mut folder.command(&format!("{train} --nproc-per-node 3 --metrics real")));
    let flags = "--pretend-world 3 --pretend-link 0.1 --no-overlap --metrics pretended --trace trace.json";
    let (stdout, stderr) = succeed(&mut folder.command(&format!("{train} {flags}")));
    assert!(stdout.contains("simulated") && stderr.contains("simulation: only rank 0 runs"), "{stdout}{stderr}");
    assert!(fs::read_to_string(folder.path("pretended")).unwrap().contains("\"simulated\":true"));
    assert!(column(&folder.path("pretended"), "loss")[0] > 0.0);

    // Without overlap, all of the communication is exposed.
    let summary = &read_trace(&folder)["summary"];
    let sent: f64 = ["all-gather", "reduce-scatter", "all-reduce"]
        .iter()
        .map(|kind| summary["seconds"][kind].as_f64().unwrap())
        .sum();
    assert!(sent > 0.0 && (summary["exposed_communication_seconds"].as_f64().unwrap() - sent).abs() < 1e-9);

    succeed(&mut folder.command(&format!("{train} --pretend-world 3 --metrics pretended")));
    let [real, pretended] = ["real", "pretended"].map(|name| column(&folder.path(name), "peak_memory_bytes"));
    assert_eq!(real, pretended);
}

/// With the last norm's ones among the head's weights, the loss would be far higher, and a GPU would do more work.
#[test]
fn a_pretended_world_has_logits_of_the_usual_size() {
    let folder = Folder::new();
    let config = r#"{"model_type": "llama", "hidden_size": 512, "intermediate_size": 64, "num_hidden_layers": 1,
        "num_attention_heads": 8, "vocab_size": 1024, "tie_word_embeddings": false}"#;
    folder.write("config.json", config);
    let job = "train --model config.json --mock-data --seq-length 32 --global-batch-size 4 --train-iters 1";
    for transport in ["collectives", "peer"] {
        folder.run(&format!("{job} --pretend-world 4 --transport {transport} --metrics {transport}"));
        let loss = column(&folder.path(transport), "loss")[0];
        assert!((loss - 1024f64.ln()).abs() < 0.5, "{transport}: {loss}");
    }
}

#[test]
fn a_stop_before_the_traced_steps_says_why_the_trace_is_empty() {
    let log = Folder::new()
        .run("train --model @llama --mock-data --seq-length 8 --train-iters 9 --exit-interval 2 --trace t.json");
    assert!(log.contains("t.json is empty, since the run stopped before step 3"), "{log}");
}

#[test]
fn what_cannot_be_traced_or_pretended_is_refused() {
    let folder = Folder::new();
    folder.write("file", "");
    for (flags, cause) in [
        ("--pretend-world 4 --nproc-per-node 2", "only a lone rank can pretend"),
        ("--pretend-world 100000000", "1 to 65536 ranks"),
        ("--pretend-world 4 --save run", "leave out --pretend-world"),
        ("--trace file/trace.json", "file"),
    ] {
        let error = fail(&mut folder.command(&format!("train --model @llama --mock-data --seq-length 16 {flags}")));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_summary_of_fewer_steps_than_the_trace_says_so() {
    let folder = Folder::new();
    let sizes = r#""hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 16"#;
    folder.write("config.json", format!(r#"{{"model_type": "llama", "num_hidden_layers": 8, {sizes}}}"#));
    let stderr = folder.run(
        "train --model config.json --mock-data --seq-length 2 --threads 1 --train-iters 50 --global-batch-size 8 \
         --micro-batch-size 1 --trace trace.json --trace-steps 50",
    );
    let steps = &read_trace(&folder)["summary"]["steps"];
    assert!(stderr.contains("holds steps 1 to 50") && stderr.contains(&format!("steps 1 to {steps} only")), "{stderr}");
}
