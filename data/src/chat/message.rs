//! A message as OpenAI, ShareGPT and Transformers spell it, brought into the one form that templates read.

use flatshard_base::{Error, Result, ensure};
use serde_json::{Map, Value, json};

/// Transformers copies a reply's reasoning from any of these to the first two.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// OpenAI, Axolotl, ms-swift and LLaMA-Factory each have a field that keeps a reply out of the loss.
const WEIGHT_FIELDS: [&str; 5] = ["weight", "train", "training", "loss", "loss_weight"];

/// A conversation, in the form that Transformers' `apply_chat_template` takes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// Its messages.
    pub messages: Vec<Message>,
    /// Descriptions of the tools that the assistant may call.
    pub tools: Option<Value>,
    /// Further variables of the template, such as `enable_thinking`. They replace those of the run.
    pub arguments: Map<String, Value>,
}

impl Chat {
    /// About how many bytes of text it holds, with a share for each message's other fields.
    pub(crate) fn size(&self) -> usize {
        let mut bytes = self.tools.iter().chain(self.arguments.values()).map(text_bytes).sum();
        for message in &self.messages {
            bytes += 256 + message.fields.values().map(text_bytes).sum::<usize>();
        }
        bytes
    }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(values) => values.iter().map(|value| 8 + text_bytes(value)).sum(),
        Value::Object(fields) => fields.iter().map(|(name, value)| 8 + name.len() + text_bytes(value)).sum(),
        _ => 0,
    }
}

/// One message of a chat.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    /// What the template sees. It has a role, and no null.
    pub(super) fields: Map<String, Value>,
    /// Whether it is trained on, if it is the assistant's.
    pub counts: bool,
}

impl Message {
    /// A message of plain text.
    pub fn new(role: &str, content: &str) -> Self {
        let fields = [("role", role), ("content", content)].map(|(key, text)| (key.to_owned(), text.into()));
        Self { fields: Map::from_iter(fields), counts: true }
    }

    /// Reads a JSON object.
    pub fn from_json(message: Value) -> Result<Self> {
        let Value::Object(mut fields) = message else { return Err(Error::invalid("it must be a JSON object")) };
        fields.retain(|_, value| !value.is_null());
        for (sharegpt, name) in [("from", "role"), ("value", "content")] {
            if let Some(value) = fields.shift_remove(sharegpt) {
                fields.entry(name).or_insert(value);
            }
        }
        read_role(&mut fields)?;
        take_typed_parts(&mut fields);
        join_text_parts(&mut fields)?;
        read_tool_calls(&mut fields)?;
        if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|&name| fields.get(name)).cloned() {
            fields.entry("thinking").or_insert(reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        let has_text = ["content", "tool_calls", "reasoning_content"].iter().any(|&name| fields.contains_key(name));
        ensure!(has_text, "it needs a content, or tool calls");
        Ok(Self { counts: read_weight(&fields)?, fields })
    }

    /// `user`, `assistant`, `system`, `tool`, or one that only some template knows.
    pub fn role(&self) -> &str {
        self.text("role")
    }

    /// Its text, which is empty if it has none.
    pub fn content(&self) -> &str {
        self.text("content")
    }

    pub(super) fn is_reply(&self) -> bool {
        self.role() == "assistant"
    }

    pub(super) fn reasoning(&self) -> &str {
        self.text("reasoning_content")
    }

    /// Each with a name and arguments.
    pub(super) fn calls(&self) -> impl Iterator<Item = &Value> {
        let calls = self.fields.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
        calls.map(|call| call.get("function").unwrap_or(call))
    }

    pub(super) fn with_content(&self, content: &str) -> Self {
        let mut message = self.clone();
        message.fields.insert("content".into(), content.into());
        message
    }

    pub(super) fn with_some_content(&self) -> Self {
        self.with_content(self.content())
    }

    fn text(&self, field: &str) -> &str {
        self.fields.get(field).and_then(Value::as_str).unwrap_or_default()
    }
}

/// A template would copy "Assistant" or "gpt" into the text, and the reply would not count.
fn read_role(fields: &mut Map<String, Value>) -> Result<()> {
    let spelled = fields.get("role").and_then(Value::as_str).ok_or_else(|| Error::invalid("it needs a role"))?;
    let role = match spelled.trim().to_lowercase().as_str() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "chatgpt" | "bot" | "model" => "assistant",
        "system" => "system",
        "tool" | "observation" | "function" | "function_response" | "tool_response" => "tool",
        "function_call" | "tool_call" => {
            let calls = fields.insert("content".into(), "".into()).unwrap_or_default();
            fields.insert("tool_calls".into(), calls);
            "assistant"
        }
        _ => return Ok(()),
    };
    fields.insert("role".into(), role.into());
    Ok(())
}

/// LLaMA-Factory keeps a reply's reasoning and calls among the parts of its content.
fn take_typed_parts(fields: &mut Map<String, Value>) {
    let Some(Value::Array(parts)) = fields.get_mut("content") else { return };
    let mut take = |kind: &str| {
        let taken = parts.extract_if(.., |part| part["type"] == kind && text_of(part).is_some());
        Vec::from_iter(taken.filter_map(|part| text_of(&part).map(str::to_owned)))
    };
    let reasoning = take("reasoning");
    let calls = take("tool_call");
    if !reasoning.is_empty() {
        fields.insert("reasoning_content".into(), reasoning.concat().into());
    }
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
}

fn join_text_parts(fields: &mut Map<String, Value>) -> Result<()> {
    let is_result = fields["role"] == "tool";
    let Some(content) = fields.get_mut("content") else { return Ok(()) };
    let is_part = |part: &Value| part["type"].is_string();
    match content {
        Value::String(_) => {}
        Value::Array(parts) if parts.iter().all(is_part) && (!is_result || parts.iter().all(is_text_part)) => {
            if let Some(other) = parts.iter().find(|part| !is_text_part(part)) {
                let kind = &other["type"];
                return Err(Error::invalid(format_args!(
                    "it has a part of the type {kind}, and only text can be read"
                )));
            }
            *content = parts.iter().filter_map(text_of).collect::<String>().into();
        }
        // A tool may answer with any JSON, which a server gets as text.
        _ if is_result => *content = super::tojson::dumps(content).into(),
        _ => return Err(Error::invalid("its content must be a string, or a list of text parts")),
    }
    Ok(())
}

fn is_text_part(part: &Value) -> bool {
    ["text", "input_text", "output_text"].iter().any(|&kind| part["type"] == kind) && text_of(part).is_some()
}

fn text_of(part: &Value) -> Option<&str> {
    part["text"].as_str().or(part["value"].as_str())
}

/// JSON in a string is read as JSON. A template would quote it again, and teach calls that no server parses.
fn read_tool_calls(fields: &mut Map<String, Value>) -> Result<()> {
    let Some(calls) = fields.shift_remove("tool_calls").or_else(|| fields.shift_remove("function_call")) else {
        return Ok(());
    };
    let mut calls = match parsed(calls, "its tool call")? {
        Value::Array(calls) => calls,
        call => vec![call],
    };
    for call in &mut calls {
        *call = parsed(call.take(), "a tool call")?;
        ensure!(call.is_object(), "a tool call must be a JSON object with a name and arguments");
        if call.get("function").is_none() {
            let id = call.as_object_mut().and_then(|fields| fields.shift_remove("id"));
            *call = json!({ "type": "function", "function": call.take() });
            if let Some(id) = id {
                call["id"] = id;
            }
        }
        ensure!(call["function"]["name"].is_string(), "a tool call needs a name");
        if let Some(arguments) = call["function"].get_mut("arguments") {
            let is_blank = arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty());
            *arguments = if is_blank { json!({}) } else { parsed(arguments.take(), "a tool call's arguments")? };
        }
    }
    // Tables give every message an empty list, which templates take for a call.
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
    Ok(())
}

/// The JSON in a string, or any other value as it is.
pub(crate) fn parsed(value: Value, what: &str) -> Result<Value> {
    let Value::String(text) = value else { return Ok(value) };
    serde_json::from_str(&text).map_err(|cause| Error::invalid(format_args!("{what} must be JSON: {cause}")))
}

fn read_weight(fields: &Map<String, Value>) -> Result<bool> {
    let mut counts = true;
    for (name, value) in WEIGHT_FIELDS.iter().filter_map(|&name| Some((name, fields.get(name)?))) {
        let number = value.as_f64().or(value.as_bool().map(f64::from));
        ensure!(matches!(number, Some(0.0 | 1.0)), "its {name} is {value}, and must be 0 or 1, or false or true");
        counts &= number == Some(1.0);
    }
    Ok(counts)
}
