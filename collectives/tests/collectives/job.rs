//! Real processes for the tests: this test binary runs itself again, as a launcher or as a rank.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio, exit};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use flatshard_collectives::internal::{WorldGroups, WorldInternals};
use flatshard_collectives::{Launch, World};
use flatshard_kernels::{DType, Device, Error, ErrorKind, Result};

use crate::answers::{LARGE, SMALL, check_world_and_halves};

pub const AGAIN: [&str; 5] = ["job::process", "--exact", "--ignored", "--nocapture", "--quiet"];
/// Only so that a broken build fails instead of hanging. How fast a job ends is measured by `scripts/faults.py`.
const PATIENCE: Duration = Duration::from_secs(45);

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    env::var(format!("TEST_{name}")).ok()?.parse().ok()
}

#[test]
#[ignore = "the launchers and ranks that other tests start"]
fn process() {
    let Some(scene) = setting::<String>("SCENE") else { return };
    let code = match (Launch::is_rank().unwrap(), scene.as_str()) {
        (false, _) => launch(),
        // As a program that exits by itself: its waits must return, and its GPU memory and NCCL must let go.
        (true, "embedded") => {
            print(World::from_env().and_then(|world| rank(&world, "endless")).map(|()| ExitCode::SUCCESS))
        }
        (true, "interface") => {
            thread::spawn(|| thread::sleep(Duration::MAX));
            World::run(None, |_| {
                println!("NCCL listens on {}.", env::var("NCCL_SOCKET_IFNAME").unwrap_or_default());
                Ok(())
            })
        }
        (true, _) => World::run(None, |world| rank(world, &scene)),
    };
    exit((0..=u8::MAX).find(|&status| ExitCode::from(status) == code).unwrap().into());
}

fn launch() -> ExitCode {
    let launch = match setting::<String>("SCRIPT") {
        Some(script) => Launch::new("sh").args(["-c", &script]),
        None => Launch::of_this_program().unwrap(),
    };
    let mut launch = launch.nproc_per_node(setting("RANKS").unwrap()).max_restarts(setting("RESTARTS").unwrap_or(0));
    if let Some((node, port)) = setting("NODE").zip(setting("PORT")) {
        launch = launch.nnodes(2).node_rank(node).master_addr("localhost").master_port(port);
    }
    print(launch.run())
}

fn print(outcome: Result<ExitCode>) -> ExitCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

/// Steps until the scene ends them. The last rank is the one that misbehaves.
fn rank(world: &World, scene: &str) -> Result<()> {
    let device = if setting("CUDA") == Some(true) { world.gpu()? } else { Device::cpu_with_threads(1) };
    if scene == "answers" {
        check_world_and_halves(world, &device, &[SMALL, LARGE].concat())?;
        println!("rank {} of {} is right", world.rank(), world.size());
        return Ok(());
    }
    if scene == "refuses" && world.rank() == 1 {
        return Err(Error::invalid("this is another run's folder"));
    }
    let group = world.group(&device, &(0..world.size()).collect::<Vec<_>>())?;
    let buffer = device.zeros(DType::F32, 1, 1000)?;
    let is_last = world.rank() + 1 == world.size();
    for step in 1.. {
        world.set_step(step);
        match scene {
            _ if step != 3 => thread::sleep(Duration::from_millis(2)),
            "endless" => println!("ready {} {}", world.rank(), std::process::id()),
            "everybody fails" => return Err(Error::invalid("data.txt is missing")),
            "fails twice" if env::var("FLATSHARD_RESTART_COUNT").unwrap() == "2" => break,
            _ if !is_last => {}
            "fails" | "fails twice" => return Err(Error::new(ErrorKind::OutOfMemory, "no room for layers.7")),
            "stops" => return Err(world.stop(libc::SIGUSR1)),
            "panics" => panic!("bad index"),
            "aborts" => std::process::abort(),
            "hangs" => thread::sleep(Duration::MAX),
            "leaves" => break,
            _ => {
                let _busy = world.busy("writing slowly");
                thread::sleep(2 * world.timeout());
            }
        }
        group.all_reduce(device.stream(), buffer.view(), "layers.7")?;
        device.stream().synchronize()?;
        if scene == "slow" && step == 3 {
            break;
        }
    }
    Ok(())
}

/// A launcher or a single rank, which is killed if the test ends first.
pub struct Job {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

pub struct Output {
    pub success: bool,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Job {
    /// `variables` are `NAME=value` pairs, separated by semicolons.
    pub fn start(scene: &str, variables: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(AGAIN).env("TEST_SCENE", scene).env("RUST_BACKTRACE", "0");
        command.envs(variables.split(';').map(|pair| pair.trim().split_once('=').unwrap()));
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits for this many `ready RANK PID` lines, and returns the process ids in the order of ranks.
    pub fn ready(&mut self, ranks: usize) -> Vec<u32> {
        let parse = |line: String| {
            let (rank, pid) = line.strip_prefix("ready ")?.split_once(' ')?;
            Some((rank.parse::<usize>().unwrap(), pid.parse().unwrap()))
        };
        let mut ready: Vec<_> =
            (&mut self.stdout).lines().map_while(|line| line.ok()).filter_map(parse).take(ranks).collect();
        ready.sort();
        assert_eq!(ready.len(), ranks, "{}", std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap());
        ready.into_iter().map(|(_, pid)| pid).collect()
    }

    pub fn end(mut self) -> Output {
        eventually("the job ends", || self.child.try_wait().unwrap().is_some());
        let mut stdout = String::new();
        let mut stderr = String::new();
        self.stdout.read_to_string(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        let status = self.child.wait().unwrap();
        Output { success: status.success(), code: status.code(), stdout, stderr }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Output {
    /// It failed, and said so in exactly one line, which has all these parts.
    #[track_caller]
    pub fn assert_one_message(&self, parts: &[&str]) {
        let lines: Vec<_> = self.stderr.lines().filter(|line| !line.starts_with("note: ")).collect();
        let fits =
            matches!(lines[..], [line] if line.starts_with("error: ") && parts.iter().all(|part| line.contains(part)));
        assert!(!self.success && fits, "expected {parts:?} in one line:\n{}", self.stderr);
    }
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

pub fn state(pid: u32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub fn assert_gone(pids: &[u32]) {
    eventually("the processes are gone", || pids.iter().all(|pid| matches!(state(*pid), None | Some('Z'))));
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A loopback port that only this test's processes can take while the socket lives.
pub fn reserve_port() -> (u16, socket2::Socket) {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    (socket.local_addr().unwrap().as_socket().unwrap().port(), socket)
}
