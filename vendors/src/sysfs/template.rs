//! A text in which `{NAME}` stands for what a device's file of that name says.

use serde::Deserialize;

/// Plain text and names by turns, beginning and ending with text.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Template(Vec<String>);

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let braces: String = text.matches(['{', '}']).collect();
        if braces != "{}".repeat(braces.len() / 2) || text.contains("{}") {
            return Err(format!("{text:?} has a brace that is not part of a {{NAME}}"));
        }
        Ok(Self(text.split(['{', '}']).map(String::from).collect()))
    }
}

impl Template {
    /// One text for each choice among the `values` of its names, and so none if a name has none.
    pub(super) fn fill(&self, values: impl Fn(&str) -> Vec<String>) -> Vec<String> {
        let mut texts = vec![self.0[0].clone()];
        for pair in self.0[1..].chunks(2) {
            let values = values(pair[0].trim());
            let longer = texts.iter().flat_map(|text| values.iter().map(move |it| (text, it)));
            texts = longer.map(|(text, value)| format!("{text}{value}{}", pair[1])).collect();
        }
        texts
    }

    /// The `texts` that it has given, with commas between, and what precedes its first name only once.
    pub(super) fn join(&self, texts: &[String]) -> String {
        let start = &self.0[0];
        let mut rests: Vec<_> = texts.iter().map(|text| &text[start.len()..]).collect();
        rests.dedup();
        format!("{start}{}", rests.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(text: &str) -> String {
        let template = Template::try_from(text.to_owned()).unwrap();
        template.join(&template.fill(|name| name.split('+').map(String::from).collect()))
    }

    #[test]
    fn every_value_is_listed_after_one_start() {
        assert_eq!(joined("={a+b}"), "=a,b");
        assert_eq!(joined("{ a }:{1+2}!"), "a:1!,a:2!");
        assert_eq!(joined("FLAT"), "FLAT");
    }

    #[test]
    fn stray_braces_are_refused() {
        for text in ["{a", "a}", "}a{", "{{a}}", "{}"] {
            assert!(Template::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_sysfs_template() {
        devlease_fuzz::seeds(["level_zero:{index}.{ tile }"]).text(|text| {
            let Ok(template) = Template::try_from(text.to_owned()) else { return false };
            !template.join(&template.fill(|name| vec![name.to_owned()])).is_empty()
        });
    }
}
