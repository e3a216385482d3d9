use std::net::TcpListener;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::World;
use crate::control::message::{Blame, Down, Hello, Status, Turn, Up, Verdict, Welcome, frame, read_frame};

const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(700);

/// A loopback port that stays this test's own.
struct Port(u16, #[expect(dead_code, reason = "held to keep the port")] Socket);

impl Port {
    fn new() -> Self {
        let socket = bind(true, 0).unwrap();
        Self(port_of(&socket).unwrap(), socket)
    }

    fn meeting(&self, rank: usize, size: usize) -> Meeting {
        let place = Place::Direct { hosts: vec![Place::LOOPBACK.into()], ports: vec![self.0] };
        Meeting { rank, size, of_launchers: false, one_node: true, place, job: "job".into(), secret: "secret".into() }
    }

    fn connect(&self) -> TcpStream {
        let attempt =
            |_| connect(Place::LOOPBACK, self.0).inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok();
        (0..3000).find_map(attempt).unwrap()
    }
}

fn start(meeting: Meeting, timeout: Duration) -> thread::JoinHandle<Result<Vec<Vec<u8>>>> {
    thread::spawn(move || World::join(&meeting, None, timeout)?.exchange("ranks", &[meeting.rank as u8]))
}

#[track_caller]
fn assert_fails(rank: thread::JoinHandle<Result<Vec<Vec<u8>>>>, expected: &str) {
    let error = rank.join().unwrap().unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn strangers_garbage_and_other_jobs_do_not_disturb_a_job() {
    let port = Port::new();
    let hub = start(port.meeting(0, 2), PATIENT);
    let _silent = port.connect();
    for garbage in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], b"flatshard/1\n", &[b"flatshard/1\n", &[0; 60][..]].concat()]
    {
        port.connect().write_all(garbage).unwrap();
    }
    let other_job = start(Meeting { job: "other".into(), ..port.meeting(1, 2) }, HASTY);
    let other_secret = start(Meeting { secret: "guess".into(), ..port.meeting(1, 2) }, HASTY);
    assert_fails(other_job, "belongs to another job");
    assert_fails(other_secret, "FLATSHARD_SECRET");
    assert_fails(start(port.meeting(1, 3), PATIENT), "expects 3 ranks, but rank 0 expects 2");
    for rank in [start(port.meeting(1, 2), PATIENT), hub] {
        assert_eq!(rank.join().unwrap().unwrap(), [[0], [1]]);
    }
}

#[test]
fn one_node_listens_on_loopback_only() {
    assert!(bind(true, 0).unwrap().local_addr().unwrap().as_socket().unwrap().ip().is_loopback());
}

#[test]
fn a_rank_that_never_comes_is_named_on_the_others() {
    let port = Port::new();
    let guest = start(port.meeting(1, 3), PATIENT);
    for rank in [start(port.meeting(0, 3), 3 * HASTY), guest] {
        assert_fails(rank, "rank 2 did not reach rank 0");
    }
    assert_fails(start(port.meeting(1, 3), HASTY), "did not reach rank 0 within 0.7 s (127.0.0.1:");
}

#[test]
fn a_second_process_with_a_ranks_number_is_refused() {
    let port = Port::new();
    let hub = start(port.meeting(0, 3), PATIENT);
    let mut twins = vec![start(port.meeting(1, 3), PATIENT), start(port.meeting(1, 3), PATIENT)];
    while !twins.iter().any(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(5));
    }
    twins.sort_by_key(thread::JoinHandle::is_finished);
    assert_fails(twins.remove(1), "has the same number");
    for rank in [start(port.meeting(2, 3), PATIENT), twins.remove(0), hub] {
        assert_eq!(rank.join().unwrap().unwrap().len(), 3);
    }
}

#[test]
fn another_version_ends_the_start_with_both_named() {
    let port = Port::new();
    let hub = start(port.meeting(0, 2), PATIENT);
    let mut stream = port.connect();
    handshake::respond(&mut stream, &port.meeting(1, 2).key(""), [1; 16]).unwrap();
    stream.write_all(&[frame(&("0.0.1", "rank 1")), frame(&"an older greeting")].concat()).unwrap();
    assert!(matches!(read_frame(&mut stream).unwrap(), Welcome::Refused(why) if why.contains("rank 1 runs 0.0.1")));
    assert_fails(hub, &format!("runs flatshard {VERSION}, but rank 1 runs 0.0.1"));
}

#[test]
fn a_taken_port_is_passed_over_or_explained() {
    let (taken, free) = (TcpListener::bind("127.0.0.1:0").unwrap(), Port::new());
    let taken_port = taken.local_addr().unwrap().port();
    let at = |rank, ports| Meeting {
        place: Place::Direct { hosts: vec![Place::LOOPBACK.into()], ports },
        ..free.meeting(rank, 2)
    };
    assert_fails(start(at(0, vec![taken_port]), PATIENT), "choose another with --master-port");
    thread::spawn(move || {
        taken.incoming().flatten().for_each(|mut stream| drop(stream.write_all(b"SSH-2.0-Server\r\n")))
    });
    for rank in [0, 1].map(|rank| start(at(rank, vec![taken_port, free.0]), PATIENT)) {
        assert_eq!(rank.join().unwrap().unwrap(), [[0], [1]]);
    }
}

/// Noise, and real messages with some bytes changed and the end cut off.
fn damaged_input() -> impl Strategy<Value = Vec<u8>> {
    let (identity, turn) = (Identity::of_this_process(1, false), Turn { channel: "save#1".into(), number: 3 });
    let notice = torch_store::Notice { hosts: vec!["node0".into()], port: 9, token: "t".into() };
    let real = vec![
        [&b"flatshard/1\n"[..], &[7; 48]].concat(),
        [&[0][..], &frame(&notice)].concat(),
        frame(&Hello { size: 2, identity: identity.clone() }),
        frame(&Welcome::Start { ranks: vec![identity], timeout: PATIENT }),
        frame(&Up::Heartbeat(Status { step: Some(3), last_collective: Some("x".into()), ..Status::default() })),
        frame(&Up::Offer { turn: turn.clone(), what: "x".into(), bytes: vec![1, 2, 3] }),
        frame(&Down::Offers { turn, all: vec![vec![1], vec![]].into() }),
        frame(&Down::Fail(Verdict { blame: Blame::Gone(1), message: "died".into() })),
    ];
    let changes = prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4);
    let damaged = (prop::sample::select(real), changes, 0..3usize).prop_map(|(mut bytes, changes, cut)| {
        changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes.truncate(bytes.len() - cut);
        bytes
    });
    prop_oneof![1 => prop::collection::vec(any::<u8>(), 0..100), 4 => damaged]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn damaged_input_never_passes_the_handshake_or_breaks_a_parser(bytes in damaged_input()) {
        fuzz::fuzz_rendezvous(&bytes);
    }
}
