//! Keeps callers' text as text in paths, queries and filters.

use std::borrow::Cow;
use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};

use crate::model::Id;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// How much of an ID a pattern keeps, from where it differs from the others.
/// Consul takes about 5 ms to parse each kilobyte of a filter.
const TELLING_CHARACTERS: usize = 8;

pub fn url(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), RESERVED).to_string()
}

/// A string literal for a filter. Consul's grammar cannot hold `\"`, but does
/// take any byte as `\xNN`.
pub fn literal(text: &str) -> String {
    let mut quoted = String::from('"');
    for byte in text.bytes() {
        if is_plain(byte.into()) {
            quoted.push(byte.into());
        } else {
            let _infallible = write!(quoted, "\\x{byte:02x}");
        }
    }
    quoted + "\""
}

/// A filter for a field that is any of these sorted IDs. Of several it may select others
/// too: a character that could be read as syntax becomes a wildcard, and a long ID is cut short.
pub fn any_of(field: &str, ids: &[Id]) -> String {
    if let [only] = ids {
        return format!("{field}=={}", literal(only.as_str()));
    }
    let plain = |letter: char| if is_plain(letter) { letter } else { '.' };
    let patterns: Vec<String> = ids
        .iter()
        .map(|id| id.as_str().chars().map(plain).collect())
        .collect();
    let shared = |one: &str, other: &str| {
        one.bytes()
            .zip(other.bytes())
            .take_while(|(a, b)| a == b)
            .count()
    };
    let start = patterns
        .windows(2)
        .map(|pair| shared(&pair[0], &pair[1]))
        .min()
        .unwrap_or(0);
    let rest = |(place, pattern): (usize, &String)| {
        let neighbours = [place.wrapping_sub(1), place + 1]
            .into_iter()
            .filter_map(|it| patterns.get(it));
        let end = neighbours
            .map(|other| shared(pattern, other))
            .max()
            .unwrap_or(0)
            + TELLING_CHARACTERS;
        if end < pattern.len() {
            pattern[start..end].to_owned()
        } else {
            format!("{}$", &pattern[start..])
        }
    };
    let rests: Vec<String> = patterns.iter().enumerate().map(rest).collect();
    format!(
        r#"{field} matches "(?s)^{}(?:{})""#,
        patterns.first().map_or("", |it| &it[..start]),
        rests.join("|")
    )
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_')
}

/// Percent-decodes as Go does, which refuses a malformed escape.
pub fn decode(text: &[u8]) -> Option<Cow<'_, [u8]>> {
    if !text.contains(&b'%') {
        return Some(text.into());
    }
    let is_hex_pair = |rest: &[u8]| {
        rest.get(..2)
            .is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit))
    };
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
        assert_eq!(any_of("ID", &ids), r#"ID matches "(?s)^(?:a-1$|.....$)""#);
        let ids =
            ["task-1", "task-12345678901234", "task-98765432109876"].map(crate::model::build::id);
        assert_eq!(
            any_of("ID", &ids),
            r#"ID matches "(?s)^task-(?:1$|123456789|98765432)""#
        );
    }

    #[test]
    fn decoding_is_strict_and_happens_once() {
        assert_eq!(decode(b"a%2541+").unwrap().as_ref(), b"a%41+");
        for malformed in ["%", "a%4", "%zz", "%%41"] {
            assert_eq!(decode(malformed.as_bytes()), None, "{malformed}");
        }
    }
}
