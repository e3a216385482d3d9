use std::fs;
use std::io::Write;

use flatshard_data::{Dataset, IGNORED, Tokenizer};

use crate::support::{Scratch, fixture, shown};

/// With samples of one token, an epoch's targets are all tokens but the first.
fn stream(data: &Dataset) -> Vec<u32> {
    let batch = data.read(0..data.samples()).unwrap();
    [&batch.tokens[..1], &batch.targets].concat()
}

fn tokens_of(scratch: &Scratch, flags: &str) -> Vec<u32> {
    stream(&scratch.data(&format!("--seq-length 1 --no-shuffle {flags}")).unwrap().train)
}

fn documents(texts: &[&str]) -> Vec<u32> {
    texts.iter().flat_map(|text| text.bytes().map(u32::from).chain([256])).collect()
}

#[test]
fn every_format_gives_the_same_documents() {
    let scratch = Scratch::new();
    let texts = ["The north light.", "The east\nlight.", "The south light."];
    let lines = texts.map(|text| serde_json::json!({ "text": text, "body": text }).to_string());
    let jsonl = lines.join("\n");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(jsonl.as_bytes()).unwrap();
    scratch.write("plain.jsonl", &jsonl);
    scratch.write("packed.jsonl.gz", gzip.finish().unwrap());
    scratch.write("packed.jsonl.zst", zstd::encode_all(jsonl.as_bytes(), 1).unwrap());
    scratch.write("array.json", format!("[\n{}\n]\n", lines.join(",\n")));
    let windows = format!("\u{feff}{}\r\n", lines.join("\r\n\r\n"));
    scratch.write("windows.JSONL", windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    scratch.write("unmarked.jsonl", jsonl.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>());
    scratch.write("folder/a.txt", texts[0]);
    scratch.write("folder/b/c.txt", texts[1].replace('\n', "\r\n"));
    scratch.write("folder/d.md", texts[2]);
    for not_data in ["folder/README.md", "folder/.hidden.txt", "folder/picture.png"] {
        scratch.write(not_data, "no");
    }
    let paths = [
        "./plain.jsonl",
        "./plain.jsonl --json-key body",
        "./packed.jsonl.gz",
        "./packed.jsonl.zst",
        "./array.json",
        "./windows.JSONL",
        "./windows.JSONL --data-encoding latin1",
        "./unmarked.jsonl --data-encoding utf-16be",
        "./folder",
        "./folder/a.txt ./folder/b ./folder/d.md",
        "@texts.parquet",
    ];
    for path in paths {
        assert_eq!(tokens_of(&scratch, &format!("--data-path {path}")), documents(&texts), "{path}");
    }
}

#[test]
fn chats_in_parquet_equal_those_in_jsonl() {
    let scratch = Scratch::new();
    let open =
        |path| shown(&scratch.data(&format!("--no-shuffle --allow-dropped-text --data-path {path}")).unwrap().train);
    assert_eq!(open("@chats.parquet"), open("@chats.jsonl")[..5]);
}

#[test]
fn token_files_of_megatron_and_numpy_are_read_as_written() {
    let both_halves = "@megatron-int32.bin @megatron-int32.idx";
    for path in ["@megatron-uint16", "@megatron-uint16.bin", "@megatron-int32.idx", both_halves, "@big-endian.npy"] {
        let tokens = tokens_of(&Scratch::new(), &format!("--model @bytelevel --data-path {path}"));
        assert_eq!(tokens, Vec::from_iter(250..300), "{path}");
    }
}

#[test]
fn a_long_document_gets_the_tokens_that_it_would_get_whole() {
    let scratch = Scratch::new();
    let text = include_str!("../../assets/lighthouse.txt").repeat(35);
    scratch.write("long.txt", &text);
    scratch.write("long.jsonl", serde_json::json!({ "text": text }).to_string());
    for model in ["--model @bytelevel", "--model @metaspace"] {
        let tokenizer = Tokenizer::new(&scratch.settings(model).model.open().unwrap().files).unwrap();
        let whole = [&[1][..], &tokenizer.encode(&text).unwrap(), &[0]].concat();
        for path in ["./long.txt", "./long.jsonl"] {
            assert!(tokens_of(&scratch, &format!("{model} --data-path {path}")) == whole, "{model} {path}");
        }
    }
}

#[test]
fn the_cache_follows_content_and_tokenizer_and_not_names() {
    let scratch = Scratch::new();
    let entries = || {
        fs::read_dir(scratch.path(".cache")).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir()).count()
    };
    for (name, text, model, want) in
        [("a", "one", "", 1), ("b", "one", "", 1), ("a", "two", "", 2), ("a", "two", "--model @bytelevel", 3)]
    {
        scratch.write(name, text);
        let tokens = tokens_of(&scratch, &format!("{model} --data-path ./{name}"));
        assert_eq!((entries(), tokens == documents(&[text])), (want, model.is_empty()));
    }
}

#[test]
fn each_epoch_is_a_new_order_of_all_samples_and_validation_is_apart() {
    let open = |flags: &str| {
        Scratch::new().data(&format!("--model @bytelevel --data-path @big-endian.npy --seq-length 1 {flags}")).unwrap()
    };
    let sorted = |mut tokens: Vec<u32>| {
        tokens.sort_unstable();
        tokens
    };
    let data = open("--split 40,9");
    let [first, second] = [0..40, 40..80].map(|epoch| data.train.read(epoch).unwrap().tokens);
    assert_ne!(first, second);
    assert_ne!(first, open("--split 40,9 --seed 1").train.read(0..40).unwrap().tokens);
    assert_eq!([sorted(first), sorted(second)], [Vec::from_iter(250..290), Vec::from_iter(250..290)]);
    assert_eq!(sorted(data.validation.unwrap().read(0..9).unwrap().tokens), Vec::from_iter(290..299));
    assert_eq!(open("--no-shuffle").train.read(48..51).unwrap().tokens, [298, 250, 251]);
}

#[test]
fn the_tokens_after_the_last_whole_sample_are_trained_on_too() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "abcdefg");
    let open = |length| scratch.data(&format!("--data-path ./a.txt --no-shuffle --seq-length {length}")).unwrap().train;
    assert_eq!(shown(&open(4)), ["a[bcde]", "e[fg$]"]);
    assert_eq!(shown(&open(50)), ["a[bcdefg$]"]);
}

#[test]
fn a_blend_takes_from_each_source_by_its_weight() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "aaa");
    scratch.write("b.txt", "b".repeat(500));
    let data = scratch.data("--data-path 0.75 ./a.txt 0.25 ./b.txt --seq-length 1").unwrap().train;
    assert_eq!(data.read(0..400).unwrap().tokens.iter().filter(|&&token| token == u32::from(b'a')).count(), 300);
}

#[test]
fn bad_data_is_refused_with_its_file_and_line() {
    let scratch = Scratch::new();
    let fixture = |name| fs::read(fixture(name)).unwrap();
    let npy = fixture("big-endian.npy");
    let parquet = fixture("texts.parquet");
    scratch.write("cut.bin", &fixture("megatron-int32.bin")[..100]);
    let cases: [(&str, &[u8], &str); 13] = [
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\" 1}", "a.jsonl: line 3: expected `:` at column 9"),
        ("b.jsonl", b"{\"text\": \"a\"\n{\"text\": \"b\"}", "b.jsonl: line 1: the record that starts here is broken"),
        ("c.jsonl", b"{\"body\": \"a\"}", "its fields are [\"body\"], and --json-key names"),
        ("d.jsonl", b"{\"messages\": [{\"role\": \"user\"}]}", "d.jsonl: line 1: message 1: it needs a content"),
        ("e.json", b"[{\"text\": \"a\"},", "e.json: line 1: the file ends before its array does"),
        ("f.jsonl", &[&b"{\"text\":"[..], &[b'['; 1000]].concat(), "f.jsonl: line 1: recursion limit exceeded"),
        (
            "latin.txt",
            b"one\ncaf\xe9 noir",
            "latin.txt: line 2 is not UTF-8 text; name the file's encoding with --data-encoding",
        ),
        ("empty.txt", b"", "empty.txt has no tokens to train on"),
        ("cut.txt.gz", b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b", "cut.txt.gz: "),
        ("cut.npy", &npy[..200], "cut.npy: the header promises 50 tokens"),
        ("high.npy", &npy, "high.npy: token 257 at index 7 is outside the model's vocabulary of 257"),
        ("cut.idx", &fixture("megatron-int32.idx"), "cut.idx: it describes 200 bytes, but its .bin file has 100"),
        ("cut.parquet", &parquet[..300], "cut.parquet: "),
    ];
    for (name, content, want) in cases {
        scratch.write(name, content);
        let message = scratch.refusal(&format!("--seq-length 8 --data-path ./{name}"));
        assert!(message.contains(want), "{message}");
    }
    assert!(
        scratch.refusal("--data-path 0.5 ./empty.txt ./empty.txt").starts_with("either every data path has a weight")
    );
}

#[test]
fn documents_of_text_are_kept_apart_and_token_files_only_with_megatrons_flags() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", r#"{"text": "ab"} {"text": "c"} {"text": "def"}"#);
    scratch.write("a.bin", [97_u16, 98, 256, 99, 256, 100, 101, 102, 256].map(u16::to_le_bytes).concat());
    let read = |flags: &str| {
        let data = scratch.data(&format!("--seq-length 6 --no-shuffle --token-dtype uint16 {flags}")).unwrap();
        let batch = data.train.read(0..2).unwrap();
        assert_eq!(batch.tokens, [97, 98, 256, 99, 256, 100, 101, 102]);
        let uncounted = Vec::from_iter((0..8).filter(|&at| batch.targets[at] == IGNORED));
        (batch.context, batch.positions, uncounted)
    };
    let joined = || vec![0, 1, 2, 3, 4, 5, 0, 1];
    let apart = || vec![0, 1, 2, 0, 1, 0, 0, 1];
    assert_eq!(read("--data-path ./a.jsonl"), (apart(), apart(), vec![]));
    assert_eq!(
        read("--data-path ./a.jsonl --reset-attention-mask=false --eod-mask-loss"),
        (joined(), apart(), vec![2, 4])
    );
    assert_eq!(read("--data-path ./a.bin"), (joined(), joined(), vec![]));
    assert_eq!(read("--data-path ./a.bin --reset-attention-mask"), (apart(), joined(), vec![]));
    assert_eq!(read("--data-path ./a.bin --reset-position-ids --eod-mask-loss"), (joined(), apart(), vec![2, 4]));
}

#[test]
fn flags_for_the_ends_of_documents_need_the_end_token_in_some_source() {
    let scratch = Scratch::new();
    scratch.write("other.bin", [97_u16, 98, 255, 99, 255].map(u16::to_le_bytes).concat());
    scratch.write("ends.bin", [97_u16, 98, 99, 100, 256].map(u16::to_le_bytes).concat());
    scratch.write("a.txt", "abcd");
    let flags = |paths: &str| format!("--seq-length 2 --token-dtype uint16 --eod-mask-loss --data-path {paths}");
    assert!(scratch.refusal(&flags("./other.bin")).contains("end token, 256"));
    for paths in ["./other.bin ./ends.bin", "1 ./other.bin 1 ./ends.bin", "./other.bin ./a.txt"] {
        assert!(scratch.data(&flags(paths)).is_ok(), "{paths}");
    }
}
