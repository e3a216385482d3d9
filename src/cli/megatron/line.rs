//! A command line as a list of flags, and what was found in it so far.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;

use clap::{ArgAction, Command};

use crate::cli::config_file::is_named;

/// A word that starts with two dashes, and all that follow it up to the next such. Or a list that repeats its name, as
/// `--name=a --name=b`, which is how a `--config` file's is spelt.
pub(super) struct Flag {
    /// Without the dashes.
    pub name: String,
    words: Vec<OsString>,
}

impl Flag {
    pub fn values(&self) -> impl Iterator<Item = OsString> {
        self.words.iter().filter_map(|word| match word.as_bytes() {
            [b'-', b'-', rest @ ..] => {
                let attached = rest.splitn(2, |&byte| byte == b'=').nth(1)?;
                Some(OsString::from_vec(attached.to_vec()))
            }
            _ => Some(word.clone()),
        })
    }

    fn has_only_attached_values(&self) -> bool {
        self.words.iter().map(|word| word.as_bytes()).all(|word| word.starts_with(b"--") && word.contains(&b'='))
    }

    /// Its values, with spaces between them.
    pub fn text(&self) -> String {
        Vec::from_iter(self.values()).join(" ".as_ref()).to_string_lossy().into_owned()
    }
}

#[derive(Default)]
pub(super) struct Line {
    /// The program, the subcommand, and whatever else comes before its first flag.
    head: Vec<OsString>,
    pub flags: Vec<Flag>,
    /// The names of those that change nothing.
    pub ignored: Vec<String>,
    pub refusals: Vec<String>,
    pub notes: Vec<String>,
}

/// Whether the command has a flag of this name.
pub(super) fn takes(command: &Command, name: &str) -> bool {
    command.get_arguments().any(|arg| is_named(arg, name))
}

impl Line {
    /// With its subcommand, if that takes the flags of a run. `root` must be built.
    pub fn of_run<'a>(root: &'a Command, arguments: &[OsString]) -> Option<(&'a Command, Self)> {
        let mut command = root;
        let mut words = arguments.iter().cloned();
        let mut line = Self { head: vec![words.next()?], ..Self::default() };
        while command.has_subcommands() {
            let word = words.next()?;
            command = command.find_subcommand(&word).unwrap_or(command);
            line.head.push(word);
        }
        for word in words {
            let name = word.as_bytes().strip_prefix(b"--").and_then(|rest| rest.split(|&byte| byte == b'=').next());
            match (name.map(|name| String::from_utf8_lossy(name).into_owned()), line.flags.last_mut()) {
                (Some(name), _) => line.flags.push(Flag { name, words: vec![word] }),
                (None, Some(flag)) => flag.words.push(word),
                (None, None) => line.head.push(word),
            }
        }
        (takes(command, "train-iters") && !line.has("help") && !line.has("")).then_some((command, line))
    }

    pub fn words(&self) -> Vec<OsString> {
        self.head.iter().chain(self.flags.iter().flat_map(|flag| &flag.words)).cloned().collect()
    }

    /// As argparse does, for lists too.
    pub fn keep_last_of_each(&mut self, command: &Command) {
        let is_list = |name: &str| {
            command.get_arguments().any(|arg| is_named(arg, name) && matches!(arg.get_action(), ArgAction::Append))
        };
        for flag in std::mem::take(&mut self.flags) {
            if let Some(last) = self.flags.last_mut()
                && last.name == flag.name
                && last.has_only_attached_values()
                && flag.has_only_attached_values()
                && is_list(&flag.name)
            {
                last.words.extend(flag.words);
            } else {
                self.flags.retain(|earlier| earlier.name != flag.name);
                self.flags.push(flag);
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Flag> {
        self.flags.iter().rfind(|flag| flag.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(Flag::text)
    }

    pub fn take_all(&mut self, is_taken: impl Fn(&Flag) -> bool) -> Vec<Flag> {
        self.flags.extract_if(.., |flag| is_taken(flag)).collect()
    }

    /// Removes a flag, and returns its text.
    pub fn take(&mut self, name: &str) -> Option<String> {
        self.take_all(|flag| flag.name == name).last().map(Flag::text)
    }

    pub fn take_switch(&mut self, name: &str) -> bool {
        let text = self.take(name);
        if text.as_ref().is_some_and(|text| !text.is_empty()) {
            self.refuse(name, "it takes no value");
        }
        text.is_some()
    }

    pub fn take_number<T: FromStr + PartialOrd + Default>(&mut self, name: &str) -> Option<T> {
        let text = self.take(name)?;
        let number = text.parse().ok().filter(|number| *number > T::default());
        if number.is_none() {
            self.refuse(name, format_args!("it needs a number above 0, not {text:?}"));
        }
        number
    }

    pub fn ignore(&mut self, name: &str) {
        self.ignored.extend(self.flags.extract_if(.., |flag| flag.name == name).map(|flag| flag.name).last());
    }

    /// Replaces any value that it had.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.take(name);
        self.flags.push(Flag { name: name.to_owned(), words: vec![format!("--{name}={value}").into()] });
    }

    pub fn set_default(&mut self, name: &str, value: impl Display) {
        if !self.has(name) {
            self.set(name, value);
        }
    }

    pub fn refuse(&mut self, name: &str, reason: impl Display) {
        self.refusals.push(format!("--{name}: {reason}"));
    }
}
