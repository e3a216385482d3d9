//! The ways in which data sets spell a chat, and the fields that change its meaning.

use serde_json::{Value, json};

use crate::support::{Scratch, TEMPLATE, rendered, shown};

fn read(record: Value) -> String {
    rendered(TEMPLATE, &record, "")
}

fn reply(reply: Value) -> String {
    read(json!({ "messages": [{ "role": "user", "content": "q" }, reply] })).replace("user: q$assistant: ", "")
}

#[test]
fn every_spelling_of_a_call_and_its_result_gives_the_same_text() {
    let call = json!({ "name": "tide", "arguments": { "port": "Wick" } });
    let quoted = json!({ "name": "tide", "arguments": call["arguments"].to_string() });
    let tools = json!([{ "name": "tide" }]);
    let openai = |call: Value, role: &str, result: Value| {
        let mut message = json!({ "role": "assistant", "content": null });
        message.as_object_mut().unwrap().extend(call.as_object().unwrap().clone());
        json!([{ "role": "user", "content": "q" }, message, { "role": role, "content": result }, { "role": "assistant", "content": "a", "tool_calls": [] }])
    };
    let sharegpt =
        [("human", "q"), ("function_call", &call.to_string()), ("observation", r#"{"at": 6}"#), ("gpt", "a")];
    let records = [
        json!({ "tools": tools, "messages": openai(json!({ "tool_calls": [{ "function": call }] }), "tool", json!({ "at": 6 })) }),
        json!({ "tools": tools, "messages": openai(json!({ "tool_calls": [{ "function": quoted }] }), "tool", json!(r#"{"at": 6}"#)) }),
        json!({ "functions": tools, "messages": openai(json!({ "function_call": quoted }), "function", json!(r#"{"at": 6}"#)) }),
        json!({ "tools": tools.to_string(), "conversations": sharegpt.map(|(from, value)| json!({ "from": from, "value": value })) }),
    ];
    let want = r#"[{"name": "tide"}] user: q$assistant: [{"name": "tide", "arguments": {"port": "Wick"}}$]tool: {"at": 6}$assistant: [a$]"#;
    for record in records {
        assert_eq!(read(record), want);
    }
}

#[test]
fn alpaca_has_its_system_history_and_input() {
    let record = json!({ "instruction": "i", "input": "x", "output": "o", "system": "s", "history": [["q", "a"]], "text": "no" });
    assert_eq!(read(record), "system: s$user: q$assistant: [a$]user: i\nx$assistant: [o$]");
    assert_eq!(read(json!({ "instruction": "i", "input": "", "output": "o" })), "user: i$assistant: [o$]");
}

#[test]
fn text_parts_are_joined_and_reasoning_goes_by_any_of_its_names() {
    let parts = json!([{ "type": "text", "text": "a" }, { "type": "text", "text": "b" }]);
    assert_eq!(reply(json!({ "role": "assistant", "content": parts })), "[ab$]");
    for name in ["reasoning_content", "thinking", "reasoning"] {
        assert_eq!(reply(json!({ "role": "assistant", "content": "a", name: "r" })), "[(r)a$]");
    }
}

#[test]
fn a_reply_that_is_marked_as_unwanted_does_not_count() {
    let chat = |mark: &str, value: Value| {
        let ask = json!({ "role": "user", "content": "q" });
        json!({ "messages": [ask, { "role": "assistant", "content": "a", mark: value }, ask, { "role": "assistant", "content": "b" }] })
    };
    let only_last = "user: q$assistant: a$user: q$assistant: [b$]";
    for (mark, value) in [("weight", json!(0)), ("train", json!(false)), ("loss", json!(false))] {
        assert_eq!(read(chat(mark, value)), only_last);
    }
    assert_eq!(rendered(TEMPLATE, &chat("weight", json!(1.0)), "--last-turn-only"), only_last);

    let mut rejected = chat("weight", json!(1));
    rejected["label"] = json!(false);
    for record in [rejected, json!({ "prompt": "q", "completion": "a", "label": false })] {
        assert!(read(record).contains("no token counts"));
    }
    assert_eq!(read(json!({ "text": "ab", "label": false })), "a[b$]");
}

#[test]
fn what_cannot_be_honoured_is_refused_with_its_message() {
    for (message, cause) in [
        (json!({ "role": "assistant", "content": "a", "weight": 0.5 }), "its weight is 0.5"),
        (json!({ "role": "assistant", "content": [{ "type": "image" }] }), "only text can be read"),
        (json!({ "role": "assistant", "tool_calls": [{ "name": "f", "arguments": "{" }] }), "arguments must be JSON"),
        (json!({ "from": "function_call", "value": "f()" }), "must be JSON"),
    ] {
        let error = reply(message);
        assert!(error.starts_with("a.jsonl: line 1: message 2: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_chat_that_lacks_its_picture_or_its_reply_is_refused() {
    let ask = json!({ "role": "user", "content": [{ "type": "text", "value": "q" }] });
    let whole = json!([ask, { "role": "assistant", "content": "a" }]);
    assert!(read(json!({ "messages": whole, "images": ["a.jpg"] })).ends_with("only text can be read"));
    assert!(read(json!({ "messages": [ask], "chosen": "a" })).contains("preference data"));
    assert_eq!(read(json!({ "messages": whole, "images": [], "chosen": "a" })), "user: q$assistant: [a$]");
}

#[test]
fn a_text_that_has_its_begin_token_gets_no_second_and_tokens_of_the_config_are_known() {
    let scratch = Scratch::new();
    let model = crate::support::fixture("bytelevel");
    for name in ["config.json", "tokenizer.json"] {
        scratch.write(&format!("model/{name}"), std::fs::read(model.join(name)).unwrap());
    }
    let added = json!({ "added_tokens_decoder": { "400": { "content": "<|bell|>", "special": true } } });
    scratch.write("model/tokenizer_config.json", added.to_string());
    let files = scratch.settings("--model ./model/config.json").model.open().unwrap().files;
    let tokenizer = flatshard_data::Tokenizer::new(&files).unwrap();
    for text in ["<|bell|>", "<|begin|><|bell|>"] {
        assert_eq!(tokenizer.encode_with_start(text).unwrap(), [1, 400]);
    }
}

#[test]
fn ready_tokens_count_as_their_labels_and_masks_say_and_lose_their_padding() {
    let ids = json!([97, 98, 99, 256, 0]);
    let padded = json!([1, 1, 1, 1, 0]);
    assert_eq!(
        read(json!({ "input_ids": ids, "labels": [-100, -100, 99, 256, 0], "attention_mask": padded })),
        "ab[c$]"
    );
    assert_eq!(read(json!({ "input_ids": ids, "completion_mask": [0, 1, 0, 1, 0], "text": "other" })), "a[b]c[$]");
    assert_eq!(read(json!({ "input_ids": ids, "attention_mask": padded })), "a[bc$]");
    assert_eq!(read(json!({ "input_ids": ids, "text": "other" })), "o[ther$]");
    for (fields, why) in [
        (json!({ "input_ids": ids, "labels": [98, 99, 256, 0, -100] }), "labels are not shifted"),
        (json!({ "input_ids": ids, "labels": [97] }), "labels has 1 values, and input_ids has 5"),
        (json!({ "input_ids": ids, "position_ids": [0, 1, 0, 1, 2] }), "several packed samples"),
        (json!({ "input_ids": [1, -1] }), "which is no token"),
        (json!({ "input_ids": [1, 70_000] }), "token 70000 is not one of the model's"),
    ] {
        let error = read(fields);
        assert!(error.starts_with("a.jsonl: line 1: ") && error.contains(why), "{error}");
    }
}

#[test]
fn other_names_of_columns_are_mapped_in_json_and_tables() {
    let record = json!({ "Question": "q", "Answer": "a", "output": "stale", "messages": "stale" });
    let columns = "--data-columns instruction=Question output=Answer";
    assert_eq!(rendered(TEMPLATE, &record, columns), "user: q$assistant: [a$]");
    assert_eq!(rendered(TEMPLATE, &record, "--data-columns prompt=Question,completion=Answer"), "q[a$]");
    let error = rendered(TEMPLATE, &record, "--data-columns instruction=question output=Answer");
    assert!(error.contains("no field question"), "{error}");

    let scratch = Scratch::new();
    scratch.write("a.csv", "My title\nQUESTION;answer\nq;a\n");
    assert_eq!(
        shown(&scratch.data(&format!("--data-path ./a.csv {columns}")).unwrap().train),
        ["user: q$assistant: [a$]"]
    );
    assert!(scratch.refusal("--data-path ./a.csv").contains("--data-columns"));
}

#[test]
fn a_record_without_the_mapped_fields_keeps_its_own() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", r#"{"instruction": "q", "input": "own", "output": "a"}"#);
    let data = scratch.data("--data-path ./a.jsonl --data-columns input=context").unwrap();
    assert_eq!(shown(&data.train), ["user: q\nown$assistant: [a$]"]);
}

#[test]
fn reasoning_and_calls_may_be_parts_of_the_content() {
    let parts = json!([
        { "type": "reasoning", "value": "hm" },
        { "type": "text", "value": "a" },
        { "type": "tool_call", "value": r#"{"name": "f", "arguments": {}}"# },
    ]);
    let chat = json!({ "messages": [{ "role": "user", "content": "q" }, { "role": "assistant", "content": parts }] });
    assert_eq!(read(chat), r#"user: q$assistant: [(hm)a{"name": "f", "arguments": {}}$]"#);
}

#[test]
fn what_a_table_or_its_flags_would_lose_in_silence_is_refused() {
    let scratch = Scratch::new();
    for (name, text, flags, want) in [
        (
            "a.tsv",
            "id\ttext\n1\t\"An open quote\n2\tsecond\n3\tthe 5\" disk\n",
            "",
            "line 2: a cell starts with a quote",
        ),
        ("b.csv", "text\nplain\n\"Stop,\" he said\n", "", "line 3: a cell starts with a quote"),
        ("c.csv", "instruction,output,Output\nq,a,b\n", "", "two columns are named output"),
        ("d.csv", "instruction,output\nq,a\nq,\n", "", "line 3: its output has no value"),
        (
            "e.csv",
            "q,context,a\n1,2,3\n",
            "--data-columns instruction=q output=a input=contxt",
            "no record has the field contxt",
        ),
        ("f.xlsx", "PK", "", "save the sheet as CSV"),
        ("f.txt.xz", "xz", "", "compress it with gzip or zstd"),
        ("f.tar.gz", "tar", "", "unpack it"),
        (
            "g.jsonl",
            "\n{\"input_ids\": [1, 9000], \"labels\": [1, 9000]}",
            "",
            "on line 2: g.jsonl: token 9000 at index 1",
        ),
    ] {
        scratch.write(name, text);
        let refusal = scratch.refusal(&format!("--data-path ./{name} {flags}"));
        assert!(refusal.contains(want), "{refusal}");
    }
}

#[test]
fn a_template_that_leaves_out_instructions_or_tools_is_refused() {
    let plain = "{% for m in messages if m.role != 'developer' %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}\
        {% if add_generation_prompt %}assistant: {% endif %}";
    let mut messages = vec![json!({ "role": "user", "content": "q" }), json!({ "role": "assistant", "content": "a" })];
    let with_tools = json!({ "messages": messages, "tools": [{ "function": { "name": "tide" } }] });
    assert!(rendered(plain, &with_tools, "").contains("leaves out the tools"));
    messages.insert(0, json!({ "role": "developer", "content": "Be brief." }));
    let instructed = json!({ "messages": messages });
    assert!(rendered(plain, &instructed, "").contains("leaves out message 1, of the role \"developer\""));
    assert_eq!(rendered(plain, &instructed, "--allow-dropped-text"), "user: q$assistant: [a$]");
}

#[test]
fn a_validation_file_makes_splits_without_a_file_named_train() {
    let scratch = Scratch::new();
    for name in ["a/data", "a/validation", "a/test", "b/validation-0", "b/test-0", "c/notes", "c/dev/notes", "c/test"] {
        scratch.write(&format!("{name}.jsonl"), json!({ "text": name }).to_string());
    }
    let text = |folder| shown(&scratch.data(&format!("--data-path ./{folder} --no-shuffle")).unwrap().train).concat();
    let files = |folder| text(folder).matches('$').count();
    assert_eq!(["a", "b", "c"].map(files), [1, 1, 3]);
    assert!(text("a").contains("data") && text("b").contains("validation"));
}
