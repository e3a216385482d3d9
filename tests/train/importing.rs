//! Checkpoints that `scripts/torch_checkpoints.py` had PyTorch and Megatron write, and the other conversions.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{Folder, column, fixture, succeed};

#[test]
fn an_imported_run_takes_the_next_steps_of_its_source_on_other_ranks() {
    for (layout, ranks) in [("fsdp2", 2), ("torchtitan", 1), ("megatron", 3)] {
        let folder = Folder::new();
        let archive = fixture(&format!("../imports/{layout}.tar.gz"));
        succeed(Command::new("tar").arg("-xzf").arg(archive).current_dir(folder.path(".")));
        folder.run("checkpoint import source run --model model/config.json");

        let flags = fs::read_to_string(folder.path("flags.txt")).unwrap();
        let train = format!("train --load run --save run --data-path tokens.npy --metrics m.jsonl {flags}");
        let said = folder.run(&format!("{train} --nproc-per-node {ranks} --exit-interval 7"));
        assert!(said.contains("the order of samples is now flatshard's own"), "{said}");
        folder.run(&train);
        for key in ["loss", "grad_norm"] {
            let [got, want] = ["m.jsonl", "next.jsonl"].map(|name| column(&folder.path(name), key));
            let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-4 * want);
            assert!(is_close && got.len() == 10, "{layout}: {got:?} is not {want:?}");
        }
    }
}

#[test]
fn an_average_lies_half_way_and_exports_like_a_stripped_checkpoint() {
    let folder = Folder::new();
    folder
        .run("train --model @llama --mock-data --seq-length 8 --train-iters 2 --lr 1e-2 --save-interval 1 --save run");
    folder.run("checkpoint average mean run/step-00000001 run/step-00000002");
    folder.run("checkpoint strip run slim");
    let distance = |other: &str| {
        let diff = succeed(&mut folder.command(&format!("checkpoint diff slim {other} --json"))).0;
        diff.parse::<Value>().unwrap()["tensors"][0]["relative_l2"].as_f64().unwrap()
    };
    assert_eq!(distance("run"), 0.0);
    assert!((distance("mean") / distance("run/step-00000001") - 0.5).abs() < 1e-4);
    let config = fs::read_to_string(fixture("llama/config.json")).unwrap();
    folder.write("other.json", config.replace("\"rms_norm_eps\": ", "\"rms_norm_eps\": 1"));
    folder.run("train --model other.json --mock-data --seq-length 8 --train-iters 1 --save other");
    assert!(folder.refusal("checkpoint average mixed run other").contains("their rms_norm_eps is"));
    for name in ["mean", "slim"] {
        folder.run(&format!("checkpoint export {name} {name}-model"));
        assert!(folder.refusal(&format!("train --load {name} --no-save")).contains("--pretrained-checkpoint"));
    }
}
