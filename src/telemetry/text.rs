//! Keeps callers' text from acting on the terminal that shows it.

use std::borrow::Cow;

/// A control character, or one that reorders or hides text.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

/// The same JSON, with those characters as escapes too. JSON itself asks that only of the ones below a space.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    let is_left_raw = |character: char| character > ' ' && is_unprintable(character);
    if !json.contains(is_left_raw) {
        return json.into();
    }
    let escaped = json.chars().map(|character| match is_left_raw(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.to_string(),
    });
    escaped.collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_json_has_the_same_value_and_nothing_that_a_terminal_acts_on() {
        let value = serde_json::json!({ "\u{202e}": ["é\\\u{9b}\u{7f}\n"] });
        let json = format!("{value:#}");
        let escaped = super::escape_json(&json);
        assert!(escaped.contains(r#""é\\\u009b\u007f\n""#) && escaped.contains(r#""\u202e""#));
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&escaped).unwrap(),
            value
        );
    }
}
