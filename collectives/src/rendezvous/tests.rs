use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use socket2::Socket;

use super::config::VERSION;
use super::handshake::{Greeting, Key};
use super::listener::{Interface, LOOPBACK};
use super::socket::connect;
use super::*;
use crate::World;
use crate::control::message::{
    CauseKind, Contribution, ExchangeId, FromHub, JoinReply, JoinRequest, RootCause, Status, ToHub, frame, read_frame,
};
use crate::identity::RankTable;

const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(700);

/// A loopback port that stays this test's own.
struct Port(u16, #[expect(dead_code, reason = "held to keep the port")] Socket);

impl Port {
    fn new() -> Self {
        let (socket, port) = reserve_port(0).unwrap();
        Self(port, socket)
    }

    fn rendezvous(&self, rank: usize, size: usize) -> Rendezvous {
        let endpoint = Endpoint::Direct { hosts: vec![Endpoint::LOOPBACK.into()], ports: vec![self.0] };
        let secret = Secret::Given("secret".into());
        Rendezvous { rank, size, of_launchers: false, scope: Scope::Loopback, endpoint, job: "job".into(), secret }
    }

    fn connect(&self) -> TcpStream {
        let attempt =
            |_| connect(Endpoint::LOOPBACK, self.0).inspect_err(|_| thread::sleep(Duration::from_millis(10))).ok();
        (0..3000).find_map(attempt).unwrap()
    }
}

fn start(rendezvous: Rendezvous, timeout: Duration) -> thread::JoinHandle<Result<Vec<Vec<u8>>>> {
    thread::spawn(move || {
        World::new(rendezvous.join(timeout)?.control, None, None).exchange("ranks", &[rendezvous.rank as u8])
    })
}

#[track_caller]
fn assert_fails(rank: thread::JoinHandle<Result<Vec<Vec<u8>>>>, expected: &str) {
    let error = rank.join().unwrap().unwrap_err().to_string();
    assert!(error.contains(expected), "{error}");
}

#[test]
fn strangers_garbage_and_other_jobs_do_not_disturb_a_job() {
    let port = Port::new();
    let hub = start(port.rendezvous(0, 2), PATIENT);
    let _silent = port.connect();
    for garbage in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], b"flatshard/2\n", &[b"flatshard/2\n", &[0; 60][..]].concat()]
    {
        port.connect().write_all(garbage).unwrap();
    }
    let other_job = start(Rendezvous { job: "other".into(), ..port.rendezvous(1, 2) }, HASTY);
    let other_secret = start(Rendezvous { secret: Secret::Given("guess".into()), ..port.rendezvous(1, 2) }, HASTY);
    assert_fails(other_job, "belongs to another job");
    assert_fails(other_secret, "FLATSHARD_SECRET");
    assert_fails(start(port.rendezvous(1, 3), PATIENT), "expects 3 ranks, but rank 0 expects 2");
    for rank in [start(port.rendezvous(1, 2), PATIENT), hub] {
        assert_eq!(rank.join().unwrap().unwrap(), [[0], [1]]);
    }
}

#[test]
fn without_a_given_secret_only_ranks_that_share_a_private_folder_join() {
    let port = Port::new();
    let root = tempfile::tempdir().unwrap();
    let with = |rank, names: [&str; 2]| Rendezvous {
        secret: Secret::InFolders(names.map(|name| root.path().join(name)).into()),
        ..port.rendezvous(rank, 2)
    };
    let hub = start(with(0, ["home of 0", "runs/save"]), PATIENT);
    drop(port.connect());
    assert_fails(start(with(1, ["home of 1", "elsewhere"]), HASTY), "set FLATSHARD_SECRET to the same random text");
    assert_fails(start(port.rendezvous(1, 2), HASTY), "FLATSHARD_SECRET is set here, but not there");

    let file = fs::read_dir(root.path().join("runs/save")).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    assert_fails(start(with(1, ["home of 1", "runs/save"]), HASTY), "in no private file");
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    for rank in [start(with(1, ["home of 1", "runs/save"]), PATIENT), hub] {
        assert_eq!(rank.join().unwrap().unwrap(), [[0], [1]]);
    }
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 0);
}

#[test]
fn other_nodes_are_awaited_on_the_address_that_they_are_given() {
    let second = Ipv4Addr::new(127, 0, 0, 2);
    assert_eq!(Interface::for_other_nodes(&[second.to_string()]), Interface::First(second.into()));
    // An address that is kept for documentation, and so is no machine's.
    assert_eq!(Interface::for_other_nodes(&["192.0.2.1".into()]), Interface::All);
    assert_eq!(listener::Listener::open(Interface::First(LOOPBACK), 0).unwrap().address.ip(), LOOPBACK);

    let lost = Rendezvous { scope: Scope::PresumedLoopback("192.0.2.1".into()), ..Port::new().rendezvous(1, 2) };
    assert_fails(start(lost, PATIENT), "nothing says that the job has several nodes; set LOCAL_WORLD_SIZE");
}

#[test]
fn ranks_that_were_dealt_to_the_nodes_in_turn_are_numbered_node_by_node() {
    let on_node = |rank: usize| {
        let mut identity = Identity::of_this_process(rank, false);
        identity.process.as_mut().unwrap().host = ["b", "c", "a"][rank % 3].into();
        identity
    };
    let mut others: Vec<_> = (1..7).map(|rank| (rank, on_node(rank))).collect();
    server::number_by_node(&on_node(0), &mut others);
    let numbers: Vec<_> = others.iter().map(|(launchers, identity)| (*launchers, identity.rank)).collect();
    assert_eq!(numbers, [(3, 1), (6, 2), (1, 3), (4, 4), (2, 5), (5, 6)]);
}

#[test]
fn a_rank_that_never_comes_is_named_on_the_others() {
    let port = Port::new();
    let client = start(port.rendezvous(1, 3), PATIENT);
    for rank in [start(port.rendezvous(0, 3), 3 * HASTY), client] {
        assert_fails(rank, "rank 2 did not reach rank 0");
    }
    assert_fails(start(port.rendezvous(1, 3), HASTY), "did not reach rank 0 within 0.7 s (127.0.0.1:");
}

#[test]
fn a_second_process_with_a_ranks_number_is_refused() {
    let port = Port::new();
    let hub = start(port.rendezvous(0, 3), PATIENT);
    let mut twins = vec![start(port.rendezvous(1, 3), PATIENT), start(port.rendezvous(1, 3), PATIENT)];
    while !twins.iter().any(thread::JoinHandle::is_finished) {
        thread::sleep(Duration::from_millis(5));
    }
    twins.sort_by_key(thread::JoinHandle::is_finished);
    assert_fails(twins.remove(1), "has the same number");
    for rank in [start(port.rendezvous(2, 3), PATIENT), twins.remove(0), hub] {
        assert_eq!(rank.join().unwrap().unwrap().len(), 3);
    }
}

#[test]
fn another_version_ends_the_start_with_both_named() {
    let port = Port::new();
    let hub = start(port.rendezvous(0, 2), PATIENT);
    let mut stream = port.connect();
    let job = port.rendezvous(1, 2).name("");
    Greeting::read(&mut stream, &job).unwrap().respond(&mut stream, &Key::new(&job, "secret"), [1; 16]).unwrap();
    stream.write_all(&[frame(&("0.0.1", "rank 1")), frame(&"an older greeting")].concat()).unwrap();
    assert!(matches!(read_frame(&mut stream).unwrap(), JoinReply::Refused(why) if why.contains("rank 1 runs 0.0.1")));
    assert_fails(hub, &format!("runs flatshard {VERSION}, but rank 1 runs 0.0.1"));
}

#[test]
fn a_taken_port_is_passed_over_or_explained() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let free = Port::new();
    let taken_port = taken.local_addr().unwrap().port();
    let at = |rank, ports| Rendezvous {
        endpoint: Endpoint::Direct { hosts: vec![Endpoint::LOOPBACK.into()], ports },
        ..free.rendezvous(rank, 2)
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
    let identity = Identity::of_this_process(1, false);
    let exchange_id = ExchangeId { channel: "save#1".into(), number: 3 };
    let entry = torch_store::StoreEntry { hosts: vec!["node0".into()], port: 9, token: "t".into() };
    let real = vec![
        [&b"flatshard/2\n"[..], &[7; 16], &hmac_sha256::Hash::hash(b"job"), &[7; 48]].concat(),
        [&[0][..], &frame(&entry)].concat(),
        frame(&JoinRequest { size: 2, identity: identity.clone() }),
        frame(&JoinReply::Start { rank: 1, rank_table: RankTable::new(2, [identity]), timeout: PATIENT }),
        frame(&ToHub::Heartbeat(Status { step: Some(3), last_collective: Some("x".into()), ..Status::default() })),
        frame(&ToHub::Contribution(Contribution {
            exchange_id: exchange_id.clone(),
            what: "x".into(),
            team: 5,
            issued: vec![Default::default()],
            bytes: vec![1, 2, 3],
        })),
        frame(&FromHub::Answer { exchange_id, bytes: vec![1, 2].into() }),
        frame(&FromHub::Fail(RootCause { kind: CauseKind::Gone(1), message: "died".into() })),
    ];
    let changes = prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4);
    let damaged = (prop::sample::select(real), changes, 0..3usize).prop_map(|(mut bytes, changes, cut)| {
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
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
