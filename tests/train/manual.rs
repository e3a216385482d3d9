//! The manual's walkthroughs, run as they are written.

use std::path::Path;
use std::process::Command;

use crate::support::Folder;

const SEPARATOR: &str = "=== the next block ===";

/// Runs the page's `sh` blocks in one shell. Each must print the lines of the `text` block below it, if there is one.
fn run_page(name: &str) {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let page = std::fs::read_to_string(docs.join(name)).unwrap();
    let mut blocks: Vec<(&str, &str)> = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => blocks.push((commands, "")),
            ("text", shown) => blocks.last_mut().unwrap().1 = shown,
            _ => {}
        }
    }
    let script = Vec::from_iter(blocks.iter().map(|block| block.0)).join(&format!("echo '{SEPARATOR}'\n"));

    let folder = Folder::new();
    std::os::unix::fs::symlink(docs, folder.path("docs")).unwrap();
    let binaries = Path::new(env!("CARGO_BIN_EXE_flatshard")).parent().unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-ec", &format!("exec 2>&1\n{script}")]).current_dir(folder.path("."));
    shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
    shell.env("CUDA_VISIBLE_DEVICES", "");
    let output = shell.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && blocks.len() > 3, "{printed}");
    for ((commands, shown), printed) in blocks.iter().zip(printed.split(SEPARATOR)) {
        for line in shown.lines() {
            assert!(printed.contains(line), "{commands}did not print\n{line}\nbut\n{printed}");
        }
    }
}

#[test]
fn a_spike_a_rollback_and_a_requeue() {
    run_page("recovering.md");
}

#[test]
#[ignore = "downloads a model"]
fn the_tutorial() {
    run_page("tutorial.md");
}

#[test]
#[ignore = "downloads a model"]
fn the_grpo_tutorial() {
    run_page("grpo-tutorial.md");
}
