//! Process ranks, over shared memory and over NCCL: their answers, and how their jobs end.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::job::{Job, assert_gone, reserve_port, signal};

const CPU: &str = "TEST_CUDA=false";
const CUDA: &str = "TEST_CUDA=true";

fn answers_are_right(device: &str, ranks: usize) {
    let output = Job::start("answers", &format!("{device}; TEST_RANKS={ranks}")).end();
    assert!(output.success && output.stdout.matches("is right").count() == ranks, "{}", output.stderr);
    assert!(device.starts_with(CUDA) || output.stderr.is_empty(), "{}", output.stderr);
}

fn two_launchers_form_one_job(device: &str) {
    let (port, _reserved) = reserve_port();
    let start =
        |node| Job::start("answers", &format!("{device}; TEST_RANKS={}; TEST_NODE={node}; TEST_PORT={port}", 2 - node));
    let [second, first] = [1, 0].map(start).map(Job::end);
    assert!(first.success && second.success, "{}{}", first.stderr, second.stderr);
    assert!(first.stdout.contains("rank 1 of 3 is right") && second.stdout.contains("rank 2 of 3 is right"));
}

fn a_signalled_rank_is_named(device: &str, victim: usize, sent: i32, timeout: u32) {
    let mut job = Job::start("endless", &format!("{device}; TEST_RANKS=3; FLATSHARD_TIMEOUT={timeout}"));
    let pids = job.ready(3);
    signal(pids[victim], sent);
    let what = if sent == libc::SIGKILL { "died at step" } else { "stopped answering for" };
    let who = [format!("error: rank {victim} (host "), format!(", pid {}) {what}", pids[victim])];
    job.end().assert_one_message(&[&who[0], &who[1], "the all-reduce of layers.7"]);
    assert_gone(&pids);
}

fn a_hanging_rank_is_named(device: &str, timeout: u32) {
    let output = Job::start("hangs", &format!("{device}; TEST_RANKS=2; FLATSHARD_TIMEOUT={timeout}")).end();
    output.assert_one_message(&[
        "rank 1 (host ",
        &format!("did not join the all-reduce of layers.7 within {timeout} s at step 3"),
    ]);
}

fn waits_return_the_cause_to_an_embedding_program(device: &str, sent: i32, expected: &str) {
    let (port, _reserved) = reserve_port();
    let place = format!("{device}; WORLD_SIZE=2; MASTER_ADDR=localhost; MASTER_PORT={port}; FLATSHARD_TIMEOUT=8");
    let start = |rank| Job::start("embedded", &format!("RANK={rank}; {place}; FLATSHARD_SHARE_GPUS=1"));
    let [mut survivor, mut victim] = [0, 1].map(start);
    survivor.ready(1);
    signal(victim.ready(1)[0], sent);
    survivor.end().assert_one_message(&["rank 1 (host ", expected]);
}

#[test]
fn a_rank_that_already_has_threads_keeps_nccl_on_loopback() {
    let (port, _reserved) = reserve_port();
    let place = format!("{CPU}; WORLD_SIZE=2; MASTER_ADDR=localhost; MASTER_PORT={port}; NCCL_SOCKET_IFNAME=");
    for job in [0, 1].map(|rank| Job::start("interface", &format!("RANK={rank}; {place}"))) {
        let output = job.end();
        assert!(output.success && output.stdout.contains("NCCL listens on lo."), "{}", output.stderr);
    }
}

#[test]
fn an_embedding_program_gets_the_cause_as_an_error() {
    waits_return_the_cause_to_an_embedding_program(CPU, libc::SIGKILL, "died");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn an_embedding_program_gets_out_of_nccl_after_a_kill_on_cuda() {
    waits_return_the_cause_to_an_embedding_program(CUDA, libc::SIGKILL, "died");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn an_embedding_program_gets_out_of_nccl_after_a_stop_on_cuda() {
    waits_return_the_cause_to_an_embedding_program(CUDA, libc::SIGSTOP, "stopped answering");
}

#[test]
fn shared_memory_gives_the_right_answers() {
    answers_are_right(CPU, 4);
    two_launchers_form_one_job(CPU);
}

#[test]
fn a_killed_rank_is_named() {
    for victim in [0, 2] {
        a_signalled_rank_is_named(CPU, victim, libc::SIGKILL, 600);
    }
}

#[test]
fn a_stopped_rank_is_named() {
    a_signalled_rank_is_named(CPU, 1, libc::SIGSTOP, 3);
}

#[test]
fn a_stopped_rank_0_is_named() {
    a_signalled_rank_is_named(CPU, 0, libc::SIGSTOP, 3);
}

#[test]
fn a_rank_that_lives_but_hangs_is_named() {
    a_hanging_rank_is_named(CPU, 3);
}

#[test]
fn a_slow_rank_that_says_so_is_waited_for() {
    let output = Job::start("slow", "TEST_RANKS=2; FLATSHARD_TIMEOUT=2").end();
    assert!(output.success, "{}", output.stderr);
}

#[test]
fn each_kind_of_failure_is_printed_once() {
    for (scene, parts) in [
        ("fails", &["rank 2 (host ", "failed at step 3: no room for layers.7"][..]),
        ("panics", &["rank 2 (host ", "failed at step 3: panicked at ", "job.rs", "bad index"]),
        ("aborts", &["rank 2 (host ", "died at step", "killed by SIGABRT"]),
        ("leaves", &["rank 2 (host ", "ended without joining the all-reduce of layers.7 at step 3"]),
        ("everybody fails", &["data.txt is missing"]),
    ] {
        Job::start(scene, "TEST_RANKS=3").end().assert_one_message(parts);
    }
}

#[test]
fn without_a_launcher_the_ranks_end_by_themselves_and_one_of_them_prints() {
    for victim in [0, 1] {
        let (port, _reserved) = reserve_port();
        let start = |rank| {
            Job::start("endless", &format!("RANK={rank}; WORLD_SIZE=3; MASTER_ADDR=localhost; MASTER_PORT={port}"))
        };
        let mut ranks = [0, 1, 2].map(start);
        for rank in ranks.iter_mut() {
            let _ = rank.ready(1);
        }
        signal(ranks[victim].pid(), libc::SIGKILL);
        let outputs = ranks.map(Job::end);
        outputs[1 - victim].assert_one_message(&[&format!("rank {victim} (host "), "died at step"]);
        assert!(!outputs[2].success && outputs[2].stderr.is_empty(), "{}", outputs[2].stderr);
    }
}

#[test]
fn shared_memory_is_private_small_and_has_no_name_to_leave_behind() {
    let mut job = Job::start("endless", "TEST_RANKS=2");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", job.ready(2)[0])).unwrap().map(|entry| entry.unwrap().path());
    let is_segment =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:flatshard-"));
    let segments: Vec<_> = descriptors.filter(is_segment).map(|path| fs::metadata(path).unwrap()).collect();
    assert!(matches!(&segments[..], [one] if one.permissions().mode() & 0o777 == 0o600 && one.len() < 5 << 20));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn nccl_gives_the_right_answers_on_2_cuda_ranks() {
    answers_are_right(CUDA, 2);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn nccl_gives_the_right_answers_on_4_cuda_ranks() {
    answers_are_right(CUDA, 4);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn two_launchers_form_one_cuda_job() {
    two_launchers_form_one_job(&format!("{CUDA}; FLATSHARD_SHARE_GPUS=1"));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn nccl_gives_the_right_answers_when_its_cuda_calls_do_not_block() {
    answers_are_right(&format!("{CUDA}; NCCL_COMM_BLOCKING=0"), 2);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn nodes_whose_ranks_land_on_one_cuda_device_unasked_are_refused() {
    let (port, _reserved) = reserve_port();
    let start = |node| Job::start("answers", &format!("{CUDA}; TEST_RANKS=1; TEST_NODE={node}; TEST_PORT={port}"));
    for output in [1, 0].map(start).map(Job::end) {
        output.assert_one_message(&["are on one GPU", "FLATSHARD_SHARE_GPUS=1"]);
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_killed_cuda_rank_is_named() {
    a_signalled_rank_is_named(CUDA, 1, libc::SIGKILL, 60);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_stopped_cuda_rank_is_named() {
    a_signalled_rank_is_named(CUDA, 2, libc::SIGSTOP, 10);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_hanging_cuda_rank_is_named() {
    a_hanging_rank_is_named(CUDA, 10);
}
