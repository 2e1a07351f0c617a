//! The settings that were stated in any layer, as text. In this form they can be compared and saved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, FromArgMatches};
use toml_writer::ToTomlValue;

use super::error::Error;
use super::file::{self, Values};
use super::flags;
use super::settings::ServeSettings;
use super::tokens::is_token_for_a_path;

/// By flag name. A default is left out, so that a later version's applies.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Stated(BTreeMap<String, Vec<String>>);

impl Stated {
    pub(super) fn of(given: &ArgMatches, in_file: &Values) -> Self {
        let mut stated = Self::default();
        for arg in flags::of_settings().get_arguments() {
            let id = arg.get_id().as_str();
            let name = arg.get_long().unwrap_or_default();
            let Ok(Some(values)) = given.try_get_raw(id) else {
                continue;
            };
            if in_file.contains_key(name)
                || given.value_source(id) != Some(ValueSource::DefaultValue)
            {
                stated.set(name, values.map(|value| value.to_string_lossy()));
            }
        }
        stated
    }

    /// No variable or flag plays a part.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self(
            file::read(path, &flags::of_settings())?
                .into_iter()
                .collect(),
        ))
    }

    pub fn to_settings(&self) -> Result<ServeSettings, Error> {
        let with_value = |arg: Arg| match arg.get_long().and_then(|name| self.0.get(name)) {
            Some(values) => arg.env(None).default_values(values.clone()),
            None => arg.env(None),
        };
        let given = flags::of_settings()
            .mut_args(with_value)
            .try_get_matches_from([""])?;
        Ok(ServeSettings::from_arg_matches(&given)?)
    }

    /// As a file of settings. A token that was given in place of a path is left out.
    pub fn to_toml(&self) -> String {
        let line = |(name, values): (&String, &Vec<String>)| match &values[..] {
            [only] if is_token_for_a_path(Path::new(only)) => String::new(),
            [only] => format!("{name} = {}\n", only.to_toml_value()),
            several => format!("{name} = {}\n", several.to_toml_value()),
        };
        self.0.iter().map(line).collect()
    }

    /// The lines in which hosts are compared. Each host may have addresses and paths of its own.
    pub fn beyond_defaults(&self) -> Vec<String> {
        let mut shared = self.clone();
        let flags = flags::of_settings();
        for arg in flags.get_arguments() {
            let name = arg.get_long().unwrap_or_default();
            let defaults = arg
                .get_default_values()
                .iter()
                .map(|value| value.to_string_lossy());
            let is_default = self
                .0
                .get(name)
                .is_some_and(|values| defaults.eq(values.iter().map(String::as_str)));
            let is_a_place = arg.get_value_names().is_some_and(|names| {
                ["ADDRESS", "FILE", "DIR"]
                    .iter()
                    .any(|place| names.iter().any(|name| name == place))
            });
            if is_default || is_a_place {
                shared.0.remove(name);
            }
        }
        shared.to_toml().lines().map(str::to_owned).collect()
    }

    pub fn set(&mut self, name: &str, values: impl IntoIterator<Item: ToString>) {
        self.0.insert(
            name.to_owned(),
            values.into_iter().map(|value| value.to_string()).collect(),
        );
    }

    /// Takes this setting from `other`, or its default if `other` does not state it.
    pub fn copy(&mut self, name: &str, other: &Self) {
        match other.0.get(name) {
            Some(values) => self.set(name, values),
            None => drop(self.0.remove(name)),
        }
    }

    /// The names of the settings that the two state differently.
    pub fn differences(&self, other: &Self) -> BTreeSet<String> {
        let names = self.0.keys().chain(other.0.keys());
        names
            .filter(|name| self.0.get(*name) != other.0.get(*name))
            .cloned()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_saved_reads_back_the_same_and_has_no_token() {
        let mut stated = Stated::default();
        stated.set("allow-write-from", ["10.0.0.0/8", "::1"]);
        stated.set("reap-service", ["{web,api}-*"]);
        stated.set("tls-cert", ["/a \"b\"\\\n\u{7f}é'"]);
        let mut with_token = stated.clone();
        with_token.set(
            "fallback-token-file",
            ["0b5e7c3a-1111-2222-3333-444455556666"],
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, with_token.to_toml()).unwrap();
        let read = Stated::read(file.path()).unwrap();
        assert_eq!(read.differences(&stated), BTreeSet::new());
        let settings = read.to_settings().unwrap();
        assert_eq!(settings.allow_write_from.len(), 2);
        assert!(settings.reap_service[0].compile_matcher().is_match("api-1"));
    }
}
