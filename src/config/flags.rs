//! The settings as flags, each with its variable.

use clap::{Arg, ArgAction, Args, Command};

use super::settings::ServeSettings;
use super::values;

pub(super) const PREFIX: &str = "CONSUL_SHIM_";

pub(super) fn of_settings() -> Command {
    ServeSettings::augment_args(Command::new("")).mut_args(shape)
}

/// Names the variable, and lets a higher layer turn a switch off again.
pub(super) fn shape(arg: Arg) -> Arg {
    let variable = format!("{PREFIX}{}", arg.get_id().as_str().to_uppercase());
    let arg = arg.env(variable).hide_env_values(true);
    match arg.get_action() {
        // A glob has commas of its own, and its parser tells them apart.
        ArgAction::Append if arg.get_value_names().is_none_or(|names| names != ["GLOB"]) => {
            arg.value_delimiter(',')
        }
        ArgAction::SetTrue => {
            let has_default = !arg.get_default_values().is_empty();
            let arg = arg
                .action(ArgAction::Set)
                .value_parser(values::switch)
                .value_name("BOOL");
            let arg = arg
                .num_args(0..=1)
                .require_equals(true)
                .default_missing_value("true");
            if has_default {
                arg
            } else {
                arg.default_value("false").hide_default_value(true)
            }
        }
        _ => arg,
    }
}
