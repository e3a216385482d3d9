//! Downloads, from a small stand-in for the hub that the test itself runs.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};

use crate::support::{Folder, assert_matches_pytorch, fail, fixture, fixture_flags, succeed};

/// Serves the Llama fixture as the private `me/tiny` at revision `v1`, and breaks off the first try at the weights.
/// Returns its address, and the requests that it gets.
fn start_hub() -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (log, requests)) = (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
    std::thread::spawn(move || listener.incoming().try_for_each(|stream| log.send(answer(stream.unwrap()))));
    (address, requests)
}

fn answer(mut stream: TcpStream) -> String {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let path = lines[0].split(' ').nth(1).unwrap();
    let name = ["v1", "c0ffee"].iter().find_map(|revision| path.strip_prefix(&format!("/me/tiny/resolve/{revision}/")));
    let from: Option<usize> = header("range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
    let (status, body) = match (name.and_then(|name| fs::read(fixture("llama").join(name)).ok()), from) {
        _ if header("authorization: ") != Some("Bearer open-sesame") => (401, Vec::new()),
        (None, _) => (404, Vec::new()),
        (Some(file), None) => (200, file),
        (Some(file), Some(from)) => (206, file[from..].to_vec()),
    };
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nx-repo-commit: c0ffee\r\ncontent-length: {}\r\nconnection: close\r\n\r\n",
        body.len()
    )
    .unwrap();
    if lines[0].starts_with("GET") {
        stream.write_all(if status == 200 { &body[..body.len().min(50_000)] } else { &body }).unwrap();
    }
    format!("{status} {path}")
}

#[test]
fn a_private_model_is_downloaded_once_survives_a_break_and_then_works_offline() {
    let (folder, (address, requests)) = (Folder::new(), start_hub());
    let train = || {
        let mut command =
            folder.command(&format!("train --model me/tiny --revision v1 --nproc-per-node 2 {}", fixture_flags()));
        command.env("HF_ENDPOINT", &address).env("HF_HOME", folder.path("hf"));
        command
    };
    assert!(fail(train().env_remove("HF_HUB_OFFLINE")).contains("set HF_TOKEN"));

    folder.write("hf/token", "open-sesame\n");
    succeed(train().env_remove("HF_HUB_OFFLINE"));
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama", 1e-4);
    let weights: Vec<_> = requests.try_iter().filter(|request| request.ends_with("safetensors")).collect();
    assert_eq!(weights, [200, 206].map(|status| format!("{status} /me/tiny/resolve/c0ffee/model.safetensors")));
    assert!(folder.path("hf/hub/models--me--tiny/snapshots/c0ffee/model.safetensors").is_file());

    succeed(&mut train());
    assert_eq!(requests.try_iter().count(), 0);
}
