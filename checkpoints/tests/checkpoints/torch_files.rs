//! PyTorch's files for tests: real ones, which `scripts/torch_checkpoints.py` wrote, and made-up ones, which can lie.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use flatshard_checkpoints::{Checkpoint, ImportModel};
use safetensors::SafeTensors;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::fast_tempdir;

pub fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/imports").join(name)
}

/// A real checkpoint's folder, unpacked, and its model.
pub fn fixture(writer: &str) -> (TempDir, ImportModel) {
    let folder = fast_tempdir();
    let archive = fixture_path(&format!("{writer}.tar.gz"));
    assert!(Command::new("tar").arg("-xzf").arg(archive).current_dir(&folder).status().unwrap().success());
    let full = fs::read(folder.path().join("full.safetensors")).unwrap();
    let mut parameters = Vec::new();
    for (name, tensor) in SafeTensors::deserialize(&full).unwrap().tensors() {
        parameters.extend(name.strip_prefix("weights/").map(|name| (name.to_owned(), tensor.shape().to_vec())));
    }
    parameters.sort();
    let config = fs::read_to_string(folder.path().join("model/config.json")).unwrap();
    (folder, ImportModel { name: "tiny".into(), config, files: Vec::new(), parameters })
}

pub fn read_all(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let mut values = vec![0.0; checkpoint.tensor(name).expect(name).elements() as usize];
    checkpoint.read_f32(name, 0, &mut values).unwrap();
    values
}

pub fn json_file(checkpoint: &Checkpoint, name: &str) -> Value {
    serde_json::from_slice(&checkpoint.file(name).unwrap().unwrap()).unwrap()
}

/// The opcodes that push one value.
pub type Pickled = Vec<u8>;

pub fn text(text: &str) -> Pickled {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

pub fn int(number: u64) -> Pickled {
    [&b"\x8a\x08"[..], &number.to_le_bytes()].concat()
}

pub fn float(number: f64) -> Pickled {
    [&b"G"[..], &number.to_be_bytes()].concat()
}

pub fn tuple(items: &[Pickled]) -> Pickled {
    [&b"("[..], &items.concat(), b"t"].concat()
}

pub fn sizes(sides: &[u64]) -> Pickled {
    tuple(&Vec::from_iter(sides.iter().map(|&side| int(side))))
}

pub fn dict(keys_and_values: &[Pickled]) -> Pickled {
    [&b"}("[..], &keys_and_values.concat(), b"u"].concat()
}

pub fn class(module: &str, name: &str) -> Pickled {
    format!("c{module}\n{name}\n").into_bytes()
}

pub fn call(module: &str, name: &str, args: &[Pickled]) -> Pickled {
    [class(module, name), tuple(args), b"R".into()].concat()
}

pub fn object(module: &str, name: &str, fields: &[(&str, Pickled)]) -> Pickled {
    let state = Vec::from_iter(fields.iter().flat_map(|(name, value)| [text(name), value.clone()]));
    [call(module, name, &[]), dict(&state), b"b".into()].concat()
}

fn record(name: &str, fields: &[(&str, Pickled)]) -> Pickled {
    object("torch.distributed.checkpoint.metadata", name, fields)
}

/// A view of the archive's storage.
pub fn view(offset: u64, shape: &[u64], strides: &[u64]) -> Pickled {
    let storage = tuple(&[text("storage"), class("torch", "FloatStorage"), text("0"), text("cpu"), int(0)]);
    let args = [[storage, b"Q".into()].concat(), int(offset), sizes(shape), sizes(strides)];
    call("torch._utils", "_rebuild_tensor_v2", &args)
}

/// What `torch.save` would write of this value, with one storage.
pub fn archive(value: &[u8], storage: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut zip = rawzip::ZipArchiveWriter::new(&mut bytes);
    let pickle = [b"\x80\x02", value, b"."].concat();
    for (name, data) in [("archive/data.pkl", &pickle[..]), ("archive/data/0", bytemuck::cast_slice(storage))] {
        let (mut entry, config) = zip.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(data).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    zip.finish().unwrap();
    bytes
}

/// A chunk's offsets, its sizes and its archive.
pub type Chunk = (Vec<u64>, Vec<u64>, Vec<u8>);

/// A distributed checkpoint that is being made up.
#[derive(Clone)]
pub struct Dcp {
    pub file: &'static str,
    data: Vec<u8>,
    items: Vec<Pickled>,
    places: Vec<Pickled>,
}

impl Dcp {
    pub fn new() -> Self {
        Self { file: "__0_0.distcp", data: Vec::new(), items: Vec::new(), places: Vec::new() }
    }

    fn store(&mut self, key: &str, offset: Pickled, archive: &[u8]) {
        let fields = [
            ("relative_path", text(self.file)),
            ("offset", int(self.data.len() as u64)),
            ("length", int(archive.len() as u64)),
        ];
        self.places.push(record("MetadataIndex", &[("fqn", text(key)), ("offset", offset)]));
        self.places.push(object("torch.distributed.checkpoint.filesystem", "_StorageInfo", &fields));
        self.data.extend(archive);
    }

    pub fn value(&mut self, key: &str, value: &[u8]) -> &mut Self {
        self.store(key, b"N".into(), &archive(value, &[]));
        self.items.extend([text(key), record("BytesStorageMetadata", &[])]);
        self
    }

    pub fn chunks(&mut self, key: &str, shape: &[u64], chunks: &[Chunk]) -> &mut Self {
        let mut listed = Vec::new();
        for (offsets, sides, archive) in chunks {
            self.store(key, sizes(offsets), archive);
            listed.push(record("ChunkStorageMetadata", &[("offsets", sizes(offsets)), ("sizes", sizes(sides))]));
        }
        let entry = record("TensorStorageMetadata", &[("size", sizes(shape)), ("chunks", tuple(&listed))]);
        self.items.extend([text(key), entry]);
        self
    }

    /// One whose elements count up from `first`.
    pub fn tensor(&mut self, key: &str, shape: &[u64], first: u32) -> &mut Self {
        let strides = Vec::from_iter((0..shape.len()).map(|axis| shape[axis + 1..].iter().product()));
        let values = counting(first..first + shape.iter().product::<u64>() as u32);
        self.chunks(key, shape, &[(vec![0; shape.len()], shape.into(), archive(&view(0, shape, &strides), &values))])
    }

    /// Into `source` in a new folder.
    pub fn write(&self) -> TempDir {
        let folder = fast_tempdir();
        let source = folder.path().join("source");
        let root = record(
            "Metadata",
            &[
                ("state_dict_metadata", dict(&self.items)),
                ("storage_data", dict(&self.places)),
                ("planner_data", dict(&self.items)),
            ],
        );
        fs::create_dir(&source).unwrap();
        fs::write(source.join(".metadata"), [root, b".".into()].concat()).unwrap();
        fs::write(source.join("__0_0.distcp"), &self.data).unwrap();
        folder
    }
}

pub fn counting(numbers: impl IntoIterator<Item = u32>) -> Vec<f32> {
    numbers.into_iter().map(|number| number as f32).collect()
}

/// A model of two heads of four rows, with only these parameters.
pub fn model(model_type: &str, parameters: &[(&str, &[usize])]) -> ImportModel {
    ImportModel {
        name: "tiny".into(),
        config: format!(r#"{{"model_type": "{model_type}", "num_attention_heads": 2, "head_dim": 4}}"#),
        files: Vec::new(),
        parameters: parameters.iter().map(|&(name, shape)| (name.into(), shape.into())).collect(),
    }
}

/// Imports `source` in this folder to `out` in it.
pub fn import_in(folder: &TempDir, model: &ImportModel) -> Result<flatshard_checkpoints::Imported, String> {
    let outcome = flatshard_checkpoints::import(&folder.path().join("source"), &folder.path().join("out"), model);
    outcome.map_err(|error| error.to_string())
}

#[track_caller]
pub fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}
