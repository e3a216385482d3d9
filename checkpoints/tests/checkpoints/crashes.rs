//! A failure, a kill and a simulated power cut at every file operation of a save.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use flatshard_checkpoints::disk::{Disk, Operation};
use flatshard_checkpoints::{Alone, Writer, abandoned, list};

use crate::support::{Save, fast_tempdir, names, read_back};

/// Saves that went before, and the one that is disturbed.
fn scenarios() -> Vec<(Vec<Save>, Save)> {
    let again = Save { mark: 99, ranks: 3, ..Save::step(2) };
    vec![
        (vec![], Save::step(1)),
        (vec![Save::step(1)], Save::step(2).keep(1)),
        (vec![Save::step(1), Save::step(2)], Save::step(3).keep(2)),
        (vec![Save::step(2)], again),
        (vec![Save::step(1), Save::step(2)], again.keep(1)),
        (vec![Save::step(1), Save::step(2), Save::step(3)], Save { parent: 1, ..again }),
    ]
}

/// Checks that every checkpoint is whole and that the newest is the one before `save` or its own, and then that
/// opening the folder leaves nothing but those checkpoints. Returns whether `save` took effect.
fn check_and_recover(folder: &Path, before: &[Save], save: Save) -> bool {
    let found = || list(folder).unwrap().iter().map(|path| read_back(path).unwrap()).collect::<Vec<_>>();
    let checkpoints = found();
    let committed = checkpoints.last() == Some(&(save.step, save.mark));
    if !committed {
        assert_eq!(checkpoints, before.iter().map(|save| (save.step, save.mark)).collect::<Vec<_>>());
    }
    let mut writer = Writer::open(folder, &Alone, Disk::default()).unwrap();
    assert_eq!(writer.take_warnings(), [""; 0]);
    assert_eq!(found(), checkpoints);
    if save.parent == save.step {
        assert_eq!(names(folder), checkpoints.iter().map(|(step, _)| format!("step-{step:08}")).collect::<Vec<_>>());
        return committed;
    }
    // Going back loses nothing, wherever it lies now.
    let places = abandoned(folder).unwrap().into_iter().chain([folder.to_owned()]);
    let paths = places.flat_map(|place| names(&place).into_iter().map(move |name| place.join(name)));
    let all: Vec<_> = paths.filter_map(|path| read_back(&path).ok()).collect();
    assert!(before.iter().all(|save| all.contains(&(save.step, save.mark))), "{all:?}");
    committed
}

/// Runs each scenario with operation 0, 1, 2, … failing, and with all later ones too if `for_good`.
fn fail_each_operation(for_good: bool) {
    for (before, save) in scenarios() {
        let mut refused = 0;
        for failing in 0.. {
            let root = fast_tempdir();
            let folder = root.path().join("run");
            for save in before.iter() {
                let _ = save.to(&folder);
            }
            let count = Arc::new(AtomicUsize::new(0));
            let counter = count.clone();
            let disk = Disk::watched(move |_| match counter.fetch_add(1, Ordering::SeqCst) {
                index if index == failing || (for_good && index > failing) => Err(io::ErrorKind::StorageFull.into()),
                _ => Ok(()),
            });
            let results = save.on(&folder, &disk);
            let committed = check_and_recover(&folder, &before, save);
            match &results[0] {
                Ok(_) => assert!(committed && results.iter().all(Result::is_ok), "operation {failing}"),
                Err(error) => {
                    assert!(error.to_string().contains("free some space"), "{error}");
                    assert!(results.iter().all(|result| result.as_ref().err() == Some(error)), "{results:?}");
                    refused += 1;
                }
            }
            assert_eq!(read_back(&Save::step(9).to(&folder).path).unwrap(), (9, 9));
            if count.load(Ordering::SeqCst) <= failing {
                break;
            }
        }
        assert!(refused > 30, "only {refused} operations could fail the save");
    }
}

#[test]
fn a_full_disk_at_any_operation_fails_all_ranks_and_spares_older_checkpoints() {
    fail_each_operation(false);
}

#[test]
fn a_kill_at_any_operation_leaves_the_last_committed_checkpoint() {
    fail_each_operation(true);
}

/// A disk that promises no more than POSIX: each unsynced change of a name may or may not have happened, in any
/// mix, and any amount of a file's unsynced bytes may be gone.
#[derive(Clone, Default)]
struct SimulatedDisk {
    nodes: Vec<Node>,
    paths: BTreeMap<PathBuf, usize>,
    /// Each sets or clears some names at once.
    unsynced: Vec<Vec<Name>>,
}

/// A folder, a name in it, and the node that it stands for from now on.
type Name = (usize, PathBuf, Option<usize>);

#[derive(Clone)]
enum Node {
    File { bytes: Vec<u8>, synced: usize },
    Folder { synced: BTreeMap<PathBuf, usize> },
}

impl SimulatedDisk {
    fn new(root: &Path) -> Self {
        let nodes = vec![Node::Folder { synced: BTreeMap::new() }];
        Self { nodes, paths: BTreeMap::from([(root.to_owned(), 0)]), unsynced: Vec::new() }
    }

    fn change(&mut self, names: &[(&Path, Option<usize>)]) {
        let name =
            |&(path, node): &(&Path, _)| (self.paths[path.parent().unwrap()], path.file_name().unwrap().into(), node);
        self.unsynced.push(names.iter().map(name).collect());
    }

    fn create(&mut self, path: &Path, node: Node) {
        self.paths.insert(path.to_owned(), self.nodes.len());
        self.change(&[(path, Some(self.nodes.len()))]);
        self.nodes.push(node);
    }

    fn apply(&mut self, operation: Operation<'_>) {
        match operation {
            Operation::CreateFolder(path) => self.create(path, Node::Folder { synced: BTreeMap::new() }),
            Operation::CreateFile(path) => self.create(path, Node::File { bytes: Vec::new(), synced: 0 }),
            Operation::Append(path, more) => match &mut self.nodes[self.paths[path]] {
                Node::File { bytes, .. } => bytes.extend(more),
                Node::Folder { .. } => panic!("{path:?} is a folder"),
            },
            Operation::Sync(path) => {
                let node = self.paths[path];
                match &mut self.nodes[node] {
                    Node::File { bytes, synced } => *synced = bytes.len(),
                    Node::Folder { .. } => self.make_durable(|change| change.iter().any(|name| name.0 == node)),
                }
            }
            Operation::Rename(from, to) => {
                self.change(&[(from, None), (to, Some(self.paths[from]))]);
                let moved = |path: PathBuf| path.strip_prefix(from).map_or(path.clone(), |rest| to.join(rest));
                self.paths = std::mem::take(&mut self.paths).into_iter().map(|(path, id)| (moved(path), id)).collect();
            }
            Operation::Remove(path) => {
                self.change(&[(path, None)]);
                self.paths.remove(path);
            }
        }
    }

    fn make_durable(&mut self, mut chosen: impl FnMut(&[Name]) -> bool) {
        for (folder, name, node) in self.unsynced.extract_if(.., |change| chosen(change)).flatten() {
            let Node::Folder { synced } = &mut self.nodes[folder] else { panic!() };
            match node {
                Some(node) => synced.insert(name, node),
                None => synced.remove(&name),
            };
        }
    }

    /// Writes what the disk holds after a power cut. `survives` decides about each unsynced change.
    fn cut_power(&self, root: &Path, survives: &mut dyn FnMut() -> bool) {
        let mut after = self.clone();
        after.make_durable(|_| survives());
        after.write_out(0, root, survives);
    }

    fn write_out(&self, node: usize, path: &Path, survives: &mut dyn FnMut() -> bool) {
        match &self.nodes[node] {
            Node::File { bytes, synced } => {
                let length = if survives() {
                    bytes.len()
                } else if survives() {
                    (bytes.len() + synced) / 2
                } else {
                    *synced
                };
                fs::write(path, &bytes[..length]).unwrap();
            }
            Node::Folder { synced } => {
                fs::create_dir_all(path).unwrap();
                for (name, &node) in synced.iter() {
                    self.write_out(node, &path.join(name), survives);
                }
            }
        }
    }
}

/// Cuts the power at each operation of each scenario, on a disk that drops the syncs of the paths that it `ignores`.
fn cut_power_at_each_operation(ignores: fn(&Path) -> bool) {
    for (before, save) in scenarios() {
        let root = fast_tempdir();
        let folder = root.path().join("runs/demo");
        let history = Arc::new(Mutex::new(vec![SimulatedDisk::new(root.path())]));
        let recorded = history.clone();
        let disk = Disk::watched(move |operation| {
            let mut history = recorded.lock().unwrap();
            let mut next = history.last().unwrap().clone();
            if !matches!(operation, Operation::Sync(path) if ignores(path)) {
                next.apply(operation);
            }
            history.push(next);
            Ok(())
        });
        for save in before.iter() {
            assert!(save.on(&folder, &disk)[0].is_ok());
        }
        let start = history.lock().unwrap().len() - 1;
        assert!(save.on(&folder, &disk)[0].is_ok());

        let history = history.lock().unwrap();
        let mut outcomes = BTreeSet::new();
        for (moment, disk) in history.iter().enumerate().skip(start) {
            // Nothing unsynced survives, then everything, then random mixes.
            for mix in 0..10 {
                let mut random = DefaultHasher::new();
                let after = fast_tempdir();
                disk.cut_power(after.path(), &mut || {
                    (moment, mix).hash(&mut random);
                    mix == 1 || (mix > 1 && random.finish() & 1 == 1)
                });
                let committed = check_and_recover(&after.path().join("runs/demo"), &before, save);
                assert!(committed || moment + 1 < history.len(), "a save that had returned was lost");
                outcomes.insert(committed);
            }
        }
        assert_eq!(outcomes.len(), 2);
    }
}

#[test]
fn a_power_cut_at_any_operation_leaves_the_last_committed_checkpoint() {
    cut_power_at_each_operation(|_| false);
}

#[test]
fn the_simulated_power_cut_notices_each_sync_that_is_left_out() {
    let omissions: [fn(&Path) -> bool; 6] = [
        |path| path.ends_with("rank-00001.safetensors"),
        |path| path.ends_with("manifest.json"),
        |path| path.ends_with("runs"),
        |path| path.ends_with("demo"),
        |path| path.ends_with("step-00000001"),
        |path| path.is_dir() && path.to_string_lossy().contains("partial"),
    ];
    for (index, ignores) in omissions.into_iter().enumerate() {
        assert!(std::panic::catch_unwind(|| cut_power_at_each_operation(ignores)).is_err(), "omission {index}");
    }
}

#[test]
fn a_straggler_of_a_killed_save_cannot_write_into_the_next_one() {
    let root = fast_tempdir();
    let folder = root.path();
    Save::step(2).to(folder);
    // Rank 1 is too slow to start its shard before the run dies.
    let late = Arc::new(Mutex::new(Vec::new()));
    let noted = late.clone();
    let slow = Disk::watched(move |operation| {
        let mut noted = noted.lock().unwrap();
        if let Operation::CreateFile(path) = operation {
            noted.extend(path.ends_with("rank-00001.safetensors").then(|| path.to_owned()));
        }
        // The first such file is the probe of the folder.
        if noted.len() == 2 { Err(io::Error::other("killed")) } else { Ok(()) }
    });
    assert!(Save { mark: 50, ..Save::step(2) }.on(folder, &slow)[0].is_err());
    assert_eq!(read_back(folder).unwrap(), (2, 2));

    let late = late.lock().unwrap()[1].clone();
    let straggling = Disk::watched(move |_| {
        let _ = fs::write(&late, "late");
        Ok(())
    });
    assert!(Save { mark: 60, ..Save::step(2) }.on(folder, &straggling)[0].is_ok());
    assert_eq!(read_back(folder).unwrap(), (2, 60));
}
