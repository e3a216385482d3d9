//! Only data is trained on, and no file is misread.

use flatshard_data::Dataset;

use crate::support::{Scratch, shown};

fn texts(data: &Dataset) -> String {
    shown(data).concat().replace(['[', ']'], "")
}

fn read(scratch: &Scratch, flags: &str) -> String {
    texts(&scratch.data(&format!("--no-shuffle --data-path {flags}")).unwrap().train)
}

#[test]
fn tables_read_alike_however_a_spreadsheet_saved_them() {
    let scratch = Scratch::new();
    for table in [
        "id,text\n1,\"a, b; \"\"c\"\"\"\n2,\"d\ne\"\n",
        "\u{feff}My data;;\r\n;;\r\nID; Text ;\r\n1;\"a, b; \"\"c\"\"\";\r\n;;\r\n\r\n2;\"d\r\ne\";\r\n",
        "TEXT\tnote, more\na, b; \"c\"\tx\n\"d\ne\"\t\n",
        "text\na, b; \"c\"\n\"d\ne\"",
    ] {
        scratch.write("a.csv", table);
        assert_eq!(read(&scratch, "./a.csv"), "a, b; \"c\"$d\ne$", "{table:?}");
    }
    scratch.write("pairs.tsv", "Prompt\tCompletion\tLabel\n1+1=\t2\tTRUE\n1+1=\t3\tFALSE\n");
    assert_eq!(shown(&scratch.data("--data-path ./pairs.tsv").unwrap().train), ["1+1=[2$]"]);
    scratch.write("named.csv", "Body,text\nyes,no\n");
    assert_eq!(read(&scratch, "./named.csv --json-key BODY"), "yes$");
}

#[test]
fn raw_tokens_need_their_type_unless_a_header_gives_it() {
    let scratch = Scratch::new();
    let want = "abcd".repeat(40);
    let narrow: Vec<u8> = want.bytes().flat_map(|token| [token, 0]).collect();
    let mut header: Vec<u8> = [20_240_520, 1, 160].into_iter().flat_map(u32::to_le_bytes).collect();
    header.resize(1024, 0);
    scratch.write("llmc.bin", [header, narrow.clone()].concat());
    scratch.write("wide.bin", Vec::from_iter(want.bytes().flat_map(|token| [token, 0, 0, 0])));
    for name in ["plain.bin", "olmo.npy"] {
        scratch.write(name, &narrow);
        assert!(scratch.refusal(&format!("--data-path ./{name}")).contains("--token-dtype"));
    }
    for flags in [
        "./llmc.bin",
        "./plain.bin --token-dtype uint16",
        "./olmo.npy --token-dtype uint16",
        "./wide.bin --token-dtype int32",
    ] {
        assert_eq!(read(&scratch, &format!("{flags} --seq-length 200")), want, "{flags}");
    }
    assert!(scratch.refusal("--data-path ./wide.bin --token-dtype uint16").ends_with("--token-dtype uint32"));
}

#[test]
fn a_folder_gives_its_train_split_to_train_on_and_its_validation_split_to_judge_by() {
    let scratch = Scratch::new();
    for (name, text) in [("data/train-0.jsonl", "a"), ("data/validation-0.jsonl", "v"), ("data/test-0.jsonl", "t")] {
        scratch.write(&format!("hub/{name}"), format!(r#"{{"text": "{text}{text}"}}"#));
    }
    for name in ["readme.md", "LICENSE.txt", "cache/0a-GPTDataset-train-shuffle_index.npy", "dataset_infos.json"] {
        scratch.write(&format!("hub/{name}"), "no");
    }
    scratch.write("hub/the-acid-test.txt", "bb");
    for flags in ["", "--valid-data-path ./hub"] {
        let data = scratch.data(&format!("--no-shuffle --data-path ./hub {flags}")).unwrap();
        assert_eq!([texts(&data.train), texts(&data.validation.unwrap())], ["aa$bb$", "vv$"]);
    }
    scratch.write("whole/test.txt", "all");
    assert_eq!(read(&scratch, "./whole"), "all$");
}

#[test]
fn a_file_whose_name_says_nothing_goes_by_its_start() {
    let scratch = Scratch::new();
    scratch.write("train.zst", zstd::encode_all(&br#"{"text": "record"}"#[..], 1).unwrap());
    scratch.write("notes", "{prose}");
    assert_eq!(read(&scratch, "./train.zst ./notes"), "record${prose}$");
}

#[test]
fn what_would_be_misread_is_refused() {
    let scratch = Scratch::new();
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";
    for (name, content, cause) in [
        ("a.txt", pointer, "git lfs pull"),
        ("a.parquet", pointer, "git lfs pull"),
        ("a.csv", "id,body\n1,a\n", "a.csv: no header has a column named text"),
        ("c.csv", "text\na\n\"b\nc\n", "c.csv: line 3: a quote is opened and never closed"),
        ("b.csv", "id,text\n1,a, b\n", "b.csv: line 2: it has 3 cells"),
    ] {
        scratch.write(name, content);
        let error = scratch.refusal(&format!("--data-path ./{name}"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn validation_paths_keep_the_files_beside_a_folder_with_splits() {
    let scratch = Scratch::new();
    for (name, text) in
        [("hub/train.txt", "aa"), ("hub/validation.txt", "vv"), ("own.txt", "ww"), ("plain/x.txt", "xx")]
    {
        scratch.write(name, text);
    }
    let data = scratch.data("--data-path ./hub --valid-data-path ./hub ./own.txt ./plain").unwrap();
    assert_eq!(texts(&data.validation.unwrap()), "vv$ww$xx$");
}

#[test]
fn compressed_tokens_are_refused() {
    let scratch = Scratch::new();
    scratch.write("tokens/a.bin.zst", zstd::encode_all(&b"a\0b\0"[..], 1).unwrap());
    for path in ["./tokens", "./tokens/a.bin.zst"] {
        let error = scratch.refusal(&format!("--data-path {path} --token-dtype uint16"));
        assert!(error.starts_with("tokens/a.bin.zst is compressed"), "{error}");
    }
}
