//! Which flags the user gave, so that a resume can fill in the others from its checkpoint.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use flatshard_kernels::{Error, Result};

/// Flags by their long names, with dashes, and each one's values. A switch that is on has none.
pub(crate) type Flags = BTreeMap<String, Vec<String>>;

/// The values of each flag on the command line, by its id. It adds no flag of its own.
#[derive(Clone, Debug, Default)]
pub(super) struct Given(BTreeMap<String, Vec<OsString>>);

impl Given {
    /// Whether `flag`, or one that excludes it, is given.
    pub fn overrides(&self, command: &Command, flag: &str) -> bool {
        let Some(arg) = command.get_arguments().find(|arg| arg.get_long() == flag.strip_prefix("--")) else {
            return false;
        };
        let mut given = command.get_arguments().filter(|other| self.0.contains_key(other.get_id().as_str()));
        given.any(|other| other == arg || excludes(command, arg, other))
    }

    /// Those of `flags` that are given themselves. The id of each must be its name.
    pub fn among<'a>(&self, flags: &[&'a str]) -> Vec<&'a str> {
        let is_given = |flag: &&str| self.0.contains_key(&flag.trim_start_matches('-').replace('-', "_"));
        flags.iter().copied().filter(is_given).collect()
    }

    pub fn only(&self, ids: &[&str]) -> Self {
        Self(self.0.clone().into_iter().filter(|(id, _)| ids.contains(&id.as_str())).collect())
    }

    /// Parses the given flags, and those of `defaults` that they do not override.
    pub fn parse_over<T: Args>(&self, defaults: &Flags) -> Result<T> {
        let command = command::<T>();
        let mut words = Vec::new();
        for (flag, values) in defaults.iter().filter(|(flag, _)| !self.overrides(&command, flag)) {
            words.extend(spell(flag, values));
        }
        for arg in command.get_arguments() {
            if let Some((long, values)) = arg.get_long().zip(self.0.get(arg.get_id().as_str())) {
                words.extend(spell(&format!("--{long}"), if arg.get_action().takes_values() { values } else { &[] }));
            }
        }
        let parsed = command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches));
        parsed.map_err(|refusal| {
            let refusal = refusal.to_string();
            let first_line = refusal.lines().next().unwrap_or_default().trim_start_matches("error: ");
            Error::invalid(format_args!("the checkpoint's settings do not fit this version of flatshard: {first_line}"))
        })
    }
}

/// Whether two flags cannot be given together.
pub fn excludes(command: &Command, a: &Arg, b: &Arg) -> bool {
    command.get_arg_conflicts_with(a).contains(&b) || command.get_arg_conflicts_with(b).contains(&a)
}

pub(super) fn command<T: Args>() -> Command {
    let mut command = T::augment_args(Command::new("train").no_binary_name(true));
    command.build();
    command
}

/// The `=` keeps a value that starts with a dash from being taken for a flag.
fn spell<V: Into<OsString> + Clone>(flag: &str, values: &[V]) -> Vec<OsString> {
    let with_value = |value: &V| [flag.into(), value.clone().into()].join("=".as_ref());
    if values.is_empty() { vec![flag.into()] } else { values.iter().map(with_value).collect() }
}

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let ids = matches.ids().map(clap::Id::as_str);
        let given = ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        let values = |id| matches.get_raw(id).into_iter().flatten().map(OsString::from).collect();
        Ok(Self(given.map(|id| (id.to_owned(), values(id))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

impl Args for Given {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
