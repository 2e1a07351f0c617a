//! Keeps callers' text as text in paths, queries and filters.

use std::borrow::Cow;
use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use crate::model::Id;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

pub fn url(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), RESERVED).to_string()
}

/// A string literal for a filter. Consul's grammar cannot hold `\"`, but does
/// take any byte as `\xNN`.
pub fn literal(text: &str) -> String {
    let mut quoted = String::from('"');
    for byte in text.bytes() {
        if byte.is_ascii_alphanumeric() {
            quoted.push(byte.into());
        } else {
            let _infallible = write!(quoted, "\\x{byte:02x}");
        }
    }
    quoted + "\""
}

/// A filter for a field that is any of these. Of several it may select others
/// too, as every character that a pattern could read as syntax becomes a wildcard.
pub fn any_of(field: &str, ids: &[Id]) -> String {
    if let [only] = ids {
        return format!("{field}=={}", literal(only.as_str()));
    }
    let is_plain = |letter: &char| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_');
    let pattern = |id: &Id| id.as_str().chars().map(|it| Some(it).filter(is_plain).unwrap_or('.')).collect();
    format!(r#"{field} matches "(?s)^(?:{})$""#, ids.iter().map(pattern).collect::<Vec<String>>().join("|"))
}

/// Percent-decodes as Go does, which refuses a malformed escape.
pub fn decode(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    let is_hex_pair = |rest: &[u8]| rest.get(..2).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    let well_formed = text.split(|byte| *byte == b'%').skip(1).all(is_hex_pair);
    well_formed.then(|| percent_decode(text).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_literal_holds_nothing_that_a_filter_could_read_as_syntax() {
        assert_eq!(literal(r#"a" or é\"#), r#""a\x22\x20or\x20\xc3\xa9\x5c""#);
    }

    #[test]
    fn a_pattern_holds_nothing_that_could_be_read_as_syntax() {
        let ids = ["a-1", r#"é"|\*"#].map(crate::model::build::id);
        assert_eq!(any_of("ID", &ids), r#"ID matches "(?s)^(?:a-1|.....)$""#);
    }

    #[test]
    fn decoding_is_strict_and_happens_once() {
        assert_eq!(decode(b"a%2541+").unwrap().as_ref(), b"a%41+");
        for malformed in ["%", "a%4", "%zz", "%%41"] {
            assert_eq!(decode(malformed.as_bytes()), None, "{malformed}");
        }
    }
}
