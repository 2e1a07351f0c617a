//! Reads small files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::error::Error;

/// Room for a system's whole bundle of CA certificates.
const MAX_FILE_MIB: u64 = 4;

/// Takes UTF-8, with or without a byte-order mark, and the UTF-16 that Windows tools write.
pub fn read_text(path: &Path) -> Result<String, Error> {
    read_text_up_to(path, MAX_FILE_MIB)
}

pub fn read_text_up_to(path: &Path, mib: u64) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let most = mib << 20;
    let read = File::open(path).and_then(|file| file.take(most + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > most {
        return Err(Error::file(path, format!("it is larger than {mib} MiB")));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line = text
            .lines()
            .take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER))
            .count()
            + 1;
        return Err(Error::Setting {
            path: path.into(),
            line,
            problem: "expected UTF-8 text".to_owned(),
        });
    }
    Ok(text.into_owned())
}
