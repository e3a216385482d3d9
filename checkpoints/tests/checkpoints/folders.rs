//! Who may write to a folder, and what is removed from it.

use std::fs;
use std::path::Path;

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{Alone, Contents, DType, ErrorKind, Lineage, Piece, Writer, find, list};

use crate::support::{Save, fast_tempdir, names, on_ranks, read_back};

fn open(folder: &Path) -> flatshard_checkpoints::Result<Writer> {
    Writer::open(folder, &Alone, Disk::default())
}

fn steps(folder: &Path) -> Vec<u64> {
    let step = |path: &Path| path.extension().is_none().then(|| path.to_str()?.rsplit('-').next()?.parse().ok());
    list(folder).unwrap().iter().map(|path| step(path).flatten().unwrap()).collect()
}

#[test]
fn the_newest_step_is_found_by_number_and_one_step_by_its_folder() {
    let root = fast_tempdir();
    assert!(find(root.path().join("none")).unwrap_err().to_string().contains("does not exist"));
    assert!(find(root.path()).unwrap_err().to_string().contains("there is no checkpoint"));
    let early = Save::step(99_999_999).to(root.path()).path;
    let late = Save::step(100_000_000).to(root.path()).path;
    assert_eq!((find(root.path()).unwrap(), find(&early).unwrap()), (late, early.clone()));
    assert!(open(&early).err().unwrap().to_string().contains("one step's checkpoint"));
}

#[test]
fn two_live_runs_cannot_share_a_folder() {
    let root = fast_tempdir();
    let first = open(root.path()).unwrap();
    for error in on_ranks(2, |ranks| Writer::open(root.path(), ranks, Disk::default()).err().unwrap()) {
        assert_eq!(error.kind(), ErrorKind::Checkpoint);
        assert!(error.to_string().contains(&format!("pid {}", std::process::id())), "{error}");
    }
    drop(first);
    assert!(open(root.path()).is_ok());
}

#[test]
fn a_fresh_run_and_one_from_elsewhere_leave_another_runs_checkpoints_alone() {
    let root = fast_tempdir();
    Save::step(1).to(root.path());
    let mut writer = open(root.path()).unwrap();
    assert!(writer.claim(&Alone, &Lineage::new_run()).unwrap_err().to_string().contains("another run"));
    let error = Save { mark: 9, ranks: 1, ..Save::step(1) }.with(&mut writer, &Alone).unwrap_err();
    assert!(error.to_string().contains("another run, up to step 1"), "{error}");
    assert_eq!(read_back(root.path()).unwrap(), (1, 1));
}

#[test]
fn a_different_local_disk_on_each_node_is_an_error_at_start() {
    let disks = [fast_tempdir(), fast_tempdir()];
    for error in on_ranks(2, |ranks| Writer::open(disks[ranks.rank()].path(), ranks, Disk::default()).err().unwrap()) {
        assert!(error.to_string().starts_with("rank 1: ") && error.to_string().contains("all nodes share"), "{error}");
    }
    assert_eq!(names(disks[0].path()), [""; 0]);
}

#[test]
fn keep_last_counts_only_whole_checkpoints() {
    let root = fast_tempdir();
    for step in [1, 2, 3] {
        Save::step(step).to(root.path());
    }
    fs::remove_file(root.path().join("step-00000003/rank-00001.safetensors")).unwrap();
    Save::step(4).keep(2).to(root.path());
    assert_eq!(steps(root.path()), [2, 3, 4]);
    Save::step(10).keep(1).to(root.path());
    assert_eq!(names(root.path()), ["step-00000010"]);
}

#[test]
fn keep_last_removes_nothing_that_flatshard_did_not_write_for_this_run() {
    let root = fast_tempdir();
    let other = fast_tempdir();
    let folder = root.path();
    let annotated = Save::step(3).to(folder).path;
    fs::create_dir(annotated.join("export")).unwrap();
    for path in [annotated.join("export/config.json"), annotated.join("notes.txt"), folder.join("step-00000003.log")] {
        fs::write(path, "mine").unwrap();
    }
    fs::rename(Save::step(4).to(folder).path, other.path().join("moved")).unwrap();
    std::os::unix::fs::symlink(other.path().join("moved"), folder.join("step-00000004")).unwrap();
    fs::rename(Save::step(1).to(&other.path().join("run")).path, folder.join("step-00000001")).unwrap();

    Save::step(5).keep(1).to(folder);
    Save::step(6).keep(1).to(folder);
    assert_eq!(steps(folder), [1, 4, 6]);
    assert_eq!(names(&annotated), ["export", "notes.txt"]);
    assert!(folder.join("step-00000003.log").exists() && annotated.join("export/config.json").exists());
    assert_eq!(read_back(&other.path().join("moved")).unwrap(), (4, 4));
}

#[test]
fn saving_a_step_again_keeps_other_files_and_sets_an_unreadable_checkpoint_aside() {
    let root = fast_tempdir();
    Save::step(1).to(root.path());
    let step = Save { ranks: 3, ..Save::step(2) }.to(root.path()).path;
    fs::write(step.join("notes.txt"), "mine").unwrap();
    Save { mark: 20, ranks: 1, ..Save::step(2) }.to(root.path());
    assert_eq!(names(&step), ["manifest.json", "mark.bin", "notes.txt", "rank-00000.safetensors"]);

    fs::write(step.join("manifest.json"), "damaged").unwrap();
    Save { mark: 21, ..Save::step(2) }.to(root.path());
    assert_eq!(names(root.path()), ["abandoned-1", "step-00000001", "step-00000002"]);
    assert!(root.path().join("abandoned-1/step-00000002/notes.txt").exists());
    assert_eq!(read_back(root.path()).unwrap(), (2, 21));
}

#[test]
fn contents_that_could_not_be_read_back_are_never_committed() {
    let piece = |shape: &[u64], start, count: usize| Piece::flat("w", DType::U8, shape, start, &[0; 8][..count]);
    let whole = || vec![piece(&[4], 0, 4)];
    for (pieces, file, cause) in [
        (vec![piece(&[4], 0, 3)], "a", "lacks elements 3..4"),
        (vec![piece(&[4], 0, 3), piece(&[4], 2, 2)], "a", "overlap at element 2"),
        (vec![piece(&[4], 0, 5)], "a", "in a box of 4 elements"),
        (vec![piece(&[4], 0, 0)], "a", "only 0 of its 4"),
        (vec![piece(&[4], 0, 2), piece(&[2, 2], 2, 2)], "a", "both as u8 [4] and as u8 [2, 2]"),
        (vec![Piece { dtype: DType::F32, ..piece(&[1], 0, 3) }], "a", "no piece of w"),
        (whole(), "../a", "no plain file name"),
        (whole(), "Manifest.json", "taken"),
        (whole(), "rank-00007.safetensors", "taken"),
    ] {
        let root = fast_tempdir();
        let contents = Contents { pieces: &pieces, files: &[(file, b"")], ..Contents::default() };
        let error = open(root.path()).unwrap().save(&Alone, &contents).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(names(root.path()), [""; 0]);
    }
}

#[test]
fn ranks_that_save_different_steps_are_refused() {
    let root = fast_tempdir();
    let errors = on_ranks(2, |ranks| {
        let mut writer = Writer::open(root.path(), ranks, Disk::default()).unwrap();
        Save::step(ranks.rank() as u64).with(&mut writer, ranks).unwrap_err().to_string()
    });
    assert_eq!(errors, ["rank 0 saves step 0, and rank 1 step 1"; 2]);
}
