//! As much of Consul's filter language as the shim uses: `==`, `matches` with a list of starts, `and` and `or`.

/// Any one of these must hold in full. Each term is a field, and how it may start, with `$` for its end and `.` for any letter.
pub struct Filter(Vec<Vec<(String, Vec<String>)>>);

impl Filter {
    /// The shim escapes every byte of a literal that could be read as syntax. Of those, the model's IDs have only `/` and `:`.
    pub fn parse(text: Option<&str>) -> Self {
        let Some(text) = text else {
            return Self(vec![Vec::new()]);
        };
        Self(
            text.split(" or ")
                .map(|all| all.split(" and ").map(term).collect())
                .collect(),
        )
    }

    /// `values_of` gives a field's value, or in a list those of all its items.
    pub fn matches<'v, V: IntoIterator<Item = &'v str>>(
        &self,
        values_of: impl Fn(&str) -> V,
    ) -> bool {
        let fits = |value: &str, start: &String| {
            let mut letters = value.chars().chain(['$']);
            start.chars().all(|wanted| {
                letters
                    .next()
                    .is_some_and(|it| wanted == it || wanted == '.' && it != '$')
            })
        };
        let holds = |(field, starts): &(String, Vec<String>)| {
            values_of(field)
                .into_iter()
                .any(|value| starts.iter().any(|start| fits(value, start)))
        };
        self.0.iter().any(|all| all.iter().all(holds))
    }
}

fn term(text: &str) -> (String, Vec<String>) {
    if let Some((field, pattern)) = text.split_once(r#" matches "(?s)^"#) {
        let (start, rests) = pattern
            .strip_suffix(r#")""#)
            .unwrap()
            .split_once("(?:")
            .unwrap();
        return (
            field.to_owned(),
            rests
                .split('|')
                .map(|rest| format!("{start}{rest}"))
                .collect(),
        );
    }
    let (field, literal) = text.split_once("==").unwrap();
    (
        field.to_owned(),
        vec![format!(
            "{}$",
            literal
                .trim_matches('"')
                .replace(r"\x2f", "/")
                .replace(r"\x3a", ":")
        )],
    )
}
