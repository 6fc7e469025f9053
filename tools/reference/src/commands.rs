//! The page on commands, from the three programs' help.

use clap::{Arg, Command, CommandFactory};

const OPENING: &str = "# Commands

<!-- `make docs` writes this page from the programs' help. -->

`devlease help COMMAND` adds examples.
";

/// The help of an option that only its command's first line names.
const PLAIN: &str = "Print JSON";

pub(crate) fn page() -> String {
    let programs = [
        devlease::cli::Cli::command(),
        devlease::wrapper::help(),
        devlease::hooks::Cli::command(),
        devlease::engines::nri::Args::command(),
    ];
    let mut page = OPENING.to_owned();
    for mut program in programs.map(|program| program.disable_help_subcommand(true)) {
        program.build();
        describe(&program, None, "", &mut page);
    }
    page
}

/// Adds `command` and those below it. `above` is the words that lead to it from its program.
fn describe(command: &Command, parent: Option<&Command>, above: &str, page: &mut String) {
    let name = format!("{above}{}", command.get_name());
    let is_inherited = |arg: &Arg| arg.is_global_set() && parent.is_some_and(|it| has(it, arg));
    let is_builtin = |arg: &Arg| ["help", "version"].contains(&arg.get_id().as_str());
    let args = command.get_arguments();
    let args: Vec<_> =
        args.filter(|arg| !(arg.is_hide_set() || is_builtin(arg) || is_inherited(arg))).collect();
    let (inline, listed): (Vec<&Arg>, Vec<&Arg>) = args.iter().partition(|arg| help(arg) == PLAIN);

    let level = if parent.is_some() { "###" } else { "##" };
    let about = command.get_long_about().or(command.get_about()).unwrap_or_default().to_string();
    let sentences = about.split("\n\n").map(|part| format!("{}.", part.trim_end_matches('.')));
    *page += &format!("\n{level} {name}\n\n{}", Vec::from_iter(sentences).join(" "));
    inline.iter().for_each(|arg| *page += &format!(" Takes `{}`.", spelling(arg)));
    *page += if listed.is_empty() { "\n" } else { "\n\n" };
    listed.iter().for_each(|arg| *page += &format!("- `{}`: {}\n", spelling(arg), help(arg)));

    let above = if parent.is_some() { name + " " } else { String::new() };
    for below in command.get_subcommands().filter(|below| !below.is_hide_set()) {
        describe(below, Some(command), &above, page);
    }
}

fn has(command: &Command, arg: &Arg) -> bool {
    command.get_arguments().any(|other| other.get_id() == arg.get_id())
}

fn spelling(arg: &Arg) -> String {
    let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    let last = if arg.is_last_set() { "-- " } else { "" };
    format!("{short}{last}{arg}").replace(['<', '>'], "")
}

fn help(arg: &Arg) -> String {
    let mut help = arg.get_help().unwrap_or_default().to_string();
    if arg.get_action().takes_values() {
        let offered = arg.get_possible_values().into_iter().filter(|it| !it.is_hide_set());
        let words: Vec<_> = offered.map(|it| format!("`{}`", it.get_name())).collect();
        if !words.is_empty() {
            help += &format!(": {}", words.join(", "));
        }
        if let [default] = arg.get_default_values() {
            help += &format!(" [default: {}]", default.display());
        }
    }
    help
}
