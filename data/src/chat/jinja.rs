//! The Jinja environment of Transformers, on MiniJinja.

use std::collections::BTreeMap;

use flatshard_base::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value};

use super::message::{Chat, Message};
use super::{guard, tojson};
use crate::model::ChatTemplates;

const DEFAULT: &str = "chat template";
const TOOL_USE: &str = "chat template for tools";

/// The variables that a `{% generation %}` block prints before and after its text. They are usually undefined.
pub(super) const GENERATION_VARIABLES: [&str; 2] = ["flatshard_generation_start", "flatshard_generation_end"];

/// The fuel for one rendering, which pays for instructions and for large values. It bounds time and memory.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_PER_BYTE: u64 = 100;

/// A model's compiled templates.
pub(super) struct Templates {
    environment: Environment<'static>,
    has_tool_use: bool,
}

/// The template and the variables of one chat, with which any of its messages can be rendered.
pub(super) struct Renderer {
    environment: Environment<'static>,
    name: &'static str,
    variables: BTreeMap<String, Value>,
}

impl Templates {
    pub fn new(
        sources: &ChatTemplates,
        named_tokens: &BTreeMap<String, String>,
        arguments: &serde_json::Map<String, serde_json::Value>,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(Error::invalid)?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson::tojson);
        environment.add_filter("string", python_str);
        environment.add_filter("indent", indent);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        environment.add_test("iterable", is_iterable);
        for (name, token) in named_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        for (name, value) in arguments {
            environment.add_global(name.clone(), Value::from(Serde(value)));
        }
        for (name, source) in [(DEFAULT, Some(&sources.default)), (TOOL_USE, sources.tool_use.as_ref())] {
            if let Some(source) = source {
                let compile = || environment.add_template_owned(name, with_plain_generation_tags(source));
                guard::run(compile).map_err(Error::invalid)?;
            }
        }
        Ok(Self { environment, has_tool_use: sources.tool_use.is_some() })
    }

    pub fn renderer(&self, chat: &Chat) -> Renderer {
        let mut variables = BTreeMap::from([("documents".to_owned(), Value::from(()))]);
        variables.insert("tools".into(), Serde(&chat.tools).into());
        variables.extend(chat.arguments.iter().map(|(name, value)| (name.clone(), Serde(value).into())));
        let name = if self.has_tool_use && chat.tools.is_some() { TOOL_USE } else { DEFAULT };
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_BYTE * chat.size() as u64));
        Renderer { environment, name, variables }
    }
}

impl Renderer {
    pub fn text(&self, messages: &[Message]) -> Result<String> {
        self.with(messages, &[])
    }

    /// The text, and the start of the assistant's next reply.
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        self.with(messages, &[("add_generation_prompt", true.into())])
    }

    pub fn with(&self, messages: &[Message], more: &[(&str, Value)]) -> Result<String> {
        let mut variables = self.variables.clone();
        variables
            .insert("messages".into(), Serde(Vec::from_iter(messages.iter().map(|message| &message.fields))).into());
        variables.insert("add_generation_prompt".into(), false.into());
        variables.extend(more.iter().map(|(name, value)| ((*name).to_owned(), value.clone())));
        let template = self.environment.get_template(self.name);
        guard::run(|| template?.render(variables)).map_err(|cause| match cause.kind() {
            ErrorKind::OutOfFuel => Error::new(
                flatshard_base::ErrorKind::OutOfMemory,
                "the chat template takes far too much time or memory; name another with --chat-template",
            ),
            _ => Error::invalid(cause),
        })
    }
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
}

/// Always midnight of the same day, so that the same data gives the same tokens whenever it is read.
fn strftime_now(format: &str) -> String {
    jiff::civil::date(2026, 1, 1).at(0, 0, 0, 0).strftime(format).to_string()
}

/// MiniJinja prints all else as Python does.
fn python_str(value: &Value) -> String {
    let item = |item: &Value| match item.as_str() {
        Some(text) if item.kind() == ValueKind::String => tojson::python_string(text),
        _ => python_str(item),
    };
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Number if !value.is_integer() => {
            tojson::python_float(f64::try_from(value.clone()).unwrap_or_default())
        }
        ValueKind::Seq => format!("[{}]", Vec::from_iter(items().map(|value| item(&value))).join(", ")),
        ValueKind::Map => {
            let pair = |key: Value| format!("{}: {}", item(&key), item(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", Vec::from_iter(items().map(pair)).join(", "))
        }
        _ => value.to_string(),
    }
}

/// MiniJinja's drops a newline at the end.
fn indent(text: &str, width: Option<u8>, first: Option<bool>, options: Kwargs) -> Result<String, minijinja::Error> {
    let margin = " ".repeat(options.get::<Option<u8>>("width")?.or(width).unwrap_or(4).into());
    let first = options.get::<Option<bool>>("first")?.or(first).unwrap_or(false);
    let blank = options.get::<Option<bool>>("blank")?.unwrap_or(false);
    options.assert_all_used()?;
    let line = |(index, line): (usize, &str)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        format!("{}{line}", if is_indented { &margin } else { "" })
    };
    Ok(Vec::from_iter(text.split('\n').enumerate().map(line)).join("\n"))
}

/// As in Python, where `None` is not.
fn is_iterable(value: &Value) -> bool {
    value.kind() != ValueKind::None && value.try_iter().is_ok()
}

/// Turns Transformers' own `{% generation %}` blocks into plain Jinja with the same scope and white space.
fn with_plain_generation_tags(source: &str) -> String {
    let [start, end] = GENERATION_VARIABLES;
    let plain = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => tag.replacen("generation", &format!("with %}}{{{{ {start} }}}}{{% if true"), 1),
            "endgeneration" => tag.replacen("endgeneration", &format!("endif %}}{{{{ {end} }}}}{{% endwith"), 1),
            _ => tag.to_owned(),
        }
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}
