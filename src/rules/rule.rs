//! Lists of named rules.

use super::progress::Progress;
use super::situation::Situation;
use super::step::Flow;

pub struct Rule {
    #[cfg(test)]
    pub name: &'static str,
    pub apply: fn(&Situation, &mut Progress) -> Flow,
}

macro_rules! rules {
    ($($file:ident::$rule:ident),+ $(,)?) => {
        &[$($crate::rules::rule::Rule {
            #[cfg(test)]
            name: concat!(stringify!($file), "::", stringify!($rule)),
            apply: $file::$rule,
        }),+]
    };
}
pub(super) use rules;

#[cfg(test)]
thread_local! {
    /// The simulator takes one rule out at a time, to show that it would miss it.
    pub static TAKEN_OUT: std::cell::Cell<&'static str> = const { std::cell::Cell::new("") };
}

pub fn in_force(rules: &[Rule]) -> impl Iterator<Item = &Rule> {
    #[cfg(test)]
    return rules.iter().filter(|rule| rule.name != TAKEN_OUT.get());
    #[cfg(not(test))]
    rules.iter()
}
