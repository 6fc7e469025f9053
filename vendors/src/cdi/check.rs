//! The rules of CDI that its types and its JSON schema don't express.

use std::collections::{BTreeMap, BTreeSet};

use allocator_lib::{Hook, Permissions};
use anyhow::{Context, Result, bail, ensure};

use super::{ContainerEdits, Spec};

/// Every version has one digit in each place, so they compare as text.
const VERSIONS: [&str; 8] =
    ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0"];

impl Spec {
    /// Refuses what an engine would refuse to load.
    pub fn validate(&self) -> Result<()> {
        self.check_version()?;
        check_kind(&self.kind)?;
        check_annotations(&self.annotations)?;
        self.container_edits.check()?;
        ensure!(!self.devices.is_empty(), "it has no devices");
        let mut names = BTreeSet::new();
        for device in &self.devices {
            let (name, edits) = (&device.name, &device.container_edits);
            ensure!(
                is_name(name, "_-.:"),
                "{name:?} is not a device name: use letters and digits, with _ - . : between them"
            );
            ensure!(names.insert(name), "it has two devices named {name}");
            ensure!(*edits != ContainerEdits::default(), "device {name} has no edits");
            check_annotations(&device.annotations)
                .and_then(|()| edits.check())
                .with_context(|| format!("in device {name}"))?;
        }
        Ok(())
    }

    fn check_version(&self) -> Result<()> {
        let version = self.cdi_version.trim_start_matches('v');
        ensure!(
            VERSIONS.contains(&version),
            "cdiVersion {version:?} is not one of {}",
            VERSIONS.join(", ")
        );
        let (oldest, feature) = self.oldest_version();
        ensure!(version >= oldest, "{feature} needs cdiVersion {oldest}, and it says {version}");
        let mut rdt = self.all_edits().filter_map(|edits| edits.intel_rdt.as_ref());
        ensure!(
            version < "1.1.0" || !rdt.any(|r| r.enable_cmt.or(r.enable_mbm).is_some()),
            "CDI 1.1.0 has enableMonitoring in place of enableCMT and enableMBM"
        );
        Ok(())
    }

    /// The oldest version that has all that the spec uses, and the feature that decides it.
    pub(super) fn oldest_version(&self) -> (&'static str, &'static str) {
        let edits = || self.all_edits();
        let rdt = || edits().filter_map(|edits| edits.intel_rdt.as_ref());
        let annotated = self.devices.iter().any(|device| !device.annotations.is_empty());
        let dotted = self.kind.split_once('/').is_some_and(|(_, class)| class.contains('.'));
        let numbered = self.devices.iter().any(|d| d.name.starts_with(char::is_numeric));
        let moved = edits().flat_map(|e| &e.device_nodes).any(|node| node.host_path.is_some());
        let features = [
            ("1.1.0", "netDevices", edits().any(|e| !e.net_devices.is_empty())),
            ("1.1.0", "schemata", rdt().any(|r| r.schemata.is_some())),
            ("1.1.0", "enableMonitoring", rdt().any(|r| r.enable_monitoring.is_some())),
            ("0.7.0", "intelRdt", rdt().next().is_some()),
            ("0.7.0", "additionalGids", edits().any(|e| !e.additional_gids.is_empty())),
            ("0.6.0", "an annotation", annotated || !self.annotations.is_empty()),
            ("0.6.0", "a dot in the class", dotted),
            ("0.5.0", "a device name that starts with a digit", numbered),
            ("0.5.0", "a node's hostPath", moved),
            ("0.4.0", "a mount's type", edits().flat_map(|e| &e.mounts).any(|m| m.kind.is_some())),
        ];
        let newest = features.into_iter().find(|(_, _, used)| *used);
        newest.map_or((VERSIONS[0], "any spec"), |(version, feature, _)| (version, feature))
    }

    fn all_edits(&self) -> impl Iterator<Item = &ContainerEdits> {
        self.devices.iter().map(|device| &device.container_edits).chain([&self.container_edits])
    }
}

impl ContainerEdits {
    fn check(&self) -> Result<()> {
        for variable in &self.env {
            ensure!(variable.find('=') > Some(0), "the variable {variable:?} is not NAME=value");
        }
        for node in &self.device_nodes {
            let (path, kind) = (&node.path, node.kind.as_deref().unwrap_or_default());
            ensure!(!path.as_os_str().is_empty(), "a node has no path");
            ensure!(
                ["", "b", "c", "u", "p"].contains(&kind),
                "the node {path:?} has the type {kind:?}: use b, c, u or p"
            );
            if let Some(Err(problem)) = node.permissions.clone().map(Permissions::try_from) {
                bail!("in the node {path:?}, {problem}");
            }
        }
        self.hooks.iter().try_for_each(Hook::validate)?;
        let mut paths = self.mounts.iter().flat_map(|m| [&m.host_path, &m.container_path]);
        ensure!(paths.all(|path| !path.as_os_str().is_empty()), "a mount has an empty path");
        Ok(())
    }
}

pub(super) fn check_kind(kind: &str) -> Result<()> {
    let valid = |part: &str| is_name(part, "_-.") && part.starts_with(char::is_alphabetic);
    ensure!(
        kind.split_once('/').is_some_and(|(vendor, class)| valid(vendor) && valid(class)),
        "{kind:?} is not a CDI kind: write vendor/class, such as nvidia.com/gpu"
    );
    Ok(())
}

/// Keys follow Kubernetes' rule: a name, perhaps after a domain and a slash.
fn check_annotations(annotations: &BTreeMap<String, String>) -> Result<()> {
    for key in annotations.keys() {
        let (domain, name) = key.split_once('/').map_or((None, &**key), |(d, n)| (Some(d), n));
        let is_domain = |text: &str| text.len() <= 253 && text.split('.').all(|l| is_name(l, "-"));
        ensure!(
            domain.is_none_or(is_domain) && name.len() <= 63 && is_name(name, "_-."),
            "{key:?} is not an annotation key: write name or domain/name"
        );
    }
    Ok(())
}

fn is_name(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || inner.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_cdi_spec() {
        let seed = "cdiVersion: 0.6.0\nkind: a.example/b\nannotations: {a.b/c: d}\ndevices:\n- name: d0\n  containerEdits:\n    env: [A=1]\n    deviceNodes: [{path: /dev/a, type: c, permissions: rw}]\n";
        devlease_fuzz::seeds([seed])
            .and_corpus(&["cdi/good", "cdi/bad"])
            .text(|text| Spec::parse(text).is_ok());
    }
}
