//! Jobs under other launchers, on several nodes, and within the limits of a container.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::{fs, io};

use crate::shared_folders::all_at_once;
use crate::support::{
    Folder, assert_matches_pytorch, column, fail, fixture, fixture_flags, outcome, signal, succeed, wait_until,
};

const TINY: &str = "train --model @llama/config.json --mock-data --seq-length 8 --threads 1 --timeout 30";

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Two processes with these variables, in which `#` is the number of each.
fn two_tasks(folder: &Folder, words: &str, variables: &str) -> Vec<Output> {
    let port = free_port();
    all_at_once((0..2).map(|task| {
        let mut command = folder.command(&words.replace('#', &task.to_string()).replace("PORT", &port));
        let variables = variables.replace('#', &task.to_string());
        command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", &port);
        command
    }))
}

fn with_limit(mut command: Command, resource: libc::__rlimit_resource_t, limit: u64) -> Command {
    let limit = libc::rlimit { rlim_cur: limit, rlim_max: limit };
    // SAFETY: the call is allowed between fork and exec, and its pointer is to a live limit.
    unsafe {
        command.pre_exec(
            move || if libc::setrlimit(resource, &limit) == 0 { Ok(()) } else { Err(io::Error::last_os_error()) },
        )
    };
    command
}

/// The most memory that the command has held, in MiB.
fn peak_memory(mut command: Command) -> i64 {
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    // SAFETY: all zeros is a valid `rusage`, and the pointers are to live values.
    unsafe {
        let (mut status, mut usage) = (0, std::mem::zeroed());
        assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0 && status == 0);
        usage.ru_maxrss >> 10
    }
}

#[test]
fn the_tasks_of_any_launcher_are_one_job_and_one_task_a_node_starts_its_ranks() {
    let slurm = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=# SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=0";
    for (variables, flags, ranks) in [
        ("PMI_RANK=# PMI_SIZE=2", "", 2),
        ("MV2_COMM_WORLD_RANK=# MV2_COMM_WORLD_SIZE=2", "", 2),
        (slurm, "--nproc-per-node 2", 4),
        (slurm, "--nproc-per-node 2 --nnodes 2 --node-rank # --master-addr localhost --master-port PORT", 4),
        (slurm, "--max-restarts 1", 2),
    ] {
        let folder = Folder::new();
        let outputs =
            two_tasks(&folder, &format!("train --model @llama --no-save {flags} {}", fixture_flags()), variables);
        assert!(stderr(&outputs[0]).contains(&format!("ranks: {ranks} x")), "{outputs:?}");
        assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama", 1e-4);
    }
}

#[test]
fn flags_for_nodes_are_followed_or_refused_under_another_launcher() {
    for (flags, refusal) in [
        ("--nproc-per-node 8", "--nproc-per-node is 8, but RANK and WORLD_SIZE has started 2"),
        (
            "--nproc-per-node 2 --nnodes 2 --node-rank #",
            "--nnodes is 2, but RANK and WORLD_SIZE has started ranks on 1",
        ),
        ("--max-restarts 1", "--max-restarts cannot restart"),
    ] {
        let outputs = two_tasks(&Folder::new(), &format!("{TINY} {flags}"), "RANK=# WORLD_SIZE=2");
        assert!(stderr(&outputs[0]).contains(refusal), "{outputs:?}");
    }

    let folder = Folder::new();
    let words = format!("{TINY} --train-iters 1 --master-addr 127.0.0.1 --master-port {}", free_port());
    let outputs = all_at_once(["0", "1"].into_iter().map(|rank| {
        let mut command = folder.command(&words);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("MASTER_PORT", &free_port())]);
        command
    }));
    assert!(outputs[0].status.success() && stderr(&outputs[0]).contains("ranks: 2 x"), "{outputs:?}");
}

#[test]
fn a_job_that_names_no_second_node_listens_on_loopback_alone() {
    let (folder, port) = (Folder::new(), free_port());
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let variables = [("RANK", "0"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", host.trim()), ("MASTER_PORT", &port)];
    let rank = folder.command(TINY).envs(variables).stderr(Stdio::piped()).spawn().unwrap();
    let listening = || {
        let table =
            ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default()).concat();
        let rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace())).filter(|row| row[3] == "0A");
        let suffix = format!(":{:04X}", port.parse::<u16>().unwrap());
        Vec::from_iter(rows.filter_map(|row| row[1].strip_suffix(&suffix).map(str::to_owned)))
    };
    wait_until(|| !listening().is_empty());
    assert_eq!(listening(), ["0100007F"]);
    signal(&rank, libc::SIGTERM);
    assert_eq!(outcome(rank).0, Some(128 + libc::SIGTERM));
}

#[test]
fn nodes_meet_through_a_shared_save_folder_under_any_path_and_are_told_of_the_secret_if_they_share_nothing() {
    let folder = Folder::new();
    fs::create_dir(folder.path("mount0")).unwrap();
    std::os::unix::fs::symlink("mount0", folder.path("mount1")).unwrap();
    let nodes = format!("{TINY} --train-iters 2 --nnodes 2 --node-rank # --master-addr 127.0.0.1 --master-port PORT");
    let outputs = two_tasks(&folder, &format!("{nodes} --save mount#/run"), "HOME=home#");
    assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
    assert_eq!(folder.steps("mount0/run"), [2]);
    assert!(folder.contents(".").keys().all(|name| !name.contains("secret")));

    let outputs = two_tasks(&folder, &nodes.replace("timeout 30", "timeout 4"), "HOME=home#");
    assert!(outputs.iter().all(|output| stderr(output).contains("FLATSHARD_SECRET")), "{outputs:?}");
}

#[test]
fn nodes_with_other_weights_or_flags_are_refused_before_the_first_step() {
    let folder = Folder::new();
    for node in ["model0", "model1"] {
        folder.copy(&fixture("llama"), node);
    }
    let mut weights = fs::read(folder.path("model1/model.safetensors")).unwrap();
    let last_value = weights.len() - 4;
    weights[last_value] ^= 1;
    folder.write("model1/model.safetensors", weights);
    folder.write("0.toml", "trace = 'trace.json'");
    folder.write("1.toml", "");
    for (flags, difference) in
        [("--model model#", "the weights of --model"), ("--model model0 --config #.toml", "--trace")]
    {
        let outputs = two_tasks(&folder, &format!("train --mock-data --seq-length 8 {flags}"), "RANK=# WORLD_SIZE=2");
        assert!(outputs[0].stdout.is_empty() && stderr(&outputs[0]).contains(difference), "{outputs:?}");
    }
}

#[test]
fn a_launcher_that_inherits_sigchld_as_ignored_ends_with_its_ranks() {
    let folder = Folder::new();
    for (flags, status) in [("", 0), ("--freeze nothing", 1)] {
        let mut command = folder.command(&format!("{TINY} --train-iters 2 --nproc-per-node 2 {flags}"));
        // SAFETY: the call is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGCHLD, libc::SIG_IGN))) };
        assert_eq!(command.output().unwrap().status.code(), Some(status));
    }
}

/// The kernel would drop the signal if the launcher were a container's process 1 and had no handler.
#[test]
fn a_launcher_that_waits_for_other_nodes_handles_sigterm_itself() {
    let (folder, port) = (Folder::new(), free_port());
    let mut command = folder.command(&format!("{TINY} --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"));
    let launcher = command.stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok());
    let has_secret = || folder.contents(".").keys().any(|name| name.contains("secret"));
    assert!(has_secret());
    signal(&launcher, libc::SIGTERM);
    assert_eq!(outcome(launcher).0, Some(128 + libc::SIGTERM));
    assert!(!has_secret());
}

#[test]
fn ranks_share_memory_under_the_proc_of_another_pid_namespace() {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--pid", "--fork"]);
        command
    };
    if !unshare().arg("true").output().is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: this system allows no namespaces");
    }
    let folder = Folder::new();
    let job = folder.command(&format!("{TINY} --train-iters 2 --nproc-per-node 2"));
    let variables = job.get_envs().filter_map(|(name, value)| Some((name, value?)));
    succeed(unshare().arg(job.get_program()).args(job.get_args()).envs(variables).current_dir(folder.path(".")));
}

#[test]
fn a_limit_that_ends_a_job_is_named() {
    let folder = Folder::new();
    let job = |ranks| folder.command(&format!("{TINY} --train-iters 2 --nproc-per-node {ranks}"));
    for (ranks, resource, limit, name) in
        [(2, libc::RLIMIT_FSIZE, 1 << 20, "ulimit -f"), (6, libc::RLIMIT_NOFILE, 12, "ulimit -")]
    {
        let error = fail(&mut with_limit(job(ranks), resource, limit));
        assert!(error.contains(name), "{error}");
    }
    let error = fail(&mut with_limit(folder.command(&format!("{TINY} --save run")), libc::RLIMIT_FSIZE, 1000));
    assert!(error.contains("Raise that limit") && !error.contains("another folder"), "{error}");
    // No thread can have so large a stack.
    let error = fail(job(1).env("RUST_MIN_STACK", (1u64 << 47).to_string()));
    assert!(error.contains("cannot start a thread") && error.contains("ulimit -u"), "{error}");
}

#[test]
fn the_hosts_memory_grows_neither_with_the_micro_batches_nor_with_a_trace() {
    let folder = Folder::new();
    let sizes = r#""hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 16"#;
    folder.write("config.json", format!(r#"{{"model_type": "llama", "num_hidden_layers": 8, {sizes}}}"#));
    let peak = |flags| {
        peak_memory(
            folder.command(&format!("train --model config.json --mock-data --seq-length 2 --threads 1 {flags}")),
        )
    };
    let short = peak("--train-iters 1 --global-batch-size 300");
    let long = peak("--train-iters 1 --global-batch-size 2400");
    assert!(long < short + 32, "{short} and {long} MiB");
    let short = peak("--train-iters 50 --global-batch-size 8 --trace short.json --trace-steps 50");
    let long = peak("--train-iters 150 --global-batch-size 8 --trace long.json --trace-steps 150");
    assert!(long < short + 32, "{short} and {long} MiB");
}

#[test]
fn a_run_may_be_longer_than_2_to_the_32_samples() {
    let folder = Folder::new();
    folder.run(&format!(
        "{TINY} --train-samples 5000000000 --exit-interval 2 --lr-warmup-iters 0 --metrics metrics.jsonl"
    ));
    assert_eq!(column(&folder.path("metrics.jsonl"), "step"), [1.0, 2.0]);
}
