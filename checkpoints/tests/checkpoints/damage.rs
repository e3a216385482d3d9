//! Files that are missing, short, changed or from another step.

use std::fs;
use std::path::Path;

use flatshard_checkpoints::{Checkpoint, ErrorKind};

use crate::support::{Save, fast_tempdir, names, read_back};

/// Both a load and a verification must fail, and name the file.
fn assert_names(folder: &Path, file: &str) -> String {
    let error = read_back(folder).unwrap_err();
    assert!(error.to_string().contains(file), "{error}");
    let errors = Checkpoint::open(folder).map_or_else(|error| vec![error], |found| found.verify(&mut |_| ()));
    assert!(errors.len() == 1 && errors[0].to_string().contains(file), "{errors:?}");
    error.to_string()
}

#[test]
fn every_flipped_bit_of_every_file_is_found() {
    let root = fast_tempdir();
    let step = Save::step(1).to(root.path()).path;
    for name in names(&step) {
        let whole = fs::read(step.join(&name)).unwrap();
        for bit in 0..whole.len() * 8 {
            let mut changed = whole.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            fs::write(step.join(&name), changed).unwrap();
            assert_names(root.path(), &name);
        }
        fs::write(step.join(&name), whole).unwrap();
    }
    assert_eq!(read_back(root.path()).unwrap(), (1, 1));
}

#[test]
fn missing_short_and_long_files_are_named_and_no_older_step_is_taken_in_silence() {
    let root = fast_tempdir();
    Save::step(1).to(root.path());
    let step = Save::step(2).to(root.path()).path;
    for name in names(&step) {
        let path = step.join(&name);
        let whole = fs::read(step.join(&name)).unwrap();
        for bytes in (0..whole.len()).map(|length| whole[..length].to_vec()).chain([[&whole[..], b" "].concat()]) {
            fs::write(&path, bytes).unwrap();
            assert_names(root.path(), &name);
        }
        fs::remove_file(&path).unwrap();
        assert!(assert_names(root.path(), &name).contains("is missing"));
        assert_eq!(read_back(root.path()).unwrap_err().kind(), ErrorKind::DamagedCheckpoint);
        fs::write(path, whole).unwrap();
    }
}

#[test]
fn a_shard_from_another_step_or_run_is_named() {
    let root = fast_tempdir();
    let other = fast_tempdir();
    let first = Save::step(1).to(root.path()).path;
    let second = Save::step(2).to(root.path()).path;
    let shard = "rank-00001.safetensors";
    fs::copy(first.join(shard), second.join(shard)).unwrap();
    assert!(assert_names(root.path(), shard).contains("it comes from step 1, not 2"));
    fs::copy(Save { mark: 7, ..Save::step(2) }.to(other.path()).path.join(shard), second.join(shard)).unwrap();
    assert!(assert_names(root.path(), shard).contains("checksum"));
}

#[test]
fn verify_names_all_damaged_files_and_counts_all_bytes_of_a_whole_checkpoint() {
    let root = fast_tempdir();
    let saved = Save { ranks: 3, ..Save::step(1) }.to(root.path());
    let checkpoint = Checkpoint::open(root.path()).unwrap();
    let mut done = 0;
    assert_eq!(checkpoint.verify(&mut |bytes| done += bytes), []);
    assert_eq!(done, checkpoint.bytes());
    assert_eq!(done + fs::metadata(saved.path.join("manifest.json")).unwrap().len(), saved.bytes);
    for rank in [0, 2] {
        fs::write(saved.path.join(format!("rank-0000{rank}.safetensors")), "").unwrap();
    }
    assert_eq!(Checkpoint::open(root.path()).unwrap().verify(&mut |_| ()).len(), 2);
}

#[test]
fn a_newer_version_is_refused_by_name() {
    let root = fast_tempdir();
    let step = Save::step(1).to(root.path()).path;
    fs::write(step.join("manifest.json"), "{\"format\":\"flatshard-checkpoint\",\"version\":2,\n\"new\":1}").unwrap();
    let error = Checkpoint::open(root.path()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Checkpoint);
    assert!(error.to_string().contains("format version 2") && error.to_string().contains("newer flatshard"), "{error}");
}
