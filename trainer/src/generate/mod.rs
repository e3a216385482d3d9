//! Sampling text from a checkpoint or a model folder.

mod engine;
mod sampling;
mod source;

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldExchange;
use flatshard_data::chat::{Chat, ChatOptions, ChatTemplate, Message};
use flatshard_data::model::{GENERATION_CONFIG, ModelFiles};
use flatshard_data::settings::values::json_object;
use flatshard_data::settings::{Encoding, column, encoding};
use flatshard_data::{PromptRecord, PromptText, Tokenizer, progress};
use flatshard_fsdp::Fsdp;
use flatshard_kernels::{Result, ensure, printable};
use flatshard_models::{LanguageModel, ModelOptions, Prompt, Sampling};
use indicatif::ProgressBar;
use serde_json::{Map, Value, json};

use self::engine::{EngineFlags, Work};
use self::sampling::SamplingFlags;
use self::source::SourceFlags;
use crate::job::may_have_new_tokens;
use crate::model_config;
use crate::ranks::{fetch_once_a_node, while_busy};

/// About so many samples of each rank are written at a time. The last of them leave it partly idle.
const SAMPLES_BETWEEN_WRITES: usize = 4096;

/// The flags of `flatshard generate`, but for one prompt and the ranks.
#[derive(Clone, Debug, clap::Args)]
pub struct Generation {
    /// A file of prompts: JSONL, CSV or Parquet records with a prompt, or text with one on each line
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompts: Option<PathBuf>,

    /// That file's name for the field, such as prompt=question
    #[arg(long, value_name = "NAME=FIELD", num_args = 1.., value_delimiter = ',', value_parser = column, requires = "prompts")]
    data_columns: Vec<(String, String)>,

    /// Its encoding, if it has no byte-order mark [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding, requires = "prompts")]
    data_encoding: Option<&'static Encoding>,

    #[command(flatten)]
    source: SourceFlags,

    /// The system message of the chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Variables of the chat template, as a JSON object such as '{"enable_thinking": false}' [default: a run's own]
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,

    /// Continue the prompt as it is, without the model's chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,

    #[command(flatten)]
    sampling: SamplingFlags,

    #[command(flatten)]
    engine: EngineFlags,
}

/// A prompt's tokens, and its [`PromptRecord::json`].
type Encoded = (Vec<u32>, String);

/// Takes text, and returns whether more is wanted.
type Write<'a> = &'a mut dyn FnMut(&str) -> bool;

impl Generation {
    /// Answers or continues `prompt`, or else the file's. The first rank hands `write` one sample's text as it grows, or
    /// a line of JSON for each of several, until that returns false. Collective.
    pub fn run(&self, prompt: Option<&str>, world: &World, write: Write) -> Result<()> {
        let source = fetch_once_a_node(world, "fetching the model", || self.source.open())?;
        let files = &source.model.files;
        let config = model_config::read(files)?;
        let tokenizer = Tokenizer::new(files)?;
        let limit = config.max_positions();
        let prompts = while_busy(world, "reading the prompts", || {
            let mut arguments = source.template_arguments();
            arguments.extend(self.chat_template_kwargs.clone().unwrap_or_default());
            self.encode(prompt, files, &tokenizer, ChatOptions { arguments, ..ChatOptions::default() }, limit)
        })?;
        let seed = self.sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        let seed = world.reduce("the seed", &seed, |all| all[0])?;
        let sampling = self.sampling.over(&files.json(GENERATION_CONFIG)?, tokenizer.stop_tokens(), seed);

        let (weights, lora) = fetch_once_a_node(world, "downloading weights", || source.weights())?;
        let has_new_tokens = files.grown_from.is_some() || lora.as_ref().is_some_and(may_have_new_tokens);
        let lengths = || prompts.iter().map(|(tokens, _)| tokens.len());
        let work = Work {
            config: &config,
            samples: prompts.len().saturating_mul(sampling.num_return_sequences),
            prompt_tokens: lengths().sum(),
            length: lengths().max().unwrap_or(0).saturating_add(sampling.max_new_tokens).min(limit),
            seed: source.seed(),
            adapt: &|options| lora.iter().cloned().fold(options.allow_new_tokens(has_new_tokens), ModelOptions::lora),
        };
        let (mut fsdp, model) = self.engine.build(&work, world)?;
        weights.load(&model, &mut fsdp)?;

        let generator = Generator { fsdp, model, tokenizer, sampling };
        let write: Write = if world.rank() == 0 { write } else { &mut |_| true };
        if prompt.is_some() && work.samples == 1 {
            generator.stream(&prompts[0].0, write)
        } else {
            generator.write_lines(&prompts, write)
        }
    }

    fn encode(
        &self,
        prompt: Option<&str>,
        files: &ModelFiles,
        tokenizer: &Tokenizer,
        options: ChatOptions,
        limit: usize,
    ) -> Result<Vec<Encoded>> {
        let is_chat = !self.raw && (self.system.is_some() || files.chat_templates()?.is_some());
        let template = ChatTemplate::new(files, tokenizer, options);
        let mut prompts = Vec::new();
        let mut add = |record: PromptRecord| {
            let PromptRecord { mut text, json, .. } = if is_chat { record.into_chat()? } else { record };
            if let (PromptText::Chat(Chat { messages, .. }), Some(system)) = (&mut text, &self.system) {
                ensure!(
                    messages[0].role() != "system",
                    "the prompt has a system message of its own; leave out --system"
                );
                messages.insert(0, Message::new("system", system));
            }
            let tokens = text.encode(tokenizer, || template.as_ref().map_err(Clone::clone))?;
            let length = tokens.len();
            ensure!(length <= limit, "the prompt has {length} tokens, and the model was made for {limit}; shorten it");
            prompts.push((tokens, json));
            Ok(())
        };
        match &self.prompts {
            Some(path) => PromptRecord::read_all(path, &self.data_columns, self.data_encoding, add)?,
            None => add(PromptRecord::of_text(prompt.unwrap_or_default()))?,
        }
        ensure!(!prompts.is_empty(), "the file of --prompts holds no prompt");
        Ok(prompts)
    }
}

struct Generator {
    fsdp: Fsdp,
    model: LanguageModel,
    tokenizer: Tokenizer,
    sampling: Sampling,
}

impl Generator {
    fn stream(mut self, prompt: &[u32], write: Write) -> Result<()> {
        let is_alone = self.fsdp.world().size() == 1;
        let mut tokens = prompt.to_vec();
        // A token's text can depend on those before it, so the whole is decoded, and only what is new is written.
        let mut shown = self.tokenizer.decode(&tokens)?;
        let mut show = |tokens: &[u32], is_last: bool| {
            let text = self.tokenizer.decode(tokens)?;
            // A character may be split between tokens.
            let text = if is_last { &text } else { text.trim_end_matches(char::REPLACEMENT_CHARACTER) };
            let new = after(text, &shown);
            let is_wanted = new.is_empty() || write(new);
            if !new.is_empty() {
                text.clone_into(&mut shown);
            }
            Result::Ok(is_wanted)
        };
        self.model.generate_with(&mut self.fsdp, &[Prompt::new(prompt, 0)], &self.sampling, |_, token| {
            tokens.extend(Some(token).filter(|token| !self.sampling.stop_tokens.contains(token)));
            // An error comes again below.
            show(&tokens, false).unwrap_or(false) || !is_alone
        })?;
        show(&tokens, true)?;
        write("\n");
        Ok(())
    }

    fn write_lines(mut self, prompts: &[Encoded], write: Write) -> Result<()> {
        let world = self.fsdp.world().clone();
        let group = self.sampling.num_return_sequences;
        let at_a_time = (SAMPLES_BETWEEN_WRITES * self.fsdp.mesh().data_parallel_size()).div_ceil(group);
        let bar =
            if world.rank() == 0 { progress::count("generating", prompts.len() as u64) } else { ProgressBar::hidden() };
        for (records, first) in prompts.chunks(at_a_time).zip((0..).step_by(at_a_time)) {
            let prompts = Vec::from_iter(records.iter().zip(first..).map(|((tokens, _), id)| Prompt::new(tokens, id)));
            let completions = self.model.generate(&mut self.fsdp, &prompts, &self.sampling)?;
            let mut lines = String::new();
            for ((prompt, record), completions) in
                records.iter().zip(completions.chunks(group)).filter(|_| world.rank() == 0)
            {
                let record: Value = record.parse().unwrap_or_default();
                let start = self.tokenizer.decode(prompt)?;
                for completion in completions {
                    let text = self.tokenizer.decode(&[prompt, completion.without_stop_token()].concat())?;
                    let line = json!({
                        "prompt": record["prompt"],
                        "completion": after(&text, &start),
                        "record": record["record"],
                        "truncated": !completion.has_stopped,
                    });
                    lines += &(printable(line) + "\n");
                }
            }
            bar.inc(records.len() as u64);
            let is_wanted = while_busy(&world, "writing samples", || progress::suspend(|| write(&lines)));
            if !world.reduce("going on with the prompts", &is_wanted, |all| all[0])? {
                break;
            }
        }
        Ok(())
    }
}

/// What is left of `text` after all that it shares with the beginning of `start`.
fn after<'a>(text: &'a str, start: &str) -> &'a str {
    &text[text.chars().zip(start.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum()..]
}
