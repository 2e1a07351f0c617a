//! An ACL token, which has no `Display` and whose `Debug` shows nothing.

use std::sync::Arc;

use http::HeaderValue;
use secrecy::{ExposeSecret, SecretSlice};

#[derive(Clone, Debug)]
pub struct Token(Arc<SecretSlice<u8>>);

impl Token {
    /// `None` for an empty value, which Consul treats as no token.
    pub fn new(secret: &[u8]) -> Option<Self> {
        (!secret.is_empty()).then(|| Self(Arc::new(secret.to_vec().into())))
    }

    /// Reads a token as people store it, with white space around it.
    pub fn from_text(text: &str) -> Result<Self, &'static str> {
        let secret = text.trim().as_bytes();
        if !secret.iter().all(u8::is_ascii_graphic) {
            return Err("expected one token, and nothing else");
        }
        Self::new(secret).ok_or("it is empty")
    }

    pub fn expose(&self) -> &[u8] {
        self.0.expose_secret()
    }

    /// `None` if a header would not carry the token unchanged.
    pub fn as_header(&self) -> Option<HeaderValue> {
        let intact = self.expose().trim_ascii() == self.expose();
        let mut value = HeaderValue::from_bytes(self.expose())
            .ok()
            .filter(|_| intact)?;
        value.set_sensitive(true);
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_hides_the_secret() {
        let shown = format!("{:?}", Token::new(b"hunter2"));
        assert!(
            shown.contains("REDACTED") && !shown.contains("hunter2"),
            "{shown}"
        );
    }

    #[test]
    fn a_stored_token_is_trimmed_and_must_stand_alone() {
        assert_eq!(Token::from_text(" abc\r\n").unwrap().expose(), b"abc");
        assert!(Token::from_text("\n").is_err());
        assert!(Token::from_text("SecretID: abc").is_err());
    }
}
