//! Terminal output. Text that came from Consul is escaped on its way out.

use std::error::Error;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::telemetry::{escape_json, is_unprintable};

/// Shows control characters, and those that reorder or hide text, as escapes.
pub fn escape(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match is_unprintable(character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

/// The word that JSON output uses for an enum's variant.
pub fn word(value: &impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|it| it.as_str().map(str::to_owned))
        .unwrap_or_default()
}

pub fn print(text: &str) -> Result<(), Box<dyn Error>> {
    match io::stdout().lock().write_all(text.as_bytes()) {
        // Whoever is reading, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<(), Box<dyn Error>> {
    print(&escape_json(&(serde_json::to_string_pretty(value)? + "\n")))
}

pub fn complain(message: &str) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "consul-shim: {}", escape(message));
}

#[cfg(test)]
mod tests {
    #[test]
    fn nothing_that_a_terminal_acts_on_gets_through() {
        assert_eq!(
            super::escape("é\x1b[2J\n\u{9b}\u{202e}"),
            r"é\u{1b}[2J\n\u{9b}\u{202e}"
        );
    }
}
