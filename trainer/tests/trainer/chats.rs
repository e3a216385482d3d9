use std::fs;

use flatshard_trainer::Tokenizer;
use flatshard_trainer::chat::{Chat, ChatOptions, ChatTemplate, Message};
use serde_json::{Value, json};

use crate::support::{Scratch, fixture, shown};

fn json_lines(name: &str) -> Vec<Value> {
    fs::read_to_string(fixture(name)).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

fn chat(turns: &[&str]) -> String {
    let roles = ["user", "assistant"].iter().cycle();
    let messages: Vec<_> =
        roles.zip(turns).map(|(role, content)| json!({ "role": role, "content": content })).collect();
    format!("{}\n", json!({ "messages": messages }))
}

#[test]
fn text_tokens_and_masks_equal_those_of_transformers() {
    for name in ["chatml", "brackets", "thinking"] {
        let settings = Scratch::new().settings(&format!("--model @bytelevel --chat-template @templates/{name}.jinja"));
        let files = settings.model.open().unwrap().files;
        let tokenizer = Tokenizer::new(&files).unwrap();
        // Not all of them print tool calls.
        let options = ChatOptions { allow_dropped_text: true, ..ChatOptions::default() };
        let template = ChatTemplate::new(&files, &tokenizer, options).unwrap();
        let (chats, wanted) = (json_lines("chats.jsonl"), json_lines(&format!("templates/{name}.jsonl")));
        assert_eq!((chats.len(), wanted.len()), (6, 6));
        for (chat, want) in chats.iter().zip(wanted) {
            let messages = chat["messages"].as_array().unwrap().iter().cloned().map(Message::from_json);
            let messages = messages.collect::<Result<_, _>>().unwrap();
            let chat = Chat { messages, tools: chat.get("tools").cloned(), ..Chat::default() };
            let encoded = template.encode(&chat, &tokenizer).unwrap();
            let (tokens, counts): (Vec<_>, Vec<_>) =
                encoded.into_iter().map(|(id, counts)| (id, u8::from(counts))).unzip();
            assert_eq!([&json!(tokens), &json!(counts)], [&want["tokens"], &want["counts"]], "{name}");
        }
    }
}

#[test]
fn every_form_of_sample_counts_only_its_replies() {
    let scratch = Scratch::new();
    let lines = [
        r#"{"prompt": "1+1=", "completion": "2"}"#,
        r#"{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}"#,
        r#"{"prompt": [{"role": "assistant", "content": "a"}], "completion": [{"role": "Assistant ", "content": "b"}]}"#,
    ];
    scratch.write("a.jsonl", chat(&["a", "\n b", "c", "d"]) + &lines.join("\n"));
    let want = [
        "user: a$assistant: [\n b$]user: c$assistant: [d$]",
        "1+1=[2$]",
        "user: a$assistant: [b$]",
        "assistant: a$assistant: [b$]",
    ];
    let open = |flags: &str| {
        scratch.data(&format!("--data-path ./a.jsonl --seq-length 50 --no-shuffle {flags}")).unwrap().train
    };
    let (plain, packed) = (open(""), open("--pack"));
    assert_eq!((plain.samples(), packed.samples()), (4, 2));
    assert_eq!([shown(&plain), shown(&packed)], [want, want]);
    assert_eq!(plain.read(0..4).unwrap().counted(), 12);
}

#[test]
fn long_samples_are_cut_and_those_without_a_reply_are_left_out() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", [chat(&["far too long", "b"]), chat(&["a", "reply"]), chat(&["no reply"])].concat());
    let data = scratch.data("--data-path ./a.jsonl --seq-length 20").unwrap();
    assert_eq!(shown(&data.train), ["user: a$assistant: [re]"]);
    assert!(
        scratch
            .refusal("--data-path ./a.jsonl --seq-length 18")
            .contains("starts after 18 tokens; raise --seq-length")
    );
    scratch.write("b.jsonl", chat(&["no reply"]));
    assert!(scratch.refusal("--data-path ./b.jsonl").starts_with("b.jsonl: no token counts in the loss"));
}

#[test]
fn a_template_that_is_missing_or_fails_is_reported_with_the_line_of_the_chat() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", format!("\n{}", chat(&["a", "b"])));
    assert!(
        scratch
            .refusal("--model @bytelevel --data-path ./a.jsonl")
            .starts_with("a.jsonl: line 2: chats need a template")
    );
    scratch.write("raises.jinja", "{{ raise_exception('roles must alternate') }}");
    let message = scratch.refusal("--chat-template ./raises.jinja --data-path ./a.jsonl");
    assert!(message.starts_with("a.jsonl: line 2:") && message.contains("roles must alternate"), "{message}");
}
