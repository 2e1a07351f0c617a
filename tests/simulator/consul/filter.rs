//! As much of Consul's filter language as the shim uses: `==`, `and`, `or` and brackets.

/// Any one of these must hold in full.
pub struct Filter(Vec<Vec<(String, String)>>);

impl Filter {
    /// The shim escapes every byte of a literal that could be read as syntax, and puts brackets only around `and`.
    pub fn parse(text: Option<&str>) -> Self {
        let Some(text) = text else { return Self(vec![Vec::new()]) };
        let term = |term: &str| {
            let (field, literal) = term.trim_matches(['(', ')']).split_once("==").unwrap();
            let mut parts = literal.trim_matches('"').split("\\x");
            let start = parts.next().unwrap().to_owned();
            let unescape = |text: String, part: &str| {
                format!("{text}{}{}", char::from(u8::from_str_radix(&part[..2], 16).unwrap()), &part[2..])
            };
            (field.to_owned(), parts.fold(start, unescape))
        };
        Self(text.split(" or ").map(|all| all.split(" and ").map(term).collect()).collect())
    }

    pub fn matches(&self, has: impl Fn(&str, &str) -> bool) -> bool {
        self.0.iter().any(|all| all.iter().all(|(field, value)| has(field, value)))
    }
}
