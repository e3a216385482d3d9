//! Turns a command line of Megatron's into one of flatshard's, before it is parsed.
//!
//! | a flag | is | in |
//! |---|---|---|
//! | describes the model | part of a config, which becomes `--model` | `model` |
//! | has another name or meaning here | rewritten | `training` |
//! | cannot change the result | dropped, and listed in one note | `tables` |
//! | would change it | refused, together with all others | `tables` |

mod line;
mod model;
mod tables;
#[cfg(test)]
mod tests;
mod training;

use std::ffi::OsString;

use clap::Command;
use flatshard_kernels::{Error, Result};

use self::line::Line;
use self::tables::Verdict;

const NEEDS_MODEL_FLAGS: &str = "it describes a model, which takes --num-layers and the rest in place of --model";

/// A command line that has only flatshard's flags.
#[derive(Debug)]
pub(super) struct Translation {
    pub arguments: Vec<OsString>,
    /// What the user should know of it.
    pub notes: Vec<String>,
}

/// `root` must be built.
pub(super) fn translate(root: &Command, arguments: Vec<OsString>) -> Result<Translation> {
    let Some((command, mut line)) = Line::of_run(root, &arguments) else {
        return Ok(Translation { arguments, notes: Vec::new() });
    };
    let is_megatron = line.has("num-layers");
    if is_megatron {
        line.keep_last_of_each(command);
        model::describe(&mut line)?;
        training::add_defaults(&mut line, command.get_name());
    }
    training::rewrite(&mut line, is_megatron);

    let mut unknown = Vec::new();
    for flag in line.take_all(|flag| !line::takes(command, &flag.name)) {
        match tables::verdict(&flag.name, &flag.text()) {
            _ if flag.text() == "NullTokenizer" => line.refuse(&flag.name, NEEDS_MODEL_FLAGS),
            Some(Verdict::Harmless) => line.ignored.push(flag.name),
            Some(Verdict::Refused(reason)) => line.refuse(&flag.name, reason),
            None if model::FLAGS.split_whitespace().any(|name| name == flag.name) => {
                line.refuse(&flag.name, NEEDS_MODEL_FLAGS)
            }
            None => unknown.push(flag),
        }
    }
    // For a slip of the pen alone, clap has the better hint.
    if !is_megatron && line.refusals.is_empty() && !unknown.is_empty() {
        line.flags.append(&mut unknown);
    }
    for flag in unknown {
        line.refuse(&flag.name, "flatshard does not know it, so it cannot tell what it would change");
    }
    if let [only] = &line.refusals[..] {
        return Err(Error::invalid(only));
    }
    if !line.refusals.is_empty() {
        return Err(Error::invalid(format_args!(
            "these flags cannot run as they are:\n  {}",
            line.refusals.join("\n  ")
        )));
    }
    if !line.ignored.is_empty() {
        let flags = Vec::from_iter(line.ignored.iter().map(|name| format!("--{name}")));
        line.notes.push(format!("these flags change nothing that is learned, and are not used: {}", flags.join(" ")));
    }
    Ok(Translation { arguments: line.words(), notes: line.notes })
}

/// Whether [`translate`] has anything to say of a flag that no command takes.
pub(super) fn knows(name: &str) -> bool {
    let mut rewritten = model::FLAGS.split_whitespace().chain(training::FLAGS.split_whitespace());
    rewritten.any(|known| known == name) || tables::verdict(name, "").is_some()
}

/// The command line without any such flags, which clap can make sense of.
pub(super) fn without_known(root: &Command, arguments: &[OsString]) -> Vec<OsString> {
    let Some((command, mut line)) = Line::of_run(root, arguments) else { return arguments.to_vec() };
    line.take_all(|flag| !line::takes(command, &flag.name) && knows(&flag.name));
    line.words()
}
