//! Reads the properties of one of Hadoop's configuration files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use roxmltree::{Document, Node, ParsingOptions};

/// What the names of the NodeManager's properties start with.
pub(super) const PREFIX: &str = "yarn.nodemanager.";

/// For the file, and for a value with its references filled in.
const MAX_BYTES: usize = 1 << 20;

/// Hadoop's own limit on the `${name}` in one value.
const MAX_SUBSTITUTIONS: usize = 20;

/// The properties of a file, by their names in lower case.
#[derive(Default)]
pub(super) struct Site {
    values: BTreeMap<String, String>,
    asked: BTreeSet<String>,
    /// The files that it includes.
    pub(super) includes: Vec<String>,
}

impl Site {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let length = File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        ensure!(length <= MAX_BYTES, "it is larger than the limit of 1 MiB");
        let text = str::from_utf8(&bytes).ok().context("it is not UTF-8. Save a copy as that")?;
        Self::parse(text.trim_start_matches('\u{feff}').trim_start())
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(
            most_from_entities(text) <= 16 * MAX_BYTES,
            "its entities may stand for more than the limit of 16 MiB. Write them out"
        );
        let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
        let document = Document::parse_with_options(text, options).context("it is not XML")?;
        let root = document.root_element();
        ensure!(root.has_tag_name("configuration"), "it has no <configuration> element at its top");
        let (mut site, mut finals) = (Self::default(), BTreeSet::new());
        for element in root.descendants() {
            if element.has_tag_name("include") {
                site.includes.extend(element.attribute("href").map(String::from));
            } else if element.has_tag_name("property")
                && let Some(name) = field(element, "name").map(|name| name.to_lowercase())
                && !finals.contains(&name)
            {
                site.values.extend(field(element, "value").map(|value| (name.clone(), value)));
                finals.extend(field(element, "final").filter(|flag| flag == "true").map(|_| name));
            }
        }
        Ok(site)
    }

    /// The value of the NodeManager's property `name`, with its references filled in.
    pub(super) fn get(&mut self, name: &str) -> Result<Option<String>> {
        let name = format!("{PREFIX}{name}");
        let value = self.values.get(&name).map(|value| self.expand(value)).transpose();
        self.asked.insert(name.clone());
        value.context(name)
    }

    pub(super) fn flag(&mut self, name: &str) -> Result<bool> {
        let Some(value) = self.get(name)? else { return Ok(false) };
        let flag = value.to_lowercase().parse().ok();
        flag.with_context(|| format!("{PREFIX}{name}: {value:?} is neither true nor false"))
    }

    pub(super) fn list(&mut self, name: &str) -> Result<Vec<String>> {
        let value = self.get(name)?.unwrap_or_default();
        let items = value.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
        let mut seen = BTreeSet::new();
        Ok(items.filter(|item| seen.insert(*item)).map(String::from).collect())
    }

    /// The names under `group` that nobody has asked for.
    pub(super) fn take_rest(&mut self, group: &str) -> Vec<String> {
        let group = format!("{PREFIX}{group}");
        let names = self.values.keys().filter(|name| name.starts_with(&group));
        names.filter(|name| self.asked.insert(name.to_string())).cloned().collect()
    }

    fn expand(&self, value: &str) -> Result<String> {
        let mut value = value.to_owned();
        for _ in 0..=MAX_SUBSTITUTIONS {
            let reference = value.rsplit_once("${").and_then(|(before, rest)| {
                rest.split_once('}').map(|(name, after)| (before, name, after))
            });
            let Some((before, name, after)) = reference else { return Ok(value) };
            let Some(meant) = self.values.get(&name.to_lowercase()) else {
                bail!("it refers to {name:?}, which the file doesn't set. Write the value out");
            };
            value = format!("{before}{meant}{after}");
            ensure!(value.len() <= MAX_BYTES, "its references add up to more than 1 MiB");
        }
        bail!("its references go round in a circle, or are more than {MAX_SUBSTITUTIONS}")
    }
}

/// A bound on the text that entities become. The parser limits only how many one of them may lead to.
fn most_from_entities(text: &str) -> usize {
    const MOST_NESTED: usize = 256;
    let values = text.split("<!ENTITY").skip(1).filter_map(|declaration| {
        let quoted = &declaration[declaration.find(['"', '\''])?..];
        quoted.split(&quoted[..1]).nth(1)
    });
    let (longest, are_nested) =
        values.fold((0, false), |(most, any), it| (it.len().max(most), any || it.contains('&')));
    text.matches('&').count() * longest * if are_nested { MOST_NESTED } else { 1 }
}

/// A part of a property, which may be an element or an attribute. An empty one counts as unset.
fn field(property: Node<'_, '_>, name: &str) -> Option<String> {
    let text = match property.children().rfind(|child| child.has_tag_name(name)) {
        Some(child) => child.children().filter(Node::is_text).filter_map(|n| n.text()).collect(),
        None => property.attribute(name)?.to_owned(),
    };
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_yarn_site() {
        let seed = r#"<!DOCTYPE configuration [<!ENTITY nm "yarn.nodemanager">]><configuration>
 <property><name>&nm;.resource-plugins</name><value>yarn.io/gpu,yarn.io/fpga</value><final>true</final></property>
 <property name="&nm;.resource-plugins.gpu.allowed-gpu-devices" value="${gpus}"/>
 <property name="&nm;.resource-plugins.fpga.available-devices" value="acl0/243:0"/>
 <property name="gpus" value="0:0"/><include href="more.xml"/></configuration>"#;
        let root = tempfile::tempdir().unwrap();
        devlease_fuzz::seeds([seed]).text(|text| {
            let converted = Site::parse(text)
                .and_then(|site| super::super::convert::convert(site, root.path()));
            converted
                .map(|it| devlease_config::Config::parse("".as_ref(), &it.text).unwrap())
                .is_ok()
        });
    }

    #[test]
    fn entities_and_references_cannot_multiply_a_small_file() {
        let long = "x".repeat(100_000);
        let uses = "&a;".repeat(200);
        let text =
            format!("<!DOCTYPE c [<!ENTITY a '{long}'>]><configuration>{uses}</configuration>");
        assert!(Site::parse(&text).err().unwrap().to_string().contains("entities"));
        let site = Site { values: [("a".into(), long)].into(), ..Site::default() };
        assert!(site.expand(&"${a}".repeat(11)).unwrap_err().to_string().contains("1 MiB"));
    }
}
