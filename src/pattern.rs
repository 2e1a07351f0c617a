//! An ID or a name that an operator searches for.

use globset::{Glob, GlobSet};
use serde::{Deserialize, Serialize};

/// A longer text is taken literally, since it would be slow to compile.
const MAX_GLOB_BYTES: usize = 512;

/// It matches its own text, whatever is in that, and whatever it matches as a glob.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Pattern {
    text: String,
    glob: GlobSet,
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn matches(&self, text: &str) -> bool {
        self.text == text || self.glob.is_match(text)
    }
}

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        let is_a_glob = text.len() <= MAX_GLOB_BYTES && text.contains(['*', '?', '[', '{']);
        let glob = is_a_glob.then(|| GlobSet::new([Glob::new(&text).ok()?]).ok());
        Self {
            glob: glob.flatten().unwrap_or_default(),
            text,
        }
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_a_glob_and_its_own_text() {
        for (pattern, text, expected) in [
            ("*-web-*", "_nomad-task-1f/2-web-http", true),
            ("{web,api}-?", "api-7", true),
            ("web", "web-1", false),
            ("web[1]", "web[1]", true),
            ("web[", "web[", true),
            ("web[", "web", false),
            (r"a\b", "ab", false),
        ] {
            assert_eq!(
                super::Pattern::from(pattern.to_owned()).matches(text),
                expected,
                "{pattern} {text}"
            );
        }
    }
}
