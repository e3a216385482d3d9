//! The data cache, exports and checkpoints on folders that many processes share, and whose locks do not work.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use crate::support::{Folder, fail, succeed};

pub const WITHOUT_LOCKS: [&str; 2] = ["localflock", "no locks"];
const EVAL: &str =
    "eval --json --nproc-per-node 1 --threads 1 --data-path notes.jsonl --eval-iters 2 --data-cache-path cache";

/// Has the command see a file system of this kind.
pub fn on(kind: &str, folder: &Folder, mut command: Command) -> Command {
    let library = folder.path("file_system.so");
    if !library.exists() {
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/train/file_system.c");
        succeed(Command::new("cc").args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(&library));
    }
    command.env("LD_PRELOAD", library).env("FILE_SYSTEM", kind);
    command
}

pub fn all_at_once(commands: impl IntoIterator<Item = Command>) -> Vec<Output> {
    let start = |mut command: Command| command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let children: Vec<_> = commands.into_iter().map(start).collect();
    children.into_iter().map(|child| child.wait_with_output().unwrap()).collect()
}

fn with_notes() -> Folder {
    let folder = Folder::new();
    folder.write("notes.jsonl", String::from_iter((0..3000).map(|n| format!("{{\"text\": \"note {n} of many\"}}\n"))));
    folder
}

fn entries(folder: &Folder) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder.path("cache")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).collect()
}

fn cached_files(folder: &Folder) -> Vec<Vec<u8>> {
    folder.contents("cache").into_iter().filter(|(name, _)| !name.contains("hashes-")).map(|(_, bytes)| bytes).collect()
}

#[test]
fn many_jobs_fill_one_data_cache_as_one_alone_does() {
    let alone = with_notes();
    let expected = succeed(&mut alone.command(EVAL)).0;
    for kind in WITHOUT_LOCKS {
        let folder = with_notes();
        for output in all_at_once((0..6).map(|_| on(kind, &folder, folder.command(EVAL)))) {
            assert!(output.stdout == expected.as_bytes(), "{kind}: {output:?}");
        }
        assert!(cached_files(&folder) == cached_files(&alone), "{kind}");
    }
}

#[test]
fn a_cached_file_that_is_cut_short_or_gone_is_made_again() {
    let folder = with_notes();
    let expected = succeed(&mut folder.command(EVAL)).0;
    let whole = cached_files(&folder);
    for (name, length) in [("text.bin", Some(1000)), ("text.idx", Some(320)), ("files.idx", None)] {
        let file = entries(&folder)[0].join(name);
        length
            .map_or_else(|| fs::remove_file(&file), |length| File::options().write(true).open(&file)?.set_len(length))
            .unwrap();
        assert_eq!(succeed(&mut folder.command(EVAL)).0, expected);
        assert!(cached_files(&folder) == whole, "{name}");
    }
}

#[test]
fn a_finished_entry_removes_what_an_interrupted_job_left_of_it() {
    let folder = with_notes();
    folder.run(EVAL);
    let entry = entries(&folder).remove(0);
    fs::rename(&entry, entry.with_extension("partial-killed")).unwrap();
    folder.run(EVAL);
    assert_eq!(entries(&folder), [entry]);
}

#[test]
fn the_tokens_of_a_file_that_others_cannot_read_are_private() {
    for (of_file, of_folder, is_private) in [(0o644, 0o755, false), (0o640, 0o755, true), (0o644, 0o750, true)] {
        let folder = with_notes();
        fs::set_permissions(folder.path("notes.jsonl"), Permissions::from_mode(of_file)).unwrap();
        fs::set_permissions(folder.path("."), Permissions::from_mode(of_folder)).unwrap();
        folder.run(EVAL);
        let mode = |path: PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        // A public entry has the mode of any new folder.
        assert_eq!(mode(entries(&folder).remove(0)), if is_private { 0o700 } else { mode(folder.path("cache")) });
    }
}

#[test]
fn exports_that_race_leave_one_whole_model_or_an_error() {
    let folder = Folder::new();
    for seed in 0..2 {
        folder.run(&format!("train --nproc-per-node 1 --train-iters 1 --seed {seed} --save run{seed}"));
        folder.run(&format!("checkpoint export run{seed} alone{seed} --max-shard-size 100KB"));
    }
    let files = |name: &str| Vec::from_iter(folder.contents(name).into_values());
    for (round, kind) in WITHOUT_LOCKS.iter().cycle().take(6).enumerate() {
        let export = |job: usize| {
            folder.command(&format!("checkpoint export run{} out{round} --max-shard-size 100KB --overwrite", job % 2))
        };
        let outputs = all_at_once((0..6).map(|job| on(kind, &folder, export(job))));
        let out = files(&format!("out{round}"));
        assert!(outputs.iter().any(|output| output.status.success()), "{kind}: {outputs:?}");
        assert!(out == files("alone0") || out == files("alone1"), "{kind}: {outputs:?}");
    }
}

#[test]
fn an_object_stores_mount_is_refused_before_the_first_step_and_before_an_export() {
    let folder = Folder::new();
    let output = on("object store", &folder, folder.command("train --train-iters 2 --save mount")).output().unwrap();
    assert!(
        output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains("renames no folders"),
        "{output:?}"
    );
    folder.run("train --train-iters 1 --save run");
    assert!(
        fail(&mut on("object store", &folder, folder.command("checkpoint export run out")))
            .contains("renames no folders")
    );
}
