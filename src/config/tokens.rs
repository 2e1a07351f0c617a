//! Reads tokens from files and variables.

use std::path::Path;

use super::error::Error;
use super::text::read_text;
use crate::consul::Token;

pub(super) const FALLBACK_TOKEN_VARIABLE: &str = "CONSUL_SHIM_FALLBACK_TOKEN";

/// Whether a token was given where its file was meant.
pub(super) fn is_token_for_a_path(path: &Path) -> bool {
    let is_uuid =
        |text: &str| text.len() == 36 && text.chars().all(|it| it.is_ascii_hexdigit() || it == '-');
    path.to_str().is_some_and(is_uuid) && !path.exists()
}

pub fn read_token(path: &Path) -> Result<Token, Error> {
    if is_token_for_a_path(path) {
        // Any other error would quote it.
        return Err(Error::Invalid(
            "expected the path of a token's file, and this looks like a token".to_owned(),
        ));
    }
    Token::from_text(&read_text(path)?).map_err(|problem| Error::file(path, problem))
}

pub(super) fn token_in_variable(name: &str) -> Result<Option<Token>, Error> {
    let text = std::env::var(name)
        .ok()
        .filter(|text| !text.trim().is_empty());
    let token = text.map(|text| Token::from_text(&text)).transpose();
    token.map_err(|problem| Error::Invalid(format!("{name}: {problem}")))
}

/// The file wins over the variable.
pub fn fallback_token(file: Option<&Path>) -> Result<Option<Token>, Error> {
    file.map_or_else(
        || token_in_variable(FALLBACK_TOKEN_VARIABLE),
        |path| read_token(path).map(Some),
    )
}

/// The token of whoever runs a command. As in Consul's client, the file wins.
pub fn operator_token() -> Result<Option<Token>, Error> {
    match std::env::var_os("CONSUL_HTTP_TOKEN_FILE").filter(|path| !path.is_empty()) {
        Some(path) => read_token(path.as_ref()).map(Some),
        None => token_in_variable("CONSUL_HTTP_TOKEN"),
    }
}
