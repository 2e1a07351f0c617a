//! As much of Consul's filter language as the shim uses: `==`, `matches` with a list, `and`, `or` and brackets.

/// Any one of these must hold in full. Each term is a field, and the values that it may have.
pub struct Filter(Vec<Vec<(String, Vec<String>)>>);

impl Filter {
    /// The shim escapes every byte of a literal that could be read as syntax, and puts brackets only around `and`.
    pub fn parse(text: Option<&str>) -> Self {
        let Some(text) = text else { return Self(vec![Vec::new()]) };
        Self(text.split(" or ").map(|all| all.split(" and ").map(term).collect()).collect())
    }

    pub fn matches(&self, has: impl Fn(&str, &str) -> bool) -> bool {
        self.0.iter().any(|all| all.iter().all(|(field, values)| values.iter().any(|value| has(field, value))))
    }

    /// Every value that it names.
    pub fn values(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flatten().flat_map(|(_, values)| values)
    }
}

fn term(text: &str) -> (String, Vec<String>) {
    let text = text.trim_matches(['(', ')']);
    if let Some((field, pattern)) = text.split_once(" matches ") {
        // The model's IDs have no character that becomes a wildcard.
        let list = pattern.strip_prefix(r#""(?s)^(?:"#).unwrap().strip_suffix(r#")$""#).unwrap();
        return (field.to_owned(), list.split('|').map(str::to_owned).collect());
    }
    let (field, literal) = text.split_once("==").unwrap();
    let mut parts = literal.trim_matches('"').split("\\x");
    let start = parts.next().unwrap().to_owned();
    let unescape = |text: String, part: &str| {
        format!("{text}{}{}", char::from(u8::from_str_radix(&part[..2], 16).unwrap()), &part[2..])
    };
    (field.to_owned(), vec![parts.fold(start, unescape)])
}
