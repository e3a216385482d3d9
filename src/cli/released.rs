//! The command line as released, which later versions must keep.

use std::collections::BTreeSet;

use clap::{Command, CommandFactory};

/// A line for each command, each spelling of a flag, hidden ones too, each of its choices, and its default.
fn promises(path: &str, command: &Command, lines: &mut BTreeSet<String>) {
    lines.insert(path.to_owned());
    // `doctor` gives `--rank-on` only to itself.
    for arg in command.get_arguments().filter(|arg| arg.get_long() != Some("rank-on")) {
        let name = arg.get_long().map_or(format!("{path} <{}>", arg.get_id()), |long| format!("{path} --{long}"));
        let choices = arg.get_possible_values();
        let choices = choices.iter().flat_map(|choice| choice.get_name_and_aliases());
        lines.extend(choices.filter(|_| arg.get_action().takes_values()).map(|choice| format!("{name} {choice}")));
        lines.extend(arg.get_default_values().iter().map(|value| format!("{name} (default {})", value.display())));
        lines.extend(arg.get_all_aliases().into_iter().flatten().map(|alias| format!("{path} --{alias}")));
        lines.insert(name);
    }
    // `plan` takes all flags of `train` through one struct, so they are listed once.
    for inner in command.get_subcommands() {
        let mut own = BTreeSet::new();
        promises(&format!("{path} {}", inner.get_name()), inner, &mut own);
        own.retain(|line| !line.starts_with("flatshard plan -") || !lines.contains(&line.replacen("plan", "train", 1)));
        lines.extend(own);
    }
}

#[test]
fn no_released_flag_is_gone_and_every_new_one_is_listed() {
    let released: BTreeSet<_> = include_str!("../../tests/released/flags.txt").lines().map(String::from).collect();
    let mut now = BTreeSet::new();
    promises("flatshard", &super::Cli::command(), &mut now);
    let [gone, new] = [&released - &now, &now - &released].map(|lines| Vec::from_iter(lines).join("\n"));
    assert!(gone.is_empty(), "released, and now gone or changed:\n{gone}");
    assert!(new.is_empty(), "add these to tests/released/flags.txt:\n{new}");
}
