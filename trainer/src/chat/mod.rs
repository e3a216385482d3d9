//! Chat templates, rendered as Transformers renders them.

mod mask;
mod tojson;

use std::collections::BTreeMap;

use flatshard_kernels::{Error, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::Value;

use crate::source::ModelFiles;
use crate::tokenizer::Tokenizer;

const NAME: &str = "chat template";

/// The most instructions that one rendering may run, so that a template's endless loop ends.
const FUEL: u64 = 50_000_000;

/// A conversation, in the form that Transformers' `apply_chat_template` takes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chat {
    /// Objects with a `role` and a `content`.
    pub messages: Vec<Value>,
    /// Descriptions of the tools that the assistant may call, or null.
    pub tools: Value,
    /// How many messages are only a prompt: replies among them do not count in the loss.
    pub prompt_messages: usize,
}

/// A model's chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// The template among a model's files.
    pub fn new(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self> {
        let source = files.chat_template()?.ok_or_else(|| {
            Error::invalid(format_args!(
                "chats need a template, and {} has none; name a Jinja file or another model with --chat-template",
                files.origin
            ))
        })?;
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson::tojson);
        environment.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        for (name, token) in tokenizer.named_tokens() {
            environment.add_global(name.clone(), token.clone());
        }
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(failure)?;
        Ok(Self { environment })
    }

    /// The text of `messages`. With `open_reply`, it ends with the start of the assistant's next turn.
    pub fn render(&self, messages: &[Value], tools: &Value, open_reply: bool) -> Result<String> {
        let context = BTreeMap::from([
            ("messages", minijinja::Value::from(Serde(messages))),
            ("tools", Serde(tools).into()),
            ("documents", ().into()),
            ("add_generation_prompt", open_reply.into()),
        ]);
        self.environment.get_template(NAME).and_then(|template| template.render(context)).map_err(failure)
    }
}

fn failure(cause: minijinja::Error) -> Error {
    Error::invalid(cause)
}

/// Turns Transformers' own `{% generation %}` blocks into plain Jinja that treats white space alike.
fn without_generation_tags(source: &str) -> String {
    let plain = |tag: &str| {
        let inside = tag.split_once("%}").map_or("", |(inside, _)| inside);
        match inside.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)) {
            "generation" => tag.replacen("generation", "if true", 1),
            "endgeneration" => tag.replacen("endgeneration", "endif", 1),
            _ => tag.to_owned(),
        }
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}
