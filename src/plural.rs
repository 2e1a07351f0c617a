//! Counts in sentences.

/// `1 host`, and `2 hosts`.
pub fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}
