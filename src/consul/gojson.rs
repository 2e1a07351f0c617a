//! Reads JSON as Go's decoder does.
//!
//! The ledger vouches for whatever the shim read in a register, so reading a
//! body differently from Consul would hand out rights that Consul never checked.
//! In Go, keys match in any letter case, a later duplicate wins, `null` clears a
//! pointer but not a string, objects merge, and only the first value is read.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// Consul would refuse the value too, or might read it differently.
#[derive(Debug, PartialEq, Eq)]
pub struct Unreadable;

/// An object's fields in the order written, duplicates included.
#[derive(Default)]
pub struct Object<'a>(Vec<(String, &'a RawValue)>);

/// Go replaces each byte that is not UTF-8, where serde would refuse the lot.
pub fn text_of(body: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(body) {
        return text.into();
    }
    let mended = body
        .utf8_chunks()
        .map(|it| it.valid().to_owned() + &"\u{fffd}".repeat(it.invalid().len()));
    mended.collect::<String>().into()
}

/// Every string in a body, keys included, in order. One that is malformed is left empty.
pub fn strings_in(json: &str) -> Vec<String> {
    let mut strings = Vec::new();
    let mut start = None;
    let mut is_escaped = false;
    for (at, byte) in json.bytes().enumerate() {
        if byte == b'"' && !is_escaped {
            match start.take() {
                Some(start) => {
                    strings.push(serde_json::from_str(&json[start..=at]).unwrap_or_default())
                }
                None => start = Some(at),
            }
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    strings
}

/// Consul takes many fields in snake case too.
pub fn is_same_field(name: &str, other: &str) -> bool {
    let letters = name.bytes().filter(|byte| *byte != b'_');
    letters
        .map(|byte| byte.to_ascii_lowercase())
        .eq(other.bytes().map(|byte| byte.to_ascii_lowercase()))
}

impl<'a> Object<'a> {
    pub fn parse(json: &'a str) -> Result<Self, Unreadable> {
        let mut values = serde_json::Deserializer::from_str(json).into_iter();
        values.next().ok_or(Unreadable)?.map_err(|_| Unreadable)
    }

    /// A string or number. An absent one is Go's zero value.
    pub fn value<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, Unreadable> {
        match self.all(name).filter(|raw| *raw != "null").last() {
            Some(raw) => serde_json::from_str(raw).map_err(|_| Unreadable),
            None => Ok(T::default()),
        }
    }

    /// A string that defaults to another field's value.
    pub fn string_or(&self, name: &str, default: &str) -> Result<String, Unreadable> {
        let text: String = self.value(name)?;
        if text.is_empty() {
            self.value(default)
        } else {
            Ok(text)
        }
    }

    /// Which of a field's two spellings the object uses. When the second is
    /// repeated or mixed with the first, the winner depends on how the object
    /// was split up, so that is not read.
    pub fn spelling<'n>(&self, name: &'n str, snake_case: &'n str) -> Result<&'n str, Unreadable> {
        let stated = self.all(name).any(|raw| !matches!(raw, "null" | r#""""#));
        match (stated, self.all(snake_case).count()) {
            (_, 0) => Ok(name),
            (false, 1) => Ok(snake_case),
            _ => Err(Unreadable),
        }
    }

    /// A field that is a pointer to a struct.
    pub fn object(&self, name: &str) -> Result<Option<Self>, Unreadable> {
        self.all(name)
            .try_fold(None, |merged: Option<Self>, raw| match raw {
                "null" => Ok(None),
                _ => Ok(Some(merged.unwrap_or_default().merge(Self::parse(raw)?))),
            })
    }

    /// A field that is a struct itself, which `null` leaves as it is.
    pub fn inline(&self, name: &str) -> Result<Self, Unreadable> {
        let mut parts = self.all(name).filter(|raw| *raw != "null");
        parts.try_fold(Self::default(), |merged, raw| {
            Ok(merged.merge(Self::parse(raw)?))
        })
    }

    /// A list of objects. Go merges duplicates element by element, in ways
    /// that differ between versions, so a duplicate reads as no list.
    pub fn list(&self, name: &str) -> Result<Vec<Self>, Unreadable> {
        let [raw] = self.all(name).collect::<Vec<_>>()[..] else {
            return Ok(Vec::new());
        };
        let items: Option<Vec<Option<Self>>> = serde_json::from_str(raw).map_err(|_| Unreadable)?;
        Ok(items.into_iter().flatten().flatten().collect())
    }

    /// The names of the fields whose values are not Go's zero values.
    pub fn stated_fields(&self) -> impl Iterator<Item = &str> {
        let is_zero = |json: &str| matches!(json, "null" | r#""""# | "0" | "false" | "[]" | "{}");
        let stated = self.0.iter().filter(move |(_, raw)| !is_zero(raw.get()));
        stated.map(|(name, _)| name.as_str())
    }

    /// All other members as JSON, in their order, each followed by a comma.
    pub fn members_without(&self, left_out: &[&str]) -> String {
        let mut members = String::new();
        for (name, raw) in &self.0 {
            if !left_out.iter().any(|other| is_same_field(name, other)) {
                members.extend([&Value::from(name.as_str()).to_string(), ":", raw.get(), ","]);
            }
        }
        members
    }

    fn merge(mut self, later: Self) -> Self {
        self.0.extend(later.0);
        self
    }

    fn all(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let matching = self
            .0
            .iter()
            .filter(|(key, _)| key.eq_ignore_ascii_case(name));
        matching.map(|(_, raw)| raw.get())
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Fields)
    }
}

struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Object<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Object<'de>, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            // Unicode folds the long s and the Kelvin sign to ASCII letters, and so does Go.
            let key = if key.is_ascii() {
                key
            } else {
                key.replace('\u{17f}', "s").replace('\u{212a}', "k")
            };
            fields.push((key, value));
        }
        Ok(Object(fields))
    }
}
