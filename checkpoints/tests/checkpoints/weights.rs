//! Reading model folders that the safetensors library wrote.

use std::fs;
use std::path::Path;

use flatshard_checkpoints::hf::Weights;
use flatshard_checkpoints::{DType, ErrorKind};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

/// Small integers, which every floating-point type holds exactly.
pub fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index % 251) as f32 - 100.0).collect()
}

pub fn write(path: &Path, tensors: &[(&str, Dtype, &[usize])]) {
    let data: Vec<Vec<u8>> = tensors
        .iter()
        .map(|(_, dtype, shape)| {
            let values = values(shape.iter().product()).into_iter();
            match dtype {
                Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
                Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
                _ => values.flat_map(f32::to_le_bytes).collect(),
            }
        })
        .collect();
    let views = tensors
        .iter()
        .zip(&data)
        .map(|(&(name, dtype, shape), data)| (name, TensorView::new(dtype, shape.to_vec(), data).unwrap()));
    safetensors::serialize_to_file(views, None, path).unwrap();
}

fn open_error(folder: &Path) -> String {
    Weights::open(folder).unwrap_err().to_string()
}

#[test]
fn any_range_of_any_float_type_reads_as_f32() {
    let folder = tempfile::tempdir().unwrap();
    let shape: &[usize] = &[601, 1001];
    let tensors = [("a", Dtype::F32, shape), ("b", Dtype::BF16, shape), ("c", Dtype::F16, shape)];
    write(&folder.path().join("model.safetensors"), &tensors);
    let weights = Weights::open(&folder).unwrap();
    let listed: Vec<_> = weights.tensors().iter().map(|t| (t.name.as_str(), t.dtype, t.shape.as_slice())).collect();
    assert_eq!(listed, [("a", DType::F32, shape), ("b", DType::BF16, shape), ("c", DType::F16, shape)]);
    let all = values(601 * 1001);
    for name in ["a", "b", "c"] {
        for range in [0..0, 5..12, 3..all.len(), all.len()..all.len()] {
            let mut out = vec![f32::NAN; range.len()];
            weights.read_f32(name, range.start, &mut out).unwrap();
            assert!(out == all[range]);
        }
        assert_eq!(weights.read_f32(name, all.len(), &mut [0.0]).unwrap_err().kind(), ErrorKind::Checkpoint);
    }
    assert!(weights.read_f32("d", 0, &mut []).unwrap_err().to_string().ends_with("no tensor named d"));
}

#[test]
fn an_index_in_any_encoding_names_files_and_the_later_file_wins_as_in_transformers() {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("1.safetensors"), &[("a", Dtype::F32, &[2])]);
    write(&folder.path().join("2.safetensors"), &[("a", Dtype::F32, &[9]), ("b", Dtype::BF16, &[3])]);
    let index = "{\"weight_map\":\r\n{\"a\": \"1.safetensors\", \"b\": \"2.safetensors\"}}";
    let marked = format!("\u{feff}{index}");
    let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [index.as_bytes().to_vec(), marked.into_bytes(), utf16] {
        fs::write(folder.path().join("model.safetensors.index.json"), bytes).unwrap();
        let weights = Weights::open(&folder).unwrap();
        assert_eq!(weights.tensors().iter().map(|t| t.elements()).collect::<Vec<_>>(), [9, 3]);
    }
}

#[test]
fn an_index_that_lies_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("1.safetensors"), &[("a", Dtype::F32, &[2])]);
    for (file, why) in [("../1", "outside"), ("/1", "outside"), ("2", "is missing")] {
        let index = format!(r#"{{"weight_map": {{"b": "{file}.safetensors"}}}}"#);
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert!(open_error(folder.path()).contains(why), "{file}");
    }
}

#[test]
fn unusable_weights_are_explained() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let file = folder.join("model.safetensors");
    assert!(open_error(&folder.join("typo")).contains("typo"));
    fs::write(folder.join(".metadata"), "").unwrap();
    assert!(open_error(folder).contains("checkpoint import"));
    fs::write(&file, "version 1 of a pointer").unwrap();
    assert!(open_error(folder).contains("git lfs pull"));
    write(&file, &[("a", Dtype::I32, &[4])]);
    assert!(Weights::open(folder).unwrap().read_f32("a", 0, &mut [0.0]).unwrap_err().to_string().contains("is i32"));
    let whole = fs::read(&file).unwrap();
    for length in 0..whole.len() {
        fs::write(&file, &whole[..length]).unwrap();
        assert!(open_error(folder).contains("model.safetensors is damaged"), "{length}");
    }
}
