//! Averages, copies of the weights alone, and differences.

use std::path::{Path, PathBuf};

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{Alone, Checkpoint, Contents, DType, Piece, Writer, average, diff, weights_only};
use serde_json::json;

use crate::support::{Save, fast_tempdir, values};
use crate::torch_files::{assert_says, json_file, read_all};

fn save(folder: PathBuf, step: u64, tensors: &[(&str, &[f32])], files: &[(&str, &str)]) -> PathBuf {
    let pieces = tensors
        .iter()
        .map(|(name, data)| Piece::flat(*name, DType::F32, &[data.len() as u64], 0, bytemuck::cast_slice(data)));
    let pieces = &Vec::from_iter(pieces);
    let files = &Vec::from_iter(files.iter().map(|(name, text)| (*name, text.as_bytes())));
    let mut writer = Writer::open(&folder, &Alone, Disk::default()).unwrap();
    writer.save(&Alone, &Contents { step, pieces, files, ..Contents::default() }).unwrap();
    folder
}

fn contents(path: &Path) -> Vec<String> {
    let checkpoint = Checkpoint::open(path).unwrap();
    let tensors = checkpoint.tensors().map(|tensor| tensor.name);
    tensors.chain(checkpoint.files().map(|(name, _)| name)).map(str::to_owned).collect()
}

#[test]
fn average_is_the_exact_mean_with_the_newest_files_and_no_run_state() {
    let root = fast_tempdir();
    // A sum in fp32 would lose the 3, and overflow.
    let weights = [[1e9, f32::MAX], [3.0, f32::MAX], [-1e9, f32::MAX]];
    let sources = Vec::from_iter([4, 9, 6].into_iter().zip(weights).map(|(step, weight)| {
        let files = [("config.json", &*step.to_string()), ("state.json", r#"{"position": 1}"#), ("engine.json", "{}")];
        let tensors = [("weights/w", &weight[..]), ("optimizer/exp_avg/w", &weight)];
        save(root.path().join(step.to_string()), step, &tensors, &files)
    }));
    let out = root.path().join("out");
    let mean = Checkpoint::open(average(&out, &sources).unwrap().path).unwrap();
    assert_eq!(read_all(&mean, "weights/w"), [1.0, f32::MAX]);
    assert_eq!(contents(&out), ["weights/w", "config.json", "state.json"]);
    assert_eq!(mean.step(), 9);
    assert_eq!(json_file(&mean, "config.json"), 9);
    assert!(json_file(&mean, "state.json").get("position").is_none());
}

#[test]
fn only_like_checkpoints_are_averaged() {
    let root = fast_tempdir();
    let base = |fingerprint: u32| json!({"frozen": {"shape": [2], "fingerprint": fingerprint}}).to_string();
    let lora = |name: &str, weight: (&str, &[f32]), fingerprint, alpha: u32| {
        let files =
            [("base.json", &*base(fingerprint)), ("adapter_config.json", &json!({"lora_alpha": alpha}).to_string())];
        save(root.path().join(name), 1, &[weight], &files)
    };
    let first = lora("first", ("weights/a", &[1.0]), 1, 8);
    let out = root.path().join("out");
    let others = [
        (lora("shape", ("weights/a", &[1.0, 2.0]), 1, 8), "weights/a is [2] and [1]"),
        (lora("name", ("weights/b", &[1.0]), 1, 8), "only one has weights/a"),
        (lora("base", ("weights/a", &[1.0]), 2, 8), "different base models"),
        (lora("alpha", ("weights/a", &[1.0]), 1, 16), "scaled differently"),
    ];
    for (other, message) in others {
        assert_says(&average(&out, &[&first, &other]).unwrap_err().to_string(), &[message]);
    }
    average(&out, &[first, lora("like", ("weights/a", &[3.0]), 1, 8)]).unwrap();
    assert_eq!(contents(&out), ["weights/a", "adapter_config.json", "base.json", "state.json"]);
}

#[test]
fn weights_only_copies_the_weights_and_never_works_in_place() {
    let root = fast_tempdir();
    let run = root.path().join("run");
    let step = Save::step(3).to(&run).path;
    for out in [&run, &step] {
        assert_says(&weights_only(&run, out).unwrap_err().to_string(), &["holds a run already"]);
    }
    let copy = weights_only(&run, &root.path().join("out")).unwrap().path;
    assert_eq!(contents(&copy), ["weights/w", "state.json"]);
    assert_eq!(read_all(&Checkpoint::open(copy).unwrap(), "weights/w"), values(3, 0));
}

#[test]
fn diff_reports_values_shapes_names_and_settings() {
    let root = fast_tempdir();
    let tensors: [(&str, &[f32]); 5] =
        [("gap", &[3.0, 4.0]), ("nan", &[1.0, 2.0]), ("same", &[0.0, f32::NAN]), ("shape", &[0.0]), ("a", &[0.0])];
    let state = r#"{"flags": {"--lr": ["0.1"], "--seed": ["1"]}}"#;
    let a = save(root.path().join("a"), 1, &tensors, &[("state.json", state)]);
    let tensors: [(&str, &[f32]); 5] = [
        ("gap", &[3.0, 6.0]),
        ("nan", &[f32::NAN, 2.0]),
        ("same", &[0.0, f32::NAN]),
        ("shape", &[0.0; 2]),
        ("b", &[0.0]),
    ];
    let state = r#"{"flags": {"--lr": ["0.2"], "--seed": ["1"], "--pack": []}}"#;
    let b = save(root.path().join("b"), 2, &tensors, &[("state.json", state)]);

    assert!(diff(&a, &a).unwrap().is_same());
    let found = diff(&a, &b).unwrap();
    assert!(!found.is_same());
    assert_eq!(json!(found)["tensors"][0], json!({"name": "gap", "max_abs": 2.0, "relative_l2": 0.4}));
    let report = [
        "--lr: 0.1 in A, 0.2 in B",
        "--pack: not set in A, set in B",
        "step: 1 in A, 2 in B",
        "shape: [1] in A, [2] in B",
        "a: only in A",
        "b: only in B",
        "tensor     max abs  relative L2",
        "gap        2.000e0     4.000e-1",
        "nan            NaN          NaN",
        "2 of 3 common tensors differ",
    ];
    assert_eq!(found.to_string(), report.join("\n"));
}
