//! Going back, second jobs, and which checkpoints of a line stay.

use std::fs;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{
    Alone, Checkpoint, Contents, DType, Label, Lineage, Piece, Retention, Validation, Writer, abandon_others, list,
};

use crate::support::{Save, fast_tempdir, names, read_back};

fn marks(folder: &Path) -> Vec<(u64, u8)> {
    list(folder).unwrap().iter().map(|path| read_back(path).unwrap()).collect()
}

fn copy_checkpoint(from: &Path, folder: &Path) {
    let to = folder.join(from.file_name().unwrap());
    fs::create_dir_all(&to).unwrap();
    for name in names(from) {
        fs::copy(from.join(&name), to.join(&name)).unwrap();
    }
}

#[test]
fn going_back_sets_later_steps_aside_whole_and_retention_leaves_them_alone() {
    let root = fast_tempdir();
    let folder = root.path();
    for step in [2, 4, 6, 8] {
        Save::step(step).to(folder);
    }
    Save { parent: 2, mark: 60, ..Save::step(6) }.keep(1).to(folder);
    assert_eq!(names(folder), ["abandoned-1", "step-00000006"]);
    assert_eq!(marks(folder), [(6, 60)]);
    assert_eq!(marks(&folder.join("abandoned-1")), [(4, 4), (6, 6), (8, 8)]);
}

#[test]
fn a_copy_that_is_only_added_to_follows_the_live_line() {
    let run = fast_tempdir();
    let copy = fast_tempdir();
    for save in [Save::step(2), Save::step(4), Save::step(8), Save { parent: 2, mark: 50, ..Save::step(5) }] {
        copy_checkpoint(&save.to(run.path()).path, copy.path());
    }
    assert_eq!(marks(copy.path()), [(2, 2), (5, 50)]);
    Save::step(9).to(copy.path());
    assert_eq!(marks(&copy.path().join("abandoned-1")), [(4, 4), (8, 8)]);
}

#[test]
fn a_crash_while_steps_are_set_aside_leaves_the_old_end_or_the_new_one() {
    for failing in 0..12 {
        let root = fast_tempdir();
        let first = Save::step(2).to(root.path()).path;
        for step in [4, 6, 8] {
            Save::step(step).to(root.path());
        }
        let count = std::sync::atomic::AtomicUsize::new(0);
        let disk = Disk::watched(move |_| {
            if count.fetch_add(1, std::sync::atomic::Ordering::SeqCst) < failing {
                Ok(())
            } else {
                Err(std::io::Error::other("killed"))
            }
        });
        let outcome = abandon_others(&disk, root.path(), &Checkpoint::open(first).unwrap().lineage().resumed());
        let newest = read_back(root.path()).unwrap().0;
        assert!(newest == 2 || (newest == 8 && outcome.is_err()), "{failing}: {newest}");
        assert_eq!(outcome.is_ok(), failing == 11);
    }
}

#[test]
fn without_a_working_lock_the_first_job_to_commit_keeps_the_folder() {
    for resumes in [false, true] {
        let root = fast_tempdir();
        let base = resumes.then(|| Checkpoint::open(Save::step(1).to(root.path()).path).unwrap().lineage());
        let [mut first, mut second] = [(); 2].map(|()| {
            // Each job locks a file of its own, as on nodes whose locks do not reach each other.
            let _ = fs::remove_file(root.path().join(".flatshard-lock"));
            let mut writer = Writer::open(root.path(), &Alone, Disk::default()).unwrap();
            writer.claim(&Alone, &base.as_ref().map_or_else(Lineage::new_run, Lineage::resumed)).unwrap();
            writer
        });
        let alone = |step, mark| Save { ranks: 1, mark, ..Save::step(step) };
        alone(3, 30).with(&mut first, &Alone).unwrap();
        for step in [2, 3, 4] {
            assert!(alone(step, 99).with(&mut second, &Alone).unwrap_err().to_string().contains("another"));
        }
        alone(4, 40).keep(2).with(&mut first, &Alone).unwrap();
        assert_eq!(marks(root.path()), [(3, 30), (4, 40)]);
    }
}

/// The steps that remain after steps 1 to 9 were saved with these labels.
fn remaining(retention: Retention, label: impl Fn(u64) -> Label) -> Vec<u64> {
    let root = fast_tempdir();
    let mut writer = Writer::open(root.path(), &Alone, Disk::default()).unwrap();
    let pieces = &[Piece::flat("w", DType::U8, &[1], 0, &[0])];
    for step in 1..=9 {
        let contents =
            Contents { step, pieces, label: label(step), retention: Some(retention.clone()), ..Contents::default() };
        writer.save(&Alone, &contents).unwrap();
    }
    list(root.path()).unwrap().iter().map(|path| Checkpoint::open(path).unwrap().step()).collect()
}

#[test]
fn each_rule_keeps_its_own_checkpoints() {
    let plain = |_| Label::default();
    let last = |count| Retention { last: NonZeroUsize::new(count), ..Retention::default() };
    assert_eq!(remaining(Retention::default(), plain), Vec::from_iter(1..=9));
    assert_eq!(remaining(Retention { every: NonZeroU64::new(4), steps: vec![3], ..last(1) }, plain), [3, 4, 8, 9]);

    let timed = |step| Label { temporary: step % 3 != 1, validation: None };
    assert_eq!(remaining(Retention::default(), timed), [1, 4, 7, 8, 9]);
    assert_eq!(remaining(last(2), timed), [4, 7, 8, 9]);

    // The losses on the second set of data are all lower, and must not displace the best on the first.
    let evaluated = |step: u64| {
        let (data, loss) = if step < 6 { ("a", 10 + step.abs_diff(2)) } else { ("b", step.abs_diff(7)) };
        Label { temporary: false, validation: Some(Validation { loss: loss as f64, data: data.into() }) }
    };
    assert_eq!(remaining(Retention { best: 1, ..last(1) }, evaluated), [2, 7, 9]);
}
