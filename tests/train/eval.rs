//! `flatshard eval`, and the validation loss of each source.

use serde_json::Value;

use crate::support::{Folder, column, fixture, token_file};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn assert_close(got: &Value, want: f64) {
    assert!((number(got) / want - 1.0).abs() < 1e-5, "{got} is not {want}");
}

fn folder_with_two_sources() -> Folder {
    let folder = Folder::new();
    folder.write("a.npy", token_file((0..321).map(|at| at % 7)));
    folder.write("b.npy", token_file((0..801).map(|at| (at % 53) * (at % 53) % 53)));
    folder
}

#[test]
fn the_loss_of_a_model_is_that_of_pytorchs_first_step_on_the_same_samples() {
    let folder = Folder::new();
    let tokens = std::fs::read(fixture("tokens.npy")).unwrap();
    let first_step = tokens[128..].chunks(2).take(7 * 37 + 1).map(|pair| u16::from_le_bytes([pair[0], pair[1]]));
    folder.write("first.npy", token_file(first_step));
    for (model, ranks) in [("llama", 1), ("gpt2", 3)] {
        let result =
            folder.eval(&format!("--model @{model} --data-path first.npy --seq-length 37 --nproc-per-node {ranks}"));
        assert_close(&result["valid_loss"], column(&fixture(model).join("pytorch.jsonl"), "loss")[0]);
    }
    assert!(!folder.path("runs").exists());
}

#[test]
fn a_model_is_not_replaced_by_its_unfinished_run() {
    let folder = folder_with_two_sources();
    let job = "--model @llama --data-path a.npy --seq-length 16 --lr 1e-2";
    let before = folder.eval(job);
    folder.run(&format!("train {job} --exit-interval 1"));
    assert_eq!(folder.eval(job), before);
    assert_eq!(folder.eval("--load runs/llama-1")["step"], 1);
}

#[test]
fn each_source_has_its_own_loss_and_the_blend_has_their_weighted_mean() {
    let folder = folder_with_two_sources();
    let eval = |data: &str| folder.eval(&format!("--model @llama --seq-length 16 {data}"));
    let [a, b] = ["a.npy", "b.npy"].map(|name| number(&eval(&format!("--data-path {name}"))["valid_loss"]));
    let blend = eval("--valid-data-path 3 a.npy 1 b.npy");
    assert_close(&blend["valid_losses"]["a.npy"], a);
    assert_close(&blend["valid_losses"]["b.npy"], b);
    assert_close(&blend["valid_loss"], 0.75 * a + 0.25 * b);
    assert_eq!(blend["counted_tokens"], 320 + 800);
}

#[test]
fn a_run_is_evaluated_as_it_evaluated_itself_or_on_other_data_and_nothing_changes() {
    let folder = folder_with_two_sources();
    let flags = "--model @llama --data-path 1 a.npy 1 b.npy --split 80,20 --seq-length 16 --lr 1e-2 --save run --metrics metrics";
    folder.run(&format!("train {flags}"));
    let log = std::fs::read_to_string(folder.path("metrics")).unwrap();
    let last: Value = log.lines().last().unwrap().parse().unwrap();
    let before = [folder.contents("run"), folder.contents("metrics")];
    for flags in ["--load run", flags] {
        let result = folder.eval(flags);
        assert_eq!(result["step"], last["step"]);
        assert_close(&result["valid_loss"], number(&last["valid_loss"]));
        assert_close(&result["valid_losses"]["b.npy"], number(&last["valid_losses"]["b.npy"]));
    }
    assert!(before == [folder.contents("run"), folder.contents("metrics")]);

    folder.run("checkpoint export run out");
    let exported = folder.eval("--model out --data-path b.npy --seq-length 16 --metrics own");
    assert_eq!(column(&folder.path("own"), "valid_loss"), [number(&exported["valid_loss"])]);
    for data in ["--data-path", "--valid-data-path"] {
        assert_close(&folder.eval(&format!("--load run {data} b.npy"))["valid_loss"], number(&exported["valid_loss"]));
    }
}
