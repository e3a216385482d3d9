//! The launcher: restarts, signals, and programs that know nothing of flatshard.

use std::thread::sleep;
use std::time::Duration;

use flatshard_collectives::Launch;

use crate::job::{AGAIN, Job, assert_gone, eventually, reserve_port, signal, state};

/// Each rank starts a child of its own, and names that one.
const WITH_A_CHILD: &str = "TEST_SCRIPT=sleep 300 & echo ready $RANK $! && wait";

#[test]
fn nothing_outlives_a_killed_launcher() {
    for variables in ["TEST_RANKS=2".into(), format!("TEST_RANKS=2; {WITH_A_CHILD}")] {
        let mut job = Job::start("endless", &variables);
        let pids = job.ready(2);
        signal(job.pid(), libc::SIGKILL);
        assert_gone(&pids);
    }
}

#[test]
fn ranks_end_when_another_launcher_is_killed() {
    // The shell stands in for torchrun: it is the ranks' parent, and nothing ends them with it.
    let rank = format!("{} {}", std::env::current_exe().unwrap().display(), AGAIN.join(" "));
    let script = format!("TEST_SCRIPT=TORCHELASTIC_RUN_ID=id sh -c '{rank} & wait'\nsleep 300");
    let mut job = Job::start("endless", &format!("TEST_RANKS=2; {script}"));
    let status = std::fs::read_to_string(format!("/proc/{}/status", job.ready(2)[1])).unwrap();
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim().parse().unwrap();
    signal(parent, libc::SIGKILL);
    let stderr = job.end().stderr;
    assert!(stderr.contains(&format!("its launcher (torchrun, pid {parent}) has died")), "{stderr}");
}

#[test]
fn a_job_is_restarted_as_often_as_allowed() {
    let output = Job::start("fails twice", "TEST_RANKS=2; TEST_RESTARTS=3").end();
    assert!(output.success && output.stderr.matches("no room").count() == 2, "{}", output.stderr);
    assert!(output.stderr.ends_with("restarting all ranks (2 of 3)\n"));
    let output = Job::start("fails twice", "TEST_RANKS=2; TEST_RESTARTS=1").end();
    assert!(!output.success && output.stderr.lines().last().unwrap().starts_with("error: rank 1"), "{}", output.stderr);
}

#[test]
fn a_failure_on_one_node_restarts_any_program_on_both() {
    let (port, _reserved) = reserve_port();
    let script = "TEST_SCRIPT=[ $FLATSHARD_RESTART_COUNT = 1 ] && exit 0\n[ $RANK = 1 ] && exit 7\nsleep 300";
    let start = |node| {
        Job::start("any", &format!("TEST_RANKS=1; TEST_RESTARTS=1; TEST_NODE={node}; TEST_PORT={port}; {script}"))
    };
    for output in [0, 1].map(start).map(Job::end) {
        let stderr = &output.stderr;
        assert!(
            output.success && stderr.starts_with("warning: rank 1 (") && stderr.contains("exited with status 7"),
            "{stderr}"
        );
    }
}

#[test]
fn a_killed_launcher_ends_the_other_node() {
    let (port, _reserved) = reserve_port();
    let start = |node| Job::start("any", &format!("TEST_RANKS=1; TEST_NODE={node}; TEST_PORT={port}; {WITH_A_CHILD}"));
    let [mut first, mut second] = [0, 1].map(start);
    let pids = [first.ready(1), second.ready(1)].concat();
    signal(second.pid(), libc::SIGKILL);
    first.end().assert_one_message(&["node 1 (host ", "died"]);
    assert_gone(&pids);
}

#[test]
fn a_signal_to_end_reaches_the_ranks_and_causes_no_restart() {
    let script = "TEST_SCRIPT=trap 'echo saved && exit 0' TERM\necho ready $RANK $$\nwhile :\ndo sleep 0.1\ndone";
    let mut job = Job::start("any", &format!("TEST_RANKS=2; {script}"));
    job.ready(2);
    signal(job.pid(), libc::SIGTERM);
    let output = job.end();
    assert!(output.success && output.stdout == "saved\nsaved\n", "{}{}", output.stdout, output.stderr);

    let mut job = Job::start("any", &format!("TEST_RANKS=2; TEST_RESTARTS=5; {WITH_A_CHILD}"));
    job.ready(2);
    signal(job.pid(), libc::SIGTERM);
    job.end().assert_one_message(&["was killed by SIGTERM"]);
}

#[test]
fn a_job_that_was_suspended_for_longer_than_the_timeout_goes_on() {
    let mut job = Job::start("endless", "TEST_RANKS=2; FLATSHARD_TIMEOUT=2");
    let pids = job.ready(2);
    signal(job.pid(), libc::SIGTSTP);
    eventually("all have stopped", || [job.pid(), pids[0], pids[1]].iter().all(|pid| state(*pid) == Some('T')));
    sleep(Duration::from_millis(2500));
    signal(job.pid(), libc::SIGCONT);
    sleep(Duration::from_millis(700));
    signal(pids[1], libc::SIGKILL);
    job.end().assert_one_message(&["rank 1 (host ", "died"]);
}

#[test]
fn flags_that_cannot_work_are_explained() {
    let launch = || Launch::new("true");
    for (launch, expected) in [
        (launch().nproc_per_node(0), "--nproc-per-node is 0"),
        (launch().nnodes(0), "--nnodes is 0"),
        (launch().nnodes(2), "need --master-addr"),
        (launch().node_rank(1), "nodes count from 0"),
        (Launch::new("no such program; true").max_restarts(9), "cannot start no such program; true: No such file"),
    ] {
        let error = launch.run().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_refusal_before_the_first_step_is_final_on_all_nodes() {
    let (port, _reserved) = reserve_port();
    let start =
        |node| Job::start("refuses", &format!("TEST_RANKS=1; TEST_RESTARTS=3; TEST_NODE={node}; TEST_PORT={port}"));
    for output in [0, 1].map(start).map(Job::end) {
        output.assert_one_message(&["rank 1 (host ", "another run's folder"]);
    }
}

#[test]
fn a_job_that_a_rank_stops_is_neither_finished_nor_failed_nor_restarted() {
    let (port, _reserved) = reserve_port();
    let start =
        |node| Job::start("stops", &format!("TEST_RANKS=2; TEST_RESTARTS=3; TEST_NODE={node}; TEST_PORT={port}"));
    for output in [0, 1].map(start).map(Job::end) {
        assert_eq!((output.code, output.stderr.as_str()), (Some(128 + libc::SIGUSR1), ""));
    }
}

#[test]
fn a_lone_rank_that_is_stopped_is_restarted() {
    let script = "TEST_SCRIPT=[ $FLATSHARD_RESTART_COUNT = 1 ] || kill -STOP $$";
    let output = Job::start("any", &format!("TEST_RANKS=1; TEST_RESTARTS=1; FLATSHARD_TIMEOUT=0.5; {script}")).end();
    assert!(output.success && output.stderr.contains("its process is stopped"), "{}", output.stderr);
}
