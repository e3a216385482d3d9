//! PyTorch files that lie. Each must give an error or the true values, at once and in little memory.

use std::fs;

use flatshard_checkpoints::hf::Weights;
use flatshard_checkpoints::{Checkpoint, Imported};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use tempfile::TempDir;

use crate::fuzz::under_memory_cap;
use crate::support::{cases, fast_tempdir};
use crate::torch_files::{
    Chunk, Dcp, Pickled, archive, assert_says, call, counting, dict, fixture, fixture_path, import_in, model, read_all,
    text, view,
};

const EMBEDDING: &str = "model.embed_tokens.weight";

fn import_capped(folder: &TempDir) -> Result<Imported, String> {
    under_memory_cap(|| import_in(folder, &model("llama", &[(EMBEDDING, &[4, 2])])))
}

fn rows(first: u64, tensor: &[u8]) -> Chunk {
    (vec![first, 0], vec![2, 2], archive(tensor, &counting(0..8)))
}

fn honest() -> Dcp {
    let mut source = Dcp::new();
    source.chunks(EMBEDDING, &[4, 2], &[rows(0, &view(0, &[2, 2], &[2, 1])), rows(2, &view(4, &[2, 2], &[2, 1]))]);
    source
}

fn error_with_metadata(pickle: &[u8]) -> String {
    let folder = honest().write();
    fs::write(folder.path().join("source/.metadata"), pickle).unwrap();
    import_capped(&folder).unwrap_err()
}

#[test]
fn call_of_a_function_is_refused_or_inert() {
    let marker = fast_tempdir();
    let path = marker.path().join("made");
    let make_folder = call("os", "mkdir", &[text(path.to_str().unwrap())]);
    assert_says(&error_with_metadata(&make_folder), &["\"os.mkdir\"", "nothing in it was run"]);

    let mut source = Dcp::new();
    source.chunks(EMBEDDING, &[4, 2], &[rows(0, &make_folder), rows(2, &make_folder)]);
    assert_says(&import_capped(&source.write()).unwrap_err(), &["\"os.mkdir\""]);

    fs::write(marker.path().join("pytorch_model.bin"), archive(&dict(&[text("w"), make_folder.clone()]), &[])).unwrap();
    assert_says(&Weights::open(&marker).unwrap_err().to_string(), &["\"os.mkdir\""]);

    import_capped(&honest().value("args", &make_folder).write()).unwrap();
    assert!(!path.exists());
}

#[test]
fn sizes_that_lie_are_refused() {
    assert_says(&error_with_metadata(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"), &["cut short"]);
    assert_says(&error_with_metadata(b"Nr\xff\xff\xff\xff."), &["where its chunks lie"]);
    assert_says(&error_with_metadata(&[b'('; 100_000]), &["nested more than 256"]);

    let top = view(0, &[2, 2], &[2, 1]);
    let lies: [(&[u64], Chunk, &str); 7] = [
        (&[1 << 62, 1 << 62], rows(2, &top), "do not fill it"),
        (&[4, 2], rows(3, &top), "do not fill it"),
        (&[4, 2], rows(1, &top), "overlap"),
        (&[4, 2], rows(2, &view(5, &[2, 2], &[2, 1])), "beyond its storage"),
        (&[4, 2], rows(2, &view(0, &[2, 2], &[1 << 62, 1 << 62])), "beyond its storage"),
        (&[4, 2], rows(2, &view(0, &[1 << 62, 2], &[0, 0])), "other shapes"),
        (&[4, 2], (vec![2, 0], vec![2, 2], b"PK and no more".into()), "ZIP archive"),
    ];
    for (shape, second, message) in lies {
        let folder = Dcp::new().chunks(EMBEDDING, shape, &[rows(0, &top), second]).write();
        assert_says(&import_capped(&folder).unwrap_err(), &[message]);
    }
}

#[test]
fn path_that_leaves_the_folder_is_refused() {
    for file in ["../source/__0_0.distcp", "/__0_0.distcp"] {
        let mut source = Dcp::new();
        source.file = file;
        assert_says(
            &import_capped(&source.tensor(EMBEDDING, &[4, 2], 0).write()).unwrap_err(),
            &["outside the folder"],
        );
    }
}

#[test]
fn memo_bombs_and_deep_values_cost_little() {
    // Each tuple holds the one before it 1,000 times.
    let level: Pickled = [&b"q\x000("[..], &b"h\x00".repeat(1000), b"t"].concat();
    let bomb = [b"N".into(), level.repeat(30)].concat();
    assert_says(&error_with_metadata(&[&bomb[..], b"."].concat()), &["where its chunks lie"]);
    let folder = honest().value("args", &bomb).write();
    assert_says(&import_capped(&folder).unwrap_err(), &["unfolds to more than"]);

    let deep = [&b"N"[..], &[0x85; 50_000]].concat();
    let holds_itself = b"]q\x00h\x00a";
    import_capped(&honest().value("args", &deep).value("iteration", holds_itself).write()).unwrap();
}

fn edits() -> impl Strategy<Value = Vec<(Index, u8)>> {
    vec((any::<Index>(), prop_oneof![any::<u8>(), select(vec![0, 1, 2, 0x7f, 0xff])]), 1..4)
}

fn edited(mut bytes: Vec<u8>, edits: &[(Index, u8)]) -> Vec<u8> {
    for (at, byte) in edits {
        *at.get_mut(&mut bytes) = *byte;
    }
    bytes
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn damaged_checkpoint_gives_an_error_or_the_true_values(
        file in select(vec![".metadata", "__0_0.distcp"]),
        edits in edits(),
    ) {
        let folder = honest().write();
        let path = folder.path().join("source").join(file);
        fs::write(&path, edited(fs::read(&path).unwrap(), &edits)).unwrap();
        if let Ok(imported) = import_capped(&folder) {
            let checkpoint = Checkpoint::open(imported.path).unwrap();
            prop_assert_eq!(read_all(&checkpoint, &format!("weights/{EMBEDDING}")), counting(0..8));
        }
    }

    /// The second file has right checksums, so its faults reach the pickle's reader.
    #[test]
    fn damaged_bin_never_panics(edits in edits()) {
        let real = edited(fs::read(fixture_path("bin/pytorch_model.bin")).unwrap(), &edits);
        let forged = archive(&edited(dict(&[text("w"), view(1, &[2, 3], &[1, 2])]), &edits), &counting(0..8));
        let folder = fast_tempdir();
        for bytes in [real, forged] {
            fs::write(folder.path().join("pytorch_model.bin"), bytes).unwrap();
            under_memory_cap(|| {
                let Ok(weights) = Weights::open(&folder) else { return };
                for tensor in weights.tensors() {
                    weights.read_f32(&tensor.name, 0, &mut vec![0.0; tensor.elements().min(64)]).unwrap();
                }
            });
        }
    }
}

#[test]
fn damaged_metadata_of_megatron_never_panics() {
    let (folder, model) = fixture("megatron");
    let path = folder.path().join("source/iter_0000003/.metadata");
    let bytes = fs::read(&path).unwrap();
    proptest!(cases(20), |(edits in edits())| {
        fs::write(&path, edited(bytes.clone(), &edits)).unwrap();
        let _ = import_in(&folder, &model);
        let _ = fs::remove_dir_all(folder.path().join("out"));
    });
}
