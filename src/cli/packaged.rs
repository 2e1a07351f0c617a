//! Gives the commands of an installed package the settings that systemd gives its service.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::output;
use crate::config::{CONFIG_VARIABLE, read_text};

/// These four are below the root that the package is installed in. The systemd unit names them too.
const BINARY: &str = "usr/bin/consul-shim";
const SETTINGS: &str = "etc/consul-shim/consul-shim.toml";
const VARIABLES: &str = "etc/default/consul-shim";
const STATE: &str = "var/lib/consul-shim";

/// If this is the package's binary and no file of settings is named, starts it again with the service's
/// variables. The user's own variables win. A process cannot safely change its own environment.
pub(super) fn adopt_settings() {
    let Ok(binary) = env::current_exe() else {
        return;
    };
    let Some(root) = binary
        .ancestors()
        .nth(3)
        .filter(|_| binary.ends_with(BINARY))
    else {
        return;
    };
    let is_set = |name: &str| env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_flag = |word: OsString| {
        word.to_str()
            .is_some_and(|word| word == "--config" || word.starts_with("--config="))
    };
    if is_set(CONFIG_VARIABLE) || env::args_os().any(is_flag) || !root.join(SETTINGS).exists() {
        return;
    }
    let variables = variables_in(&root.join(VARIABLES))
        .into_iter()
        .filter(|(name, _)| !is_set(name));
    let mut again = Command::new(&binary);
    again.args(env::args_os().skip(1)).envs(variables);
    let error = again
        .env("STATE_DIRECTORY", root.join(STATE))
        .env(CONFIG_VARIABLE, root.join(SETTINGS))
        .exec();
    output::complain(&format!(
        "warning: going on without the package's settings: {error}"
    ));
}

fn variables_in(file: &Path) -> Vec<(String, String)> {
    match read_text(file) {
        Ok(text) => text.lines().filter_map(assignment).collect(),
        Err(_) if !file.exists() => Vec::new(),
        Err(error) => {
            output::complain(&format!(
                "warning: going on without the service's variables: {error}"
            ));
            Vec::new()
        }
    }
}

/// One line of systemd's `EnvironmentFile`, which expands nothing.
fn assignment(line: &str) -> Option<(String, String)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim();
    let value = value.trim();
    let unquoted = ['"', '\'']
        .into_iter()
        .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
    let is_name = !name.is_empty()
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    is_name.then(|| (name.to_owned(), unquoted.unwrap_or(value).to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_read_as_systemd_reads_them() {
        let lines = [
            "A=1",
            " B = \"two words\" \r",
            "C='$x=y'",
            "#D=4",
            "; E=5",
            "export F=6",
            "",
            "G=",
        ];
        let read: Vec<String> = lines
            .into_iter()
            .filter_map(assignment)
            .map(|(n, v)| format!("{n}:{v}"))
            .collect();
        assert_eq!(read, ["A:1", "B:two words", "C:$x=y", "G:"]);
    }

    #[test]
    fn the_unit_has_the_same_paths() {
        let unit = include_str!("../../config/systemd/consul-shim.service");
        assert!(unit.contains(&format!("ExecStart=/{BINARY} serve --config /{SETTINGS}\n")));
        assert!(unit.contains(&format!("EnvironmentFile=-/{VARIABLES}\n")));
        assert!(unit.contains(&format!(
            "StateDirectory={}\n",
            STATE.trim_start_matches("var/lib/")
        )));
    }
}
