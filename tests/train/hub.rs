//! Downloads, from a small stand-in for the hub that the test itself runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use crate::shared_folders::{WITHOUT_LOCKS, all_at_once, on};
use crate::support::{Folder, assert_matches_pytorch, fail, fixture, fixture_flags, outcome, succeed};

const WEIGHTS: &str = "hf/hub/models--me--tiny/snapshots/c0ffee/model.safetensors";
const ONE_STEP: &str = "--mock-data --seq-length 8 --train-iters 1 --threads 1";

struct Request(Vec<String>);

struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// How many bytes of the body are sent.
    cut: usize,
}

impl Request {
    fn header(&self, start: &str) -> Option<&str> {
        self.0.iter().find_map(|line| line.strip_prefix(start))
    }

    fn path(&self) -> &str {
        self.0[0].split(' ').nth(1).unwrap()
    }

    fn gets_weights(&self) -> bool {
        self.0[0].starts_with("GET") && self.path().ends_with("safetensors")
    }
}

fn empty(status: u16, headers: &str) -> Answer {
    Answer { status, headers: headers.into(), body: Vec::new(), cut: 0 }
}

/// The Llama fixture, as the repository `me/tiny`.
fn from_fixture(request: &Request) -> Answer {
    let path = fixture("llama").join(request.path().rsplit('/').next().unwrap());
    let Ok(file) = fs::read(&path) else { return empty(404, "x-repo-commit: c0ffee\r\n") };
    let sha256 = succeed(Command::new("sha256sum").arg(path)).0;
    let headers = format!("x-repo-commit: c0ffee\r\nx-linked-etag: \"{}\"\r\n", &sha256[..64]);
    let from = request.header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    Answer { status: if from > 0 { 206 } else { 200 }, headers, body: file[from..].to_vec(), cut: usize::MAX }
}

/// Returns its address, and the requests that it gets.
fn serve(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> (String, Receiver<Request>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (log, requests)) = (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
            let request = Request(lines.collect());
            let Answer { status, headers, body, cut } = answer(&request);
            let sent = if request.0[0].starts_with("GET") { body.len().min(cut) } else { 0 };
            let _ = log.send(request);
            let head =
                format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent]].concat());
        }
    });
    (address, requests)
}

fn train(folder: &Folder, address: &str, flags: &str) -> Command {
    let mut command = folder.command(&format!("train --model me/tiny {flags}"));
    command.env("HF_ENDPOINT", address).env("HF_HOME", "~/hf").env_remove("HF_HUB_OFFLINE");
    command
}

#[test]
fn a_private_model_is_downloaded_once_a_node_survives_a_break_and_then_works_offline() {
    let (address, requests) = serve(|request| match request.header("authorization: ") {
        Some("Bearer open-sesame") if request.header("range").is_none() => {
            Answer { cut: 50_000, ..from_fixture(request) }
        }
        Some("Bearer open-sesame") => from_fixture(request),
        _ => empty(401, ""),
    });
    let folder = Folder::new();
    let train = || train(&folder, &address, &format!("--revision v1 --nproc-per-node 3 {}", fixture_flags()));
    assert!(fail(&mut train()).contains("set HF_TOKEN"));
    assert_eq!(requests.try_iter().count(), 1);

    folder.write("hf/token", "open-sesame\n");
    succeed(&mut train());
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama", 1e-4);
    let asked: Vec<_> = requests.try_iter().collect();
    assert_eq!(asked.iter().filter(|request| request.path().contains("/v1/")).count(), 1);
    let ranges: Vec<_> =
        asked.iter().filter(|request| request.gets_weights()).map(|get| get.header("range: ")).collect();
    assert_eq!(ranges, [None, Some("bytes=50000-")]);
    assert!(fs::read_link(folder.path(WEIGHTS)).unwrap().starts_with("../../blobs"));

    succeed(
        train().env("HF_HUB_OFFLINE", "1").env("HF_HOME", "elsewhere").env("HUGGINGFACE_HUB_CACHE", "$HOME/hf/hub"),
    );
    assert_eq!(requests.try_iter().count(), 0);
    fs::remove_file(folder.path("hf/token")).unwrap();
    assert!(succeed(&mut train()).1.contains(
        "401 Unauthorized; check the name, or set HF_TOKEN for a private or gated model; using the cached copy"
    ));
}

#[test]
fn too_many_requests_are_tried_again_and_bytes_with_another_hash_are_not_kept() {
    let mut count = 0;
    let mut downloads = 0;
    let (address, _) = serve(move |request| {
        count += 1;
        if count % 5 == 1 {
            return empty(429, "retry-after: 0\r\n");
        }
        let mut answer = from_fixture(request);
        downloads += usize::from(request.gets_weights());
        if request.gets_weights() && downloads == 1 {
            answer.body[60_000] ^= 1;
        }
        answer
    });
    let folder = Folder::new();
    assert!(fail(&mut train(&folder, &address, ONE_STEP)).contains("another SHA-256"));
    assert!(folder.contents("hf").values().all(|bytes| bytes.len() < 60_000));
    succeed(&mut train(&folder, &address, ONE_STEP));
}

#[test]
fn the_token_follows_no_redirect_to_another_port_and_a_password_is_never_printed() {
    let (store, at_store) = serve(from_fixture);
    let (address, at_hub) = serve(move |request| match request.gets_weights() {
        true => empty(302, &format!("location: {store}/model.safetensors\r\n")),
        false => from_fixture(request),
    });
    succeed(train(&Folder::new(), &address, ONE_STEP).env("HF_TOKEN", "open-sesame"));
    let has_token = |request: Request| request.header("authorization").is_some();
    assert!(at_hub.try_iter().all(has_token));
    assert_eq!(Vec::from_iter(at_store.try_iter().map(has_token)), [false]);

    let (address, requests) = serve(|_| empty(403, ""));
    let error = fail(&mut train(&Folder::new(), &address.replace("//", "//me:hunter2@"), ONE_STEP));
    assert!(error.contains(&address) && !error.contains("hunter2"), "{error}");
    assert!(requests.recv().unwrap().header("authorization: Basic").is_some());
}

#[test]
fn many_jobs_fill_one_hub_cache_with_each_file_once() {
    for kind in WITHOUT_LOCKS {
        let (folder, (address, _)) = (Folder::new(), serve(from_fixture));
        for output in all_at_once((0..6).map(|_| on(kind, &folder, train(&folder, &address, ONE_STEP)))) {
            assert!(output.status.success(), "{kind}: {output:?}");
        }
        assert!(fs::read(folder.path(WEIGHTS)).unwrap() == fs::read(fixture("llama/model.safetensors")).unwrap());
        assert!(folder.contents("hf").keys().all(|name| !name.contains("incomplete") && !name.contains("claim")));
    }
}

#[test]
fn a_cache_that_takes_no_notes_still_serves_its_model() {
    let (folder, (address, _)) = (Folder::new(), serve(from_fixture));
    succeed(&mut train(&folder, &address, ONE_STEP));
    // Unlike a mode, a file in a folder's place stops root too.
    let notes = "hf/hub/models--me--tiny/.no_exist";
    fs::remove_dir_all(folder.path(notes)).unwrap();
    folder.write(notes, "");
    succeed(&mut train(&folder, &address, ONE_STEP));
}

#[test]
fn a_finished_download_removes_other_parts_and_their_live_writer_goes_on() {
    let (arrive, arrived) = mpsc::channel();
    let (release, released) = mpsc::channel();
    let (slow, _) = serve(move |request| {
        if request.gets_weights() {
            arrive.send(()).unwrap();
            released.recv().unwrap()
        }
        from_fixture(request)
    });
    let folder = Folder::new();
    let overtaken = train(&folder, &slow, ONE_STEP).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    arrived.recv().unwrap();
    let has_part = || folder.contents("hf").keys().any(|name| name.contains("incomplete"));
    assert!(has_part());
    fs::remove_file(folder.path("hf/hub/models--me--tiny/model.safetensors.claim")).unwrap();
    succeed(&mut train(&folder, &serve(from_fixture).0, ONE_STEP));
    assert!(!has_part());
    release.send(()).unwrap();
    let (status, stderr) = outcome(overtaken);
    assert_eq!(status, Some(0), "{stderr}");
}

#[test]
fn a_failing_hub_is_named_first_and_every_retry_is_announced() {
    let (address, _) = serve(|_| empty(500, ""));
    let output = train(&Folder::new(), &address, ONE_STEP).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(stderr.contains("500 Internal Server Error; asking again in 0.5 s"), "{stderr}");
    assert!(stderr.contains("error: cannot download"), "{stderr}");
}
