//! Reads small files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Error;
use crate::consul::Token;

/// Room for a system's whole bundle of CA certificates.
const MAX_FILE: u64 = 4 * 1024 * 1024;

/// Takes UTF-8, with or without a byte-order mark, and the UTF-16 that Windows tools write.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::file(path, error))? as u64 > MAX_FILE {
        return Err(Error::file(path, "it is larger than 4 MiB"));
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| Error::file(path, "it is not valid UTF-16"))
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|error| {
            let line = rest[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
            Error::Setting { path: path.into(), line, problem: "expected UTF-8 text".to_owned() }
        }),
    }
}

pub fn read_token(path: &Path) -> Result<Token, Error> {
    let is_uuid = |text: &str| text.len() == 36 && text.chars().all(|it| it.is_ascii_hexdigit() || it == '-');
    if path.to_str().is_some_and(is_uuid) && !path.exists() {
        // Any other error would quote it.
        return Err(Error::Invalid("expected the path of a token's file, and this looks like a token".to_owned()));
    }
    Token::from_text(&read_text(path)?).map_err(|problem| Error::file(path, problem))
}

pub(super) fn token_in_variable(name: &str) -> Result<Option<Token>, Error> {
    let text = std::env::var(name).ok().filter(|text| !text.trim().is_empty());
    let token = text.map(|text| Token::from_text(&text)).transpose();
    token.map_err(|problem| Error::Invalid(format!("{name}: {problem}")))
}

/// The token of whoever runs a command. As in Consul's client, the file wins.
pub fn operator_token() -> Result<Option<Token>, Error> {
    match std::env::var_os("CONSUL_HTTP_TOKEN_FILE").filter(|path| !path.is_empty()) {
        Some(path) => read_token(path.as_ref()).map(Some),
        None => token_in_variable("CONSUL_HTTP_TOKEN"),
    }
}
