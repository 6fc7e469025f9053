//! A table of udev's properties, and the patterns that they must match.

use std::collections::BTreeMap;
use std::fmt;

use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use super::properties::Properties;

/// Patterns with `|` between them, as in udev's rules, but for any letter case.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Patterns(Vec<Pattern>);

impl TryFrom<String> for Patterns {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let all = text.split('|').map(|it| Pattern::new(it.trim())).collect::<Result<_, _>>();
        all.map(Self).map_err(|error| format!("{text:?} is not a pattern: {}", error.msg))
    }
}

impl Patterns {
    pub(crate) fn matches(&self, value: &str) -> bool {
        let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        self.0.iter().any(|pattern| pattern.matches_with(value, options))
    }
}

impl fmt::Display for Patterns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Pattern::as_str)).join("|"))
    }
}

/// For each property, its patterns.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Properties")]
pub(crate) struct Rule(BTreeMap<String, Patterns>);

impl TryFrom<Properties> for Rule {
    type Error = String;

    fn try_from(table: Properties) -> Result<Self, String> {
        const HELP: &str = "Name properties that `udevadm info NODE` shows, such as ID_VENDOR_ID";
        if table.is_empty() {
            return Err(format!("an empty table would match every node. {HELP}"));
        }
        let read = |(name, value): (String, String)| {
            let name = name.trim().to_ascii_uppercase();
            if name.is_empty() || name.contains(['{', '=', ' ']) {
                return Err(format!("{name:?} is no property. {HELP}"));
            }
            Ok((name, value.try_into()?))
        };
        table.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl Rule {
    /// This rule, with what `general` says of other properties.
    pub(crate) fn within(mut self, general: Option<&Self>) -> Self {
        for (name, patterns) in general.iter().flat_map(|rule| &rule.0) {
            self.0.entry(name.clone()).or_insert_with(|| patterns.clone());
        }
        self
    }

    /// The only subsystems that can match, if it names them outright.
    pub(super) fn subsystems(&self) -> Option<Vec<String>> {
        let name = |pattern: &Pattern| {
            let text = pattern.as_str();
            (!text.contains(['*', '?', '[', '/'])).then(|| text.to_ascii_lowercase())
        };
        self.0.get("SUBSYSTEM")?.0.iter().map(name).collect()
    }

    /// As in udev's rules, a property that is missing is empty.
    pub(super) fn matches(&self, properties: &Properties) -> bool {
        self.0.iter().all(|(name, patterns)| {
            let found = properties.iter().find(|(it, _)| it.eq_ignore_ascii_case(name));
            patterns.matches(found.map_or("", |(_, value)| value))
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.0.iter().map(|(name, patterns)| format!("{name}={patterns}"));
        f.write_str(&Vec::from_iter(pairs).join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_udev_rule() {
        devlease_fuzz::texts(["subsystem", "tty | video[0-4]*"], |[name, patterns]| {
            let Ok(rule) = Rule::try_from(Properties::from([(name.into(), patterns.into())]))
            else {
                return false;
            };
            assert!(rule.subsystems().iter().flatten().all(|name| !name.contains('/')));
            rule.matches(&[("SUBSYSTEM".into(), "video4linux".into())].into())
        });
    }
}
