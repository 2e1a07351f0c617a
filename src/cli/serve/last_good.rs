//! The last settings that worked, for a start under systemd with settings that do not.
//!
//! The file may be what is broken, so they are kept in the state directory that the shim would use without it.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::state::OpenedState;
use crate::config::{Listen, Stated, default_state_dir};

const FILE: &str = "last-good.toml";
const HEADING: &str =
    "# consul-shim starts with these settings if its own are unusable. It rewrites this file.\n";

pub(super) struct LastGood {
    /// `None` if nothing is to be saved.
    dir: Option<PathBuf>,
    /// Where the shim listens, whatever `--listen` says.
    pub addresses: Vec<Listen>,
    pub are_passed_by_systemd: bool,
}

impl LastGood {
    /// A shim that is started by hand writes nowhere but in its own state directory.
    pub fn new(state: &OpenedState, addresses: Vec<Listen>, are_passed_by_systemd: bool) -> Self {
        let dir = directory().filter(|dir| {
            state
                .dir
                .as_ref()
                .is_some_and(|own| own == dir || are_passed_by_systemd)
        });
        Self {
            dir,
            addresses,
            are_passed_by_systemd,
        }
    }

    /// This waits for the disk.
    pub fn save(&self, stated: &Stated) -> Result<(), String> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let mut stated = stated.clone();
        stated.set("listen", &self.addresses);
        replace(dir, &format!("{HEADING}{}", stated.to_toml())).map_err(|cause| {
            // Older settings may lack a restriction that these have.
            let _or_there_are_none = fs::remove_file(dir.join(FILE));
            format!("the settings cannot be saved in {dir:?} as the last good ones: {cause}")
        })
    }
}

/// `None` unless they were in force on every one of these sockets. On another, they might lack a restriction.
pub(super) fn load(passed: &[Listen]) -> Option<Stated> {
    let stated = Stated::read(&directory()?.join(FILE))
        .ok()
        .filter(|_| !passed.is_empty())?;
    let listened_on = stated.to_settings().ok()?.listen;
    passed
        .iter()
        .all(|address| listened_on.contains(address))
        .then_some(stated)
}

/// Another flag may be what is broken, so clap cannot be asked.
fn directory() -> Option<PathBuf> {
    let words: Vec<String> = env::args_os()
        .map(|word| word.to_string_lossy().into_owned())
        .collect();
    let joined = words
        .iter()
        .find_map(|word| word.strip_prefix("--state-dir="));
    let separate = words
        .windows(2)
        .find(|pair| pair[0] == "--state-dir")
        .map(|pair| pair[1].as_str());
    let in_variable = || {
        env::var_os("CONSUL_SHIM_STATE_DIR")
            .filter(|dir| !dir.is_empty())
            .map(PathBuf::from)
    };
    joined
        .or(separate)
        .map(PathBuf::from)
        .or_else(in_variable)
        .or_else(default_state_dir)
}

/// A crash leaves either the old file or the new one.
fn replace(dir: &Path, text: &str) -> io::Result<()> {
    let path = dir.join(FILE);
    let draft = dir.join(FILE).with_extension("new");
    if fs::read(&path).is_ok_and(|saved| saved == text.as_bytes()) {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)
}
