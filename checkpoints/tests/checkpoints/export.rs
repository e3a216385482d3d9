//! Hugging Face folders made from checkpoints.

use std::fs;
use std::path::Path;

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::hf::{Export, Exported, Weights};
use flatshard_checkpoints::{Alone, Checkpoint, Contents, DType, Piece, Result, Writer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{fast_tempdir, names};

const TOKENIZER: &[u8] = b"\xEF\xBB\xBF{ \"odd\" :\r\n 1.50 }";
const A: [f32; 6] = [1.0, -0.0, 1.003_906_3, 1.011_718_8, 1e-40, 0.1];

fn checkpoint(config: &Value, b: f32) -> TempDir {
    let root = fast_tempdir();
    let config = config.to_string();
    let b = [b];
    let pieces = [
        Piece::flat("weights/a", DType::F32, &[2, 3], 0, bytemuck::cast_slice(&A)),
        Piece::flat("weights/b", DType::F32, &[], 0, bytemuck::cast_slice(&b)),
        Piece::flat("weights/empty", DType::F32, &[0, 4], 0, &[]),
        Piece::flat("optimizer/exp_avg/a", DType::F32, &[2, 3], 0, bytemuck::cast_slice(&A)),
    ];
    let files = [("config.json", config.as_bytes()), ("tokenizer.json", TOKENIZER), ("state.json", b"{}")];
    let mut writer = Writer::open(root.path(), &Alone, Disk::default()).unwrap();
    writer.save(&Alone, &Contents { pieces: &pieces, files: &files, ..Contents::default() }).unwrap();
    root
}

fn run(export: &Export, root: &TempDir) -> Result<Exported> {
    export.run(&Checkpoint::open(root.path()).unwrap(), &root.path().join("out"), &mut |_| ())
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn bits_of_a(out: &Path) -> [u32; 6] {
    let mut a = [0.0; 6];
    Weights::open(out).unwrap().read_f32("a", 0, &mut a).unwrap();
    a.map(f32::to_bits)
}

#[test]
fn an_export_has_the_weights_bit_for_bit_and_the_tokenizer_byte_for_byte() {
    let root = checkpoint(&json!({ "torch_dtype": "bfloat16", "eos_token_id": [2, 3], "pad_token_id": null }), 2.0);
    let out = root.path().join("out");
    assert_eq!(run(&Export::default(), &root).unwrap().parameters, 7);
    assert_eq!(names(&out), ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]);
    assert_eq!(bits_of_a(&out), A.map(f32::to_bits));
    assert_eq!(fs::read(out.join("tokenizer.json")).unwrap(), TOKENIZER);
    assert_eq!(read_json(&out.join("generation_config.json")), json!({ "eos_token_id": [2, 3] }));
    let config = read_json(&out.join("config.json"));
    assert_eq!([&config["dtype"], &config["torch_dtype"]], ["float32"; 2]);
    assert!(config.get("rope_parameters").is_none());
    let file = fs::read(out.join("model.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
    assert_eq!(["a", "b", "empty"].map(|name| tensors.tensor(name).unwrap().shape().len()), [2, 0, 2]);
}

#[test]
fn rotary_settings_are_written_so_that_transformers_4_reads_them_too() {
    let plain = json!({ "rope_theta": 1e5, "rope_parameters": { "rope_theta": 1e5, "rope_type": "default" } });
    let scaled = json!({
        "rope_theta": 5e5,
        "rope_scaling": { "rope_type": "llama3", "factor": 8.0 },
        "rope_parameters": { "rope_theta": 5e5, "rope_type": "llama3", "factor": 8.0 },
    });
    let by_layer = json!({
        "rope_theta": 5e5,
        "rope_scaling": scaled["rope_scaling"],
        "rope_local_base_freq": 1e5,
        "rope_parameters": { "full_attention": scaled["rope_parameters"], "sliding_attention": plain["rope_parameters"] },
    });
    let old = json!({ "rope_theta": 5e5, "rope_scaling": scaled["rope_scaling"] });
    for (given, expected) in [
        (old.clone(), &old),
        (json!({ "rope_parameters": plain["rope_parameters"] }), &plain),
        (json!({ "rope_parameters": scaled["rope_parameters"] }), &scaled),
        (json!({ "rope_parameters": by_layer["rope_parameters"] }), &by_layer),
        (scaled.clone(), &scaled),
    ] {
        let root = checkpoint(&given, 2.0);
        run(&Export::default(), &root).unwrap();
        let mut config = read_json(&root.path().join("out/config.json"));
        config.as_object_mut().unwrap().retain(|key, _| key.starts_with("rope"));
        assert_eq!(&config, expected, "{given}");
    }
}

#[test]
fn a_split_export_replaces_a_whole_one_only_when_asked() {
    let root = checkpoint(&json!({}), 2.0);
    let out = root.path().join("out");
    run(&Export::default(), &root).unwrap();
    fs::write(out.join("README.md"), "mine").unwrap();
    let split = Export { dtype: DType::BF16, max_file_bytes: 12, overwrite: false, ..Export::default() };
    assert!(run(&split, &root).unwrap_err().to_string().contains("--overwrite"));
    run(&Export { overwrite: true, ..split }, &root).unwrap();

    assert!(out.join("README.md").exists() && !out.join("model.safetensors").exists());
    let index = read_json(&out.join("model.safetensors.index.json"));
    assert_eq!(index["weight_map"]["b"], "model-00002-of-00002.safetensors");
    assert_eq!(index["metadata"]["total_size"], 14);
    // The third and fourth are ties, which go to the even neighbour.
    assert_eq!(bits_of_a(&out).map(|bits| bits >> 16), [0x3F80, 0x8000, 0x3F80, 0x3F82, 0x0001, 0x3DCD]);
    assert_eq!(read_json(&out.join("config.json"))["torch_dtype"], "bfloat16");
}

#[test]
fn a_failed_export_leaves_nothing_and_spares_the_one_before() {
    let root = checkpoint(&json!({}), 70_000.0);
    let half = Export { dtype: DType::F16, overwrite: true, ..Export::default() };
    let out = root.path().join("out");
    assert!(run(&half, &root).unwrap_err().to_string().contains("weights/b holds 70000, which is too large for fp16"));
    assert!(!out.exists());
    run(&Export::default(), &root).unwrap();
    let before = names(&out);
    assert!(run(&half, &root).is_err());
    assert_eq!((names(&out), bits_of_a(&out)), (before, A.map(f32::to_bits)));

    let checkpoint = Checkpoint::open(root.path()).unwrap();
    assert!(half.run(&checkpoint, checkpoint.path(), &mut |_| ()).unwrap_err().to_string().contains("is a checkpoint"));
}

#[test]
fn overwriting_removes_only_the_replaced_models_files() {
    let root = checkpoint(&json!({}), 2.0);
    let out = root.path().join("out");
    let split = Export { max_file_bytes: 12, ..Export::default() };
    run(&split, &root).unwrap();
    for name in ["model-merged.safetensors", "adapter_model.safetensors", "vocab.json"] {
        fs::write(out.join(name), "mine").unwrap();
    }

    // A checkpoint of a run on token files has no tokenizer to replace the one that the user put there.
    let bare = fast_tempdir();
    let pieces = &[Piece::flat("weights/a", DType::F32, &[6], 0, bytemuck::cast_slice(&A))];
    let contents = Contents { pieces, files: &[("config.json", b"{}")], ..Contents::default() };
    Writer::open(bare.path(), &Alone, Disk::default()).unwrap().save(&Alone, &contents).unwrap();
    let overwrite = Export { overwrite: true, ..Export::default() };
    overwrite.run(&Checkpoint::open(bare.path()).unwrap(), &out, &mut |_| ()).unwrap();
    let mut kept = vec![
        "adapter_model.safetensors",
        "config.json",
        "generation_config.json",
        "model-merged.safetensors",
        "model.safetensors",
        "tokenizer.json",
        "vocab.json",
    ];
    assert_eq!(names(&out), kept);

    run(&overwrite, &root).unwrap();
    kept.pop();
    assert_eq!(names(&out), kept);
}

#[test]
fn no_file_of_an_old_tokenizer_or_of_pytorchs_weights_outlasts_an_export() {
    let root = checkpoint(&json!({}), 2.0);
    let out = root.path().join("out");
    let index = r#"{"weight_map": {"a": "part.bin"}}"#;
    for old in [&["chat_template.jinja"][..], &["pytorch_model.bin"], &["pytorch_model.bin.index.json", "part.bin"]] {
        fs::create_dir(&out).unwrap();
        for name in old.iter().chain(&["training_args.bin"]) {
            fs::write(out.join(name), index).unwrap();
        }
        assert!(run(&Export::default(), &root).unwrap_err().to_string().contains("--overwrite"));
        run(&Export { overwrite: true, ..Export::default() }, &root).unwrap();
        let want =
            ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "training_args.bin"];
        assert_eq!(names(&out), want);
        fs::remove_dir_all(&out).unwrap();
    }
}

#[test]
fn a_second_export_into_a_folder_is_refused_while_the_first_writes() {
    let [first, second] = [2.0, 3.0].map(|b| checkpoint(&json!({}), b));
    let out = first.path().join("out");
    let export = Export { overwrite: true, max_file_bytes: 12, ..Export::default() };
    let mut interfere = |_| {
        let error = export.run(&Checkpoint::open(second.path()).unwrap(), &out, &mut |_| ()).unwrap_err();
        assert!(error.to_string().contains("another export"), "{error}");
    };
    export.run(&Checkpoint::open(first.path()).unwrap(), &out, &mut interfere).unwrap();
    let mut b = [0.0];
    Weights::open(&out).unwrap().read_f32("b", 0, &mut b).unwrap();
    assert_eq!(b, [2.0]);
}
