//! Reads small files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::error::Error;

/// Room for a system's whole bundle of CA certificates.
const MAX_FILE: u64 = 4 * 1024 * 1024;

/// Takes UTF-8, with or without a byte-order mark, and the UTF-16 that Windows tools write.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > MAX_FILE {
        return Err(Error::file(path, "it is larger than 4 MiB"));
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
