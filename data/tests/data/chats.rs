use std::fs;

use flatshard_data::Tokenizer;
use flatshard_data::chat::{Chat, ChatOptions, ChatTemplate, Message};
use serde_json::{Value, json};

use crate::support::{Scratch, TEMPLATE, fixture, shown};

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
        let chats = json_lines("chats.jsonl");
        let wanted = json_lines(&format!("templates/{name}.jsonl"));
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
    let plain = open("");
    let packed = open("--pack");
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
        scratch.refusal("--data-path ./a.jsonl --seq-length 18").contains("starts after 18 tokens; raise --seq-length")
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

#[test]
fn chats_stay_whole_up_to_the_models_limit_and_a_longer_one_is_refused_with_its_line() {
    let scratch = Scratch::new();
    for name in ["tokenizer.json", "config.json", "tokenizer_config.json"] {
        let text = std::fs::read_to_string(fixture("bytelevel").join(name)).unwrap();
        let mut json: serde_json::Value = text.parse().unwrap();
        if name == "config.json" {
            json["max_position_embeddings"] = 2000.into();
        }
        scratch.write(name, json.to_string());
    }
    let record = |length| format!(r#"{{"input_ids": {0:?}, "labels": {0:?}}}"#, vec![7; length]) + "\n";
    scratch.write("a.jsonl", [record(5), record(2001), record(1500)].concat());
    for flags in ["", "--pack"] {
        let data = scratch.data(&format!("--model ./config.json --data-path ./a.jsonl {flags}")).unwrap();
        assert_eq!(data.longest, 2000);
        assert_eq!(data.train.read(0..data.train.samples()).unwrap().counted(), 4 + 2000 + 1499);
    }
    scratch.write("b.jsonl", [record(5), record(2002)].concat());
    let error = scratch.refusal("--model ./config.json --data-path ./b.jsonl");
    assert!(
        error.starts_with("b.jsonl: line 2: the record has 2001 tokens") && error.contains("--seq-length 2000"),
        "{error}"
    );
}

#[test]
fn a_long_chat_gets_the_tokens_that_it_would_get_in_one_piece() {
    for model in ["bytelevel", "metaspace"] {
        let scratch = Scratch::new();
        let text = "The keeper  trims the wick,\nand näive 灯台 logs. ".repeat(3000);
        scratch.write("a.jsonl", serde_json::json!({ "prompt": text, "completion": text }).to_string());
        let flags = format!("--model @{model}/config.json --data-path ./a.jsonl --seq-length 1000000");
        let batch = scratch.data(&flags).unwrap().train.read(0..1).unwrap();
        let tokenizer = Tokenizer::new(&scratch.settings(&flags).model.open().unwrap().files).unwrap();
        assert_eq!(batch.tokens, tokenizer.encode_with_start(&text.repeat(2)).unwrap());
        let counted = tokenizer.decode(&batch.targets[batch.targets.len() - batch.counted() as usize..]).unwrap();
        assert!(counted.trim_start().starts_with("The keeper") && counted.matches("keeper").count() == 3000);
    }
}

#[test]
fn an_old_llama_tokenizer_marks_a_space_only_at_the_start_unless_it_is_legacy() {
    let scratch = Scratch::new();
    let steps = serde_json::json!([
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ]);
    let end = serde_json::json!({
        "id": 0, "content": "</s>", "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false,
    });
    let tokenizer = serde_json::json!({
        "added_tokens": [end],
        "normalizer": { "type": "Sequence", "normalizers": steps },
        "model": { "type": "BPE", "vocab": { "</s>": 0, "▁": 1, "a": 2 }, "merges": [] },
    });
    scratch.write("tokenizer.json", tokenizer.to_string());
    for (legacy, want) in [(false, &[1, 2, 0, 2][..]), (true, &[1, 2, 0, 1, 2])] {
        let config = serde_json::json!({ "tokenizer_class": "LlamaTokenizer", "legacy": legacy });
        scratch.write("tokenizer_config.json", config.to_string());
        let files = scratch.settings("--tokenizer-model ./tokenizer.json").model.open().unwrap().files;
        assert_eq!(Tokenizer::new(&files).unwrap().encode("a</s>a").unwrap(), want);
    }
}

#[test]
fn the_template_for_tools_may_lie_in_a_folder_of_its_own() {
    let scratch = Scratch::new();
    scratch.write("model/chat_template.jinja", TEMPLATE);
    scratch.write("model/additional_chat_templates/tool_use.jinja", format!("T{TEMPLATE}"));
    let plain = chat(&["q", "a"]);
    scratch.write("a.jsonl", plain.replacen('{', r#"{"tools": [1], "#, 1) + &plain);
    let data = scratch.data("--chat-template ./model --data-path ./a.jsonl --no-shuffle").unwrap();
    assert_eq!(shown(&data.train), ["T[1] user: q$assistant: [a$]", "user: q$assistant: [a$]"]);
}
