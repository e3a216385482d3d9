//! Files that PyTorch and Megatron really wrote.

use std::fs;

use flatshard_checkpoints::hf::Weights;
use flatshard_checkpoints::{Checkpoint, Imported, list};
use safetensors::SafeTensors;
use serde_json::json;

use crate::support::fast_tempdir;
use crate::torch_files::{assert_says, counting, fixture, fixture_path, import_in, json_file};

fn assert_imports_full_tensors(writer: &str) -> Imported {
    let (folder, model) = fixture(writer);
    let imported = import_in(&folder, &model).unwrap();
    let checkpoint = Checkpoint::open(folder.path().join("out")).unwrap();
    assert!(checkpoint.verify(&mut |_| ()).is_empty());
    assert_eq!(checkpoint.step(), 3);

    let full = fs::read(folder.path().join("full.safetensors")).unwrap();
    let full = SafeTensors::deserialize(&full).unwrap();
    assert_eq!(checkpoint.tensors().count(), full.len());
    for (name, tensor) in full.tensors() {
        let mut bytes = vec![0; tensor.data().len()];
        checkpoint.read(&name, 0, &mut bytes).unwrap();
        assert!(bytes == tensor.data(), "{name} differs");
    }

    let engine = json_file(&checkpoint, "engine.json");
    assert!(model.parameters.iter().all(|(name, _)| engine["updates"][name] == 3), "{engine}");
    let mut flags = json!({
        "--lr": ["0.003"], "--adam-beta1": ["0.8"], "--adam-beta2": ["0.97"], "--adam-eps": ["0.0000001"],
        "--weight-decay": ["0.05"],
    });
    let megatron = writer == "megatron";
    if megatron {
        flags["--global-batch-size"] = json!(["6"]);
    }
    let state = json!({"imported": {
        "model": "tiny", "step": 3, "samples": megatron.then_some(18), "megatron": megatron, "has_optimizer": true,
        "flags": flags,
    }});
    assert_eq!(json_file(&checkpoint, "state.json"), state);
    assert_eq!(checkpoint.file("config.json").unwrap().unwrap(), model.config.as_bytes());
    imported
}

#[test]
fn fsdp2_with_stacked_experts_a_tied_head_and_empty_chunks_imports_bit_for_bit() {
    assert_eq!(assert_imports_full_tensors("fsdp2").notes, [""; 0]);
}

#[test]
fn torchtitan_imports_bit_for_bit() {
    assert_eq!(assert_imports_full_tensors("torchtitan").notes, [""; 0]);
}

#[test]
fn megatron_fsdp_imports_bit_for_bit() {
    let notes = assert_imports_full_tensors("megatron").notes;
    assert_eq!(notes.len(), 2, "{notes:?}");
    assert_says(&notes.concat(), &["output_layer.weight was cut from 24 rows", "word_embeddings.weight was cut"]);
}

#[test]
fn another_model_is_refused_with_all_that_differs() {
    let (folder, mut model) = fixture("torchtitan");
    model.parameters.retain(|(name, _)| !name.contains("1.mlp.up_proj") && name != "model.norm.weight");
    model.parameters.push(("model.norm.weight".into(), vec![9]));
    model.parameters.push(("model.layers.0.self_attn.v_proj.bias".into(), vec![16]));
    let parts = [
        "not in the source: layers.0.attention.wv.bias\n",
        "not in the model: layers.1.feed_forward.w3.weight\n",
        "norm.weight is [8] and should be [9]",
    ];
    assert_says(&import_in(&folder, &model).unwrap_err(), &parts);
    assert!(!folder.path().join("out").exists());
}

#[test]
fn untied_head_is_not_dropped_for_a_tied_model() {
    let (folder, mut model) = fixture("torchtitan");
    model.parameters.retain(|(name, _)| name != "lm_head.weight");
    assert_says(&import_in(&folder, &model).unwrap_err(), &["tie_word_embeddings"]);
}

#[test]
fn folder_with_a_run_is_refused() {
    let (folder, model) = fixture("torchtitan");
    let first = import_in(&folder, &model).unwrap();
    assert_says(&import_in(&folder, &model).unwrap_err(), &["holds a run already"]);
    assert_eq!(list(folder.path().join("out")).unwrap(), [first.path]);
}

#[test]
fn flipped_bit_in_a_weight_is_found_and_leaves_no_checkpoint() {
    let (folder, model) = fixture("torchtitan");
    let full = fs::read(folder.path().join("full.safetensors")).unwrap();
    let full = SafeTensors::deserialize(&full).unwrap();
    let start = &full.tensor("weights/model.norm.weight").unwrap().data()[..8];
    let path = folder.path().join("source/__0_0.distcp");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(8).position(|window| window == start).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_says(&import_in(&folder, &model).unwrap_err(), &["__0_0.distcp is damaged", "checksum"]);
    assert!(list(folder.path().join("out")).unwrap().is_empty());
}

#[test]
fn pytorch_model_bin_gives_every_range_of_every_view() {
    let weights = Weights::open(fixture_path("bin")).unwrap();
    let views = [
        ("whole", counting(0..24)),
        ("transposed", counting((0..6).flat_map(|column| (column..24).step_by(6)))),
        ("inner", counting([7, 9, 11, 13, 15, 17])),
        ("repeated", counting([6, 7, 6, 7])),
        ("bf16", counting(18..24)),
        ("fp16", counting([5, 11, 17, 23])),
        ("empty", Vec::new()),
    ];
    for (name, values) in views {
        assert_eq!(weights.tensor(name).unwrap().elements(), values.len());
        for start in 0..values.len() {
            for end in start..=values.len() {
                let mut read = vec![0.0; end - start];
                weights.read_f32(name, start, &mut read).unwrap();
                assert_eq!(read, values[start..end], "{name}");
            }
        }
    }
}

#[test]
fn index_of_bin_files_is_followed_and_the_old_format_is_explained() {
    let folder = fast_tempdir();
    let open = |file: &str| {
        fs::copy(fixture_path("bin").join(file), folder.path().join("part.bin")).unwrap();
        Weights::open(&folder)
    };
    fs::write(folder.path().join("pytorch_model.bin.index.json"), r#"{"weight_map": {"whole": "part.bin"}}"#).unwrap();
    assert_eq!(open("pytorch_model.bin").unwrap().tensor("whole").unwrap().shape, [4, 6]);
    assert_says(&open("old.bin").unwrap_err().to_string(), &["before 1.6", "save_pretrained"]);
}
