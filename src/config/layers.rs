//! Puts flags over environment variables over the file.
//!
//! The file's values become the flags' defaults, so clap does the layering,
//! and no setting can exist in one place and be missing from another.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgMatches, Command, Parser, value_parser};

use super::error::Error;
use super::file;
use super::flags::{self, PREFIX, shape};
use super::stated::Stated;
use super::tokens::FALLBACK_TOKEN_VARIABLE;

pub const CONFIG_VARIABLE: &str = "CONSUL_SHIM_CONFIG";
/// Consul's own variables, which apply when the shim's are not set.
const CONSUL_VARIABLES: [(&str, &str); 6] = [
    ("upstream-ca-file", "CONSUL_CACERT"),
    ("upstream-ca-path", "CONSUL_CAPATH"),
    ("upstream-cert", "CONSUL_CLIENT_CERT"),
    ("upstream-key", "CONSUL_CLIENT_KEY"),
    ("upstream-server-name", "CONSUL_TLS_SERVER_NAME"),
    ("upstream-verify", "CONSUL_HTTP_SSL_VERIFY"),
];

/// What people need first. `serve --help` has the rest under headings.
const FIRST_IN_HELP: [&str; 10] = [
    "listen",
    "admin-listen",
    "upstream",
    "state-dir",
    "fallback-token-file",
    "dry-run",
    "publish",
    "eject",
    "reap-dead-after",
    "reap-except",
];

/// Reads this process's arguments, its variables and the file that they name.
pub fn parse<P: Parser>() -> Result<(P, Stated), Error> {
    let command = map_settings(describe::<P>(), from_environment);
    let first_look = command
        .clone()
        .try_get_matches()
        .map_err(|error| explain(error, &command))?;
    let path = first_look
        .subcommand()
        .and_then(|(_, given)| given.try_get_one::<PathBuf>("config").ok()?);
    let mut in_file = path
        .map(|path| file::read(path, &flags::of_settings()))
        .transpose()?
        .unwrap_or_default();
    in_file.retain(|_, values| !values.is_empty());
    let command = map_settings(command, |arg| {
        match arg.get_long().and_then(|name| in_file.get(name)) {
            Some(values) => arg.default_values(values.clone()),
            None => arg,
        }
    });
    let given = command.try_get_matches()?;
    let of_command = |(_, given): (&str, &ArgMatches)| Stated::of(given, &in_file);
    Ok((
        P::from_arg_matches(&given)?,
        given.subcommand().map(of_command).unwrap_or_default(),
    ))
}

/// The `CONSUL_SHIM_` variables that are set and that nothing reads.
pub fn unknown_variables() -> Vec<String> {
    let settings = flags::of_settings();
    let is_known = |name: &str| {
        [FALLBACK_TOKEN_VARIABLE, CONFIG_VARIABLE].contains(&name)
            || settings
                .get_arguments()
                .any(|arg| arg.get_env().is_some_and(|it| it == name))
    };
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    names
        .filter(|name| name.starts_with(PREFIX) && !is_known(name))
        .collect()
}

/// Names the variable that a bad value came from, and hides a value that may hold a password.
fn explain(mut error: clap::Error, command: &Command) -> clap::Error {
    let context = |kind: ContextKind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let flag = context(ContextKind::InvalidArg);
    let value = context(ContextKind::InvalidValue);
    let name = flag.trim_start_matches('-').split([' ', '[', '=']).next();
    let arg = command
        .get_subcommands()
        .flat_map(Command::get_arguments)
        .find(|arg| arg.get_long() == name);
    let is_source = |variable: &&OsStr| {
        !value.is_empty() && env::var(variable).is_ok_and(|it| it.contains(&value))
    };
    if let Some(variable) = arg.and_then(Arg::get_env).filter(is_source) {
        error.insert(
            ContextKind::InvalidArg,
            ContextValue::String(variable.to_string_lossy().into_owned()),
        );
    }
    if let Some((_, host)) = value.rsplit_once('@') {
        error.insert(
            ContextKind::InvalidValue,
            ContextValue::String(format!("***@{host}")),
        );
    }
    error
}

/// The whole command line, as help and manuals show it.
pub fn describe<P: Parser>() -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help_heading(None)
        .help("A TOML file of settings, which variables and flags override");
    let has_settings = |command: &Command| {
        command
            .get_arguments()
            .any(|arg| arg.get_id() == "upstream")
    };
    let command = P::command().mut_subcommands(|it| {
        if has_settings(&it) {
            it.arg(config.clone())
        } else {
            it
        }
    });
    let first_if_common =
        |arg: Arg| match FIRST_IN_HELP.contains(&arg.get_long().unwrap_or_default()) {
            true => arg.help_heading(None),
            false => arg,
        };
    map_settings(command, shape).mut_subcommands(|it| {
        if it.get_name() == "serve" {
            it.mut_args(first_if_common)
        } else {
            it
        }
    })
}

fn map_settings(command: Command, change: impl Fn(Arg) -> Arg) -> Command {
    let settings = flags::of_settings();
    let is_setting = |arg: &Arg| {
        arg.get_id() == "config"
            || settings
                .get_arguments()
                .any(|it| it.get_id() == arg.get_id())
    };
    command
        .mut_subcommands(|it| it.mut_args(|arg| if is_setting(&arg) { change(arg) } else { arg }))
}

/// An empty variable counts as unset, as it does for Consul.
fn from_environment(arg: Arg) -> Arg {
    let own = arg
        .get_env()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
        .to_owned();
    let consuls = CONSUL_VARIABLES
        .iter()
        .find(|(flag, _)| arg.get_long() == Some(flag))
        .map(|(_, name)| *name);
    let is_set = |name: &str| env::var_os(name).is_some_and(|value| !value.is_empty());
    match consuls.filter(|name| is_set(name)) {
        _ if is_set(&own) => arg,
        Some(name) => arg.env(name),
        None if env::var_os(&own).is_some() => arg.env(None),
        None => arg,
    }
}
