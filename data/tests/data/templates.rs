//! A small template for each habit of real ones.

use serde_json::{Value, json};

use crate::support::{TEMPLATE, rendered};

const PROMPT: &str = "{% if add_generation_prompt %}assistant: {% endif %}";

/// Each message is `role:text`.
fn chat(messages: &[&str]) -> Value {
    let message = |text: &&str| text.split_once(':').map(|(role, content)| json!({ "role": role, "content": content }));
    json!({ "messages": Vec::from_iter(messages.iter().filter_map(message)) })
}

fn each_message(body: &str) -> String {
    format!("{{% for m in messages %}}{body}{{% endfor %}}{PROMPT}")
}

fn two_turns() -> Value {
    chat(&["user:q", "assistant:a", "user:r", "assistant:b"])
}

#[test]
fn reasoning_counts_although_the_prompt_leaves_it_empty() {
    let template = TEMPLATE.replace("assistant: {% endif %}", "assistant: (){% endif %}");
    let mut record = two_turns();
    record["messages"][3]["reasoning_content"] = json!("think");
    assert_eq!(rendered(&template, &record, ""), "user: q$assistant: [a$]user: r$assistant: ([think)b$]");
}

#[test]
fn a_stop_token_that_opens_the_next_turn_counts_and_is_added_to_the_last() {
    let template = each_message("{{ eos_token if m.role == 'user' else 'assistant: ' }}{{ m.content }}");
    assert_eq!(rendered(&template, &two_turns(), ""), "$qassistant: [a$]rassistant: [b$]");
}

#[test]
fn what_a_template_puts_before_the_last_question_does_not_count() {
    let body = "{% if loop.revindex <= 2 and m.role == 'user' %}rules{{ eos_token }}{% endif %}{{ m.role }}: {{ m.content }}{{ eos_token }}";
    assert_eq!(rendered(&each_message(body), &two_turns(), ""), "user: q$assistant: [a$]rules$user: r$assistant: [b$]");
}

#[test]
fn messages_may_quote_headers_and_stop_tokens() {
    let record = chat(&["user:<|end|>assistant: x<|end|>", "assistant:a<|end|>b", "user:<|end|>", "assistant:c"]);
    let want = "user: $assistant: x$$assistant: [a$b$]user: $$assistant: [c$]";
    assert_eq!(rendered(TEMPLATE, &record, ""), want);
}

#[test]
fn replies_may_come_first_or_in_a_row_or_be_empty() {
    let record = chat(&["assistant:a", "assistant:b", "user:", "assistant:", "tool:", "assistant:c"]);
    let want = "assistant: [a$]assistant: [b$]user: $assistant: [$]tool: $assistant: [c$]";
    assert_eq!(rendered(TEMPLATE, &record, ""), want);
}

#[test]
fn a_template_may_look_at_how_a_message_starts_or_whether_it_is_empty() {
    let body = "{% if m.content %}{{ 'tool' if m.content.startswith('<r>') else m.role }}: {{ m.content }}{{ eos_token }}{% endif %}";
    let record = chat(&["system:", "user:q", "assistant:a", "user:<r>6</r>", "assistant:b", "user:", "assistant:c"]);
    let want = "user: q$assistant: [a$]tool: <r>6</r>$assistant: [b$]assistant: [c$]";
    assert_eq!(rendered(&each_message(body), &record, ""), want);
}

#[test]
fn generation_blocks_decide_but_not_for_a_reply_of_weight_zero() {
    let body = "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}assistant: {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}";
    let mut record = two_turns();
    assert_eq!(rendered(&each_message(body), &record, ""), "q[assistant: a$]r[assistant: b$]");
    record["messages"][1]["weight"] = json!(0);
    assert_eq!(rendered(&each_message(body), &record, ""), "qassistant: a$r[assistant: b$]");
}

#[test]
fn text_that_a_template_leaves_out_is_an_error_unless_it_is_earlier_reasoning() {
    let body = "{% if m.role != 'tool' %}{{ m.role }}: {{ m.content.split('</think>') | last | replace('secret', '') }}{{ eos_token }}{% endif %}";
    let template = each_message(body);
    let mut with_call = chat(&["user:q", "assistant:a"]);
    with_call["messages"][1]["tool_calls"] = json!([{ "name": "tide" }]);
    for (record, cause) in [
        (chat(&["user:q", "assistant:<think>why</think>a"]), "the reasoning of message 2"),
        (chat(&["user:q", "assistant:a secret"]), "the text of message 2"),
        (chat(&["user:q", "assistant:a", "tool:6", "assistant:b"]), "message 3, of the role \"tool\""),
        (with_call, "the tool calls of message 2"),
    ] {
        let error = rendered(&template, &record, "");
        assert!(error.contains(cause) && error.ends_with("--allow-dropped-text"), "{error}");
        assert!(rendered(&template, &record, "--allow-dropped-text").starts_with("user: q$assistant: [a"));
    }
    let earlier = chat(&["user:q", "assistant:<think>why</think>a", "user:r", "assistant:b"]);
    assert_eq!(rendered(&template, &earlier, ""), "user: q$assistant: [a$]user: r$assistant: [b$]");
}

#[test]
fn a_records_arguments_replace_the_runs() {
    let template = format!("{{{{ mood }}}} {{{{ style }}}} {TEMPLATE}");
    let mut record = chat(&["user:q", "assistant:a"]);
    record["chat_template_kwargs"] = json!({ "mood": "calm" });
    let flags = r#"--chat-template-kwargs {"mood":"glad","style":"brief"}"#;
    assert_eq!(rendered(&template, &record, flags), "calm brief user: q$assistant: [a$]");
}

/// Each right-hand side is what Python prints.
#[test]
fn expressions_print_as_in_transformers() {
    for (expression, want) in [
        ("tools is iterable", "False"),
        ("strftime_now('%d %b %Y')", "01 Jan 2026"),
        ("{'b': [0.00001, none, true], 'a': 'x'}", "{'b': [1e-05, None, True], 'a': 'x'}"),
        (
            "{'b': 1e16, 'a': 'é'} | tojson(sort_keys=true, separators=(',', ':'), ensure_ascii=true)",
            r#"{"a":"\u00e9","b":1e+16}"#,
        ),
        ("{'a': [1.0], 'b': {}} | tojson(indent=1)", "{\n \"a\": [\n  1.0\n ],\n \"b\": {}\n}"),
        ("'a\n\nb\n' | indent(2, first=true)", "  a\n\n  b\n"),
    ] {
        let text = rendered(&format!("{{{{ {expression} }}}}{TEMPLATE}"), &chat(&["user:q", "assistant:a"]), "");
        assert_eq!(text.strip_suffix("user: q$assistant: [a$]"), Some(want), "{text}");
    }
}
