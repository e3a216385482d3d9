//! `--config FILE`: flags from a TOML file, under those of the command line.

use std::ffi::OsString;
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory};
use flatshard_kernels::{Error, Result};
use flatshard_trainer::settings::excludes;
use toml::de::{DeTable, DeValue};

use super::{Cli, megatron};

const ID: &str = "config_file";

/// The flag, for the commands that take a run's settings.
#[derive(clap::Args)]
pub(super) struct ConfigFile {
    /// A TOML file of settings, with the flags' names as keys; the command line wins over it
    #[arg(id = ID, long = "config", value_name = "FILE", help_heading = None)]
    _path: Option<PathBuf>,
}

/// The command line, with the settings of its `--config` file in that flag's place. So the ranks that are started
/// from it get the same settings, whatever happens to the file.
pub(super) fn expand(root: &Command, arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let is_flag = |argument: &OsString| argument == "--config" || argument.as_encoded_bytes().starts_with(b"--config=");
    let Some(at) = arguments.iter().position(is_flag) else { return Ok(arguments) };
    // clap itself reports what is wrong with the command line, once the file's flags are in it.
    let lenient = Cli::command().ignore_errors(true);
    let Ok(matches) = lenient.try_get_matches_from(megatron::without_known(root, &arguments)) else {
        return Ok(arguments);
    };
    let mut command = root;
    let mut matches = &matches;
    let mut path = vec![arguments[0].clone()];
    while let Some((inner, its_matches)) =
        matches.subcommand().and_then(|(name, its)| Some((command.find_subcommand(name)?, its)))
    {
        command = inner;
        matches = its_matches;
        path.push(inner.get_name().into());
    }
    let Some(file) = matches.try_get_one::<PathBuf>(ID).ok().flatten() else { return Ok(arguments) };
    let words = if arguments[at] == "--config" { 2 } else { 1 };
    let after = &arguments[at + words..];
    if after.iter().any(is_flag) {
        return Err(Error::invalid("--config is given twice; put all settings in one file"));
    }
    let text = flatshard_data::text::read_text(file)?;
    let flags = Reader { root, command, given: matches, arguments: &arguments, file, text: &text }.flags(path)?;
    Ok([&arguments[..at], &flags, after].concat())
}

struct Reader<'a> {
    root: &'a Command,
    command: &'a Command,
    given: &'a ArgMatches,
    arguments: &'a [OsString],
    file: &'a Path,
    text: &'a str,
}

impl Reader<'_> {
    fn error(&self, span: Range<usize>, message: impl std::fmt::Display) -> Error {
        let line = 1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        Error::invalid(format_args!("{}, line {line}: {message}", self.file.display()))
    }

    /// The file's flags, but for those that the command line overrides. `line` names the command.
    fn flags(&self, mut line: Vec<OsString>) -> Result<Vec<OsString>> {
        let table =
            DeTable::parse(self.text).map_err(|error| self.error(error.span().unwrap_or(0..0), error.message()))?;
        // A table is only a heading, so that settings can be grouped as in `--help`.
        let mut tables = vec![table.get_ref()];
        let mut settings = Vec::new();
        while let Some(table) = tables.pop() {
            for (key, value) in table {
                match value.get_ref() {
                    DeValue::Table(inner) => tables.push(inner),
                    value => settings.push((key, value)),
                }
            }
        }
        settings.sort_by_key(|(key, _)| key.span().start);

        let mut flags = Vec::new();
        let mut seen = Vec::new();
        for (key, value) in settings {
            let name = key.get_ref().replace('_', "-");
            let error = |message| self.error(key.span(), message);
            let names = |arg: &Arg| is_named(arg, &name);
            let arg =
                self.command.get_arguments().find(|arg| names(arg) && ![ID, "help"].contains(&arg.get_id().as_str()));
            let Some(arg) = arg else {
                // One file serves `train` and the commands that take some of its flags.
                let train =
                    self.root.find_subcommand("train").filter(|train| train.get_name() != self.command.get_name());
                if train.is_some_and(|train| train.get_arguments().any(names)) {
                    continue;
                }
                if megatron::knows(&name) {
                    let own = self.of_megatron(&name, value);
                    flags.extend(own.map_err(|expected| error(format!("{} must be {expected}", key.get_ref())))?);
                    continue;
                }
                return Err(error(self.unknown(&line, &name)));
            };
            if seen.contains(&arg.get_id()) {
                return Err(error(format!("{} is set twice", key.get_ref())));
            }
            seen.push(arg.get_id());
            let own =
                spell(arg, &name, value).map_err(|expected| error(format!("{} must be {expected}", key.get_ref())))?;
            // Each setting is parsed with those before it, so that a bad value or a conflict gets its line.
            line.extend(own.iter().cloned());
            match self.root.clone().try_get_matches_from(&line) {
                Err(refusal) if refusal.kind() != ErrorKind::MissingRequiredArgument => {
                    return Err(error(brief(&refusal)));
                }
                _ if self.overridden(arg) => {}
                _ => flags.extend(own),
            }
        }
        Ok(flags)
    }

    /// A setting that clap never sees, unless the command line has it too.
    fn of_megatron(&self, name: &str, value: &DeValue<'_>) -> Result<Vec<OsString>, &'static str> {
        let flag = format!("--{name}");
        if self.arguments.iter().any(|word| word.to_string_lossy().split('=').next() == Some(&flag)) {
            return Ok(Vec::new());
        }
        let action = if matches!(value, DeValue::Boolean(_)) { ArgAction::SetTrue } else { ArgAction::Append };
        spell(&Arg::new(ID).action(action), name, value)
    }

    /// Whether the command line has this flag, or one that excludes it, as `--epochs` does `--train-iters`.
    fn overridden(&self, arg: &Arg) -> bool {
        let mut given = self.command.get_arguments();
        given.any(|other| {
            self.given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine)
                && (other == arg || excludes(self.command, arg, other))
        })
    }

    fn unknown(&self, line: &[OsString], name: &str) -> String {
        let refusal = self.root.clone().try_get_matches_from([line, &[format!("--{name}").into()]].concat()).err();
        match refusal.as_ref().and_then(|refusal| refusal.get(ContextKind::SuggestedArg)) {
            Some(similar) => {
                format!("there is no setting {name:?}; did you mean {:?}?", similar.to_string().trim_start_matches('-'))
            }
            None => format!("there is no setting {name:?}; --help lists them"),
        }
    }
}

/// Whether `name` is the flag's long name, or an alias.
pub(super) fn is_named(arg: &Arg, name: &str) -> bool {
    arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default()).any(|long| long == name)
}

/// A setting as flags. The `=` keeps a value that starts with a dash from being taken for a flag.
fn spell(arg: &Arg, name: &str, value: &DeValue<'_>) -> Result<Vec<OsString>, &'static str> {
    let one = |value: &DeValue<'_>| {
        let text = match value {
            // As a shell would, or `save = "~/run"` would make a folder called `~`.
            DeValue::String(text) => shellexpand::tilde_with_context(text, || std::env::var("HOME").ok()).into_owned(),
            DeValue::Integer(number) => {
                i128::from_str_radix(number.as_str(), number.radix()).map_err(|_| "smaller")?.to_string()
            }
            // Through f64, so that 1e4 can be a number of steps.
            DeValue::Float(number) => number.as_str().parse::<f64>().map_err(|_| "a number")?.to_string(),
            _ => return Err("a number or a text in quotes"),
        };
        Ok(OsString::from(format!("--{name}={text}")))
    };
    match value {
        DeValue::Boolean(on) if !arg.get_action().takes_values() => {
            Ok(if *on { vec![format!("--{name}").into()] } else { Vec::new() })
        }
        DeValue::Boolean(on) if arg.is_require_equals_set() => Ok(vec![format!("--{name}={on}").into()]),
        _ if !arg.get_action().takes_values() || arg.is_require_equals_set() => Err("true or false"),
        DeValue::Array(values) if matches!(arg.get_action(), ArgAction::Append) => {
            values.iter().map(|value| one(value.get_ref())).collect()
        }
        DeValue::Array(_) => Err("one value, not a list"),
        value => one(value).map(|flag| vec![flag]),
    }
}

/// clap's message on one line, without its usage.
fn brief(refusal: &clap::Error) -> String {
    let text = refusal.to_string();
    let first = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    first.map(str::trim).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use crate::cli::{Cli, built_command};

    const KEYS: &[&str] = &["lr", "freeze", "pack", "model", "train_iters", "save", "a.lr", "help", "''", "[t]\nseed"];
    const VALUES: &[&str] = &[
        "1",
        "-0x1",
        "1e99",
        "nan",
        "true",
        "'--pack'",
        "[]",
        "['-a', 2]",
        "[[1]]",
        "{}",
        "1979-05-27",
        "\"\\u0000",
        "é",
    ];

    proptest! {
        #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_file_gives_flags_that_parse_or_an_error_with_its_line(lines in prop::collection::vec((select(KEYS), select(VALUES)), 0..3)) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, lines.iter().map(|(key, value)| format!("{key} = {value}\n")).collect::<String>()).unwrap();
            match super::expand(&built_command(), vec!["flatshard".into(), "train".into(), "--config".into(), file.path().into()]) {
                Ok(arguments) => prop_assert!(Cli::try_parse_from(arguments).is_ok()),
                Err(error) => prop_assert!(error.to_string().contains(", line ")),
            }
        }
    }
}
