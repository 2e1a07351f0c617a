//! The TOML configuration file. Its values go through the flags' own parsers.

use std::collections::HashMap;
use std::error::Error as _;
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Command};
use toml::de::{DeTable, DeValue};

use super::error::Error;
use super::text::read_text;
use super::tokens::FALLBACK_TOKEN_VARIABLE;

/// Values by flag name, as they would be typed.
pub(super) type Values = HashMap<String, Vec<String>>;

/// Errors never quote the file, in case a token was pasted into it.
pub(super) fn read(path: &Path, settings: &Command) -> Result<Values, Error> {
    let text = read_text(path)?;
    let error_at = |offset: usize, problem: String| {
        let line = text
            .bytes()
            .take(offset)
            .filter(|byte| *byte == b'\n')
            .count()
            + 1;
        Error::Setting {
            path: path.into(),
            line,
            problem,
        }
    };
    let table = DeTable::parse(&text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let start = text
            .get(..offset)
            .and_then(|before| before.rfind('\n'))
            .map_or(0, |newline| newline + 1);
        let key = text[start..]
            .split(['=', ' ', '\t', '\n'])
            .find(|word| !word.is_empty());
        let known = key.filter(|key| find(settings, key).is_some());
        let problem = text[start..]
            .lines()
            .next()
            .and_then(lookalike)
            .unwrap_or(error.message());
        error_at(
            offset,
            known.map(|key| format!("`{key}`: ")).unwrap_or_default() + problem,
        )
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut values = Values::new();
    for (key, value) in entries {
        let offset = key.span().start;
        let key = key.get_ref();
        let fail =
            |problem: String| error_at(offset, format!("`{}`: {problem}", key.escape_debug()));
        let (name, arg) =
            find(settings, key).ok_or_else(|| fail(unknown_key(settings, key, value.get_ref())))?;
        let texts = texts(arg, value.get_ref()).map_err(fail)?;
        texts
            .iter()
            .try_for_each(|text| check(arg, &name, text))
            .map_err(fail)?;
        if values.insert(name, texts).is_some() {
            return Err(fail("expected it only once".to_owned()));
        }
    }
    Ok(values)
}

/// Text pasted from a web page brings characters that look right, so the parser's message would only puzzle.
fn lookalike(line: &str) -> Option<&'static str> {
    line.chars()
        .take_while(|character| *character != '#')
        .find_map(|character| match character {
            '\u{2018}'..='\u{201f}' => Some("expected straight quotes, not curly ones"),
            space if space.is_whitespace() && !space.is_ascii() => {
                Some("expected a plain space, not a no-break or wide one")
            }
            _ => None,
        })
}

/// Keys may be spelled with dashes or underscores.
fn find<'c>(settings: &'c Command, key: &str) -> Option<(String, &'c Arg)> {
    let name = key.replace('_', "-");
    let arg = settings
        .get_arguments()
        .find(|arg| arg.get_long() == Some(&name))?;
    Some((name, arg))
}

fn unknown_key(settings: &Command, key: &str, value: &DeValue) -> String {
    if value.is_table() {
        return "unknown key; expected every setting at the top level, with no [sections]"
            .to_owned();
    }
    if key.replace('_', "-") == "fallback-token" {
        return format!(
            "unknown key; expected `fallback-token-file`, or the token in {FALLBACK_TOKEN_VARIABLE}"
        );
    }
    let flag = format!("--{}", key.to_lowercase().replace('_', "-"));
    let refusal = settings
        .clone()
        .try_get_matches_from(["", &format!("{flag}_")])
        .err();
    match refusal
        .as_ref()
        .and_then(|error| error.get(ContextKind::SuggestedArg))
    {
        Some(similar) => format!(
            "unknown key; expected `{}`?",
            similar.to_string().trim_start_matches('-')
        ),
        None => "unknown key; expected the name of a flag of `consul-shim serve`".to_owned(),
    }
}

fn texts(arg: &Arg, value: &DeValue) -> Result<Vec<String>, String> {
    let is_list = matches!(arg.get_action(), ArgAction::Append);
    let scalar = |value: &DeValue| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str().to_owned()),
        other => Err(format!(
            "expected a string, a decimal whole number or a boolean, not this {}",
            other.type_str()
        )),
    };
    match value {
        DeValue::Array(items) if is_list => {
            items.iter().map(|item| scalar(item.get_ref())).collect()
        }
        single => Ok(vec![scalar(single)?]),
    }
}

fn check(arg: &Arg, name: &str, text: &str) -> Result<(), String> {
    let alone = Command::new("").arg(arg.clone().env(None).value_delimiter(None));
    let Err(refusal) = alone.try_get_matches_from(["", &format!("--{name}={text}")]) else {
        return Ok(());
    };
    let choices = refusal
        .get(ContextKind::ValidValue)
        .map(ToString::to_string)
        .filter(|it| !it.is_empty());
    Err(match (refusal.source(), choices, refusal.kind()) {
        (Some(cause), ..) => cause.to_string(),
        (_, Some(choices), _) => format!("expected one of {choices}"),
        (.., ErrorKind::InvalidValue) => "expected a value that is not empty".to_owned(),
        (.., kind) => kind.to_string(),
    })
}
