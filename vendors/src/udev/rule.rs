//! A table of udev's properties, and the patterns that they must match.

use std::collections::BTreeMap;

use glob::{MatchOptions, Pattern};
use serde::Deserialize;

use super::properties::Properties;

/// For each property, the patterns of which one must match.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Properties")]
pub(crate) struct Rule(BTreeMap<String, Vec<Pattern>>);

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
            let patterns = value.split('|').map(|it| Pattern::new(it.trim()));
            let patterns = patterns.collect::<Result<_, _>>();
            Ok((name, patterns.map_err(|it| format!("{value:?} is not a pattern: {}", it.msg))?))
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
        self.0.get("SUBSYSTEM")?.iter().map(name).collect()
    }

    /// As in udev's rules, a property that is missing is empty.
    pub(super) fn matches(&self, properties: &Properties) -> bool {
        let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
        self.0.iter().all(|(name, patterns)| {
            let found = properties.iter().find(|(it, _)| it.eq_ignore_ascii_case(name));
            let value = found.map_or("", |(_, value)| value);
            patterns.iter().any(|pattern| pattern.matches_with(value, options))
        })
    }
}

impl std::fmt::Display for Rule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pairs = self.0.iter().map(|(name, patterns)| {
            format!("{name}={}", Vec::from_iter(patterns.iter().map(Pattern::as_str)).join("|"))
        });
        f.write_str(&Vec::from_iter(pairs).join(" "))
    }
}
