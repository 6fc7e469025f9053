//! The configuration's `[[ip]]` entries: IP that is downloaded.

use std::fmt;
use std::time::Duration;

use allocator_lib::IpId;
use anyhow::{Context, Result, bail, ensure};
use devlease_settings::{Absolute, Time};
use serde::Deserialize;

use super::reference::{Reference, is_sha256};
use super::transfer::{Route, Transfer};
use super::{folder, signature};

/// One build of an IP at a URL, or all its builds in a registry. It prints as where that is, less
/// any password or query.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Keys")]
pub struct Source {
    pub(super) keys: Keys,
    pub(super) place: Place,
}

#[derive(Debug, Clone)]
pub(super) enum Place {
    Url { url: String, sha256: String, format: String, signatures: Vec<String> },
    Artifact(Reference),
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    /// Required: what requests call it, such as `"vadd"` or `"vadd:1.4"`.
    name: IpId,
    /// An OCI artifact with a file for each board, such as `"registry.example/fpga/vadd:1.4"`, or
    /// with `@sha256:` and its digest. A registry without TLS has `http://` before it.
    artifact: Option<String>,
    /// How long the artifact's tags are used without asking the registry. Default: `"0s"`.
    pub(super) refresh: Option<Time>,
    /// The artifact's credential file, in Docker's format. Default: the engines' own.
    auth_file: Option<Absolute>,
    /// One file, in place of an artifact: `https://` or `http://`.
    url: Option<String>,
    /// Required with `url`: the file's hash.
    sha256: Option<String>,
    /// The file's suffix. Default: the URL's.
    format: Option<String>,
    /// The file's signature, for `ip_signers`. Default: the URL with `.sigstore.json` or `.sig`.
    signature_url: Option<String>,
    /// The limit on all attempts at a file together. Default: `"5m"`.
    #[serde(default = "default_timeout")]
    pub(super) timeout: Time,
    /// Further attempts after a passing failure. Default: `2`.
    #[serde(default = "default_retries")]
    pub(super) retries: u8,
    /// An HTTP or SOCKS proxy's URL. Proxy variables are ignored.
    proxy: Option<String>,
    /// Certificates to trust, besides the host's.
    ca_file: Option<Absolute>,
}

fn default_timeout() -> Time {
    Time(Duration::from_secs(5 * 60))
}

fn default_retries() -> u8 {
    2
}

impl TryFrom<Keys> for Source {
    type Error = anyhow::Error;

    fn try_from(keys: Keys) -> Result<Self> {
        ensure!(
            !keys.timeout.0.is_zero() && keys.timeout.0 <= Duration::from_secs(24 * 60 * 60),
            "timeout must be more than 0s and at most 24h"
        );
        let place = match (&keys.artifact, &keys.url) {
            (Some(artifact), None) => keys.in_registry(artifact)?,
            (None, Some(url)) => keys.at_url(url)?,
            _ => bail!("an [[ip]] entry has either an artifact, or a url and its sha256"),
        };
        Ok(Self { keys, place })
    }
}

impl Keys {
    fn in_registry(&self, artifact: &str) -> Result<Place> {
        ensure!(
            self.sha256.is_none() && self.format.is_none() && self.signature_url.is_none(),
            "sha256, format and signature_url go with a url. To pin an artifact, end it in \
             @sha256:DIGEST"
        );
        Ok(Place::Artifact(artifact.parse()?))
    }

    fn at_url(&self, url: &str) -> Result<Place> {
        ensure!(
            self.refresh.is_none() && self.auth_file.is_none(),
            "refresh and auth_file go with an artifact, and this entry has a url"
        );
        let url = web_address(url).context(
            "url must start with https:// or http://; local files belong in ip_dirs, and a \
             registry's in artifact",
        )?;
        let sha256 = self.sha256.as_deref().unwrap_or_default().trim().to_lowercase();
        let sha256 = sha256.trim_start_matches("sha256:").to_owned();
        ensure!(
            is_sha256(&sha256),
            "sha256 must be the 64 hexadecimal digits that sha256sum prints"
        );
        let format = match &self.format {
            Some(format) => format.trim().trim_start_matches('.').to_lowercase(),
            None => folder::split(parts(&url).2.rsplit('/').next().unwrap_or_default()).1,
        };
        ensure!(
            folder::is_format(&format),
            "url doesn't end in the file's suffix: add one, as in format = \"xclbin\""
        );
        let (path, query) = url.split_at(url.find(['?', '#']).unwrap_or(url.len()));
        let signatures = match &self.signature_url {
            Some(url) => {
                vec![
                    web_address(url)
                        .context("signature_url must start with https:// or http://")?,
                ]
            }
            None => signature::SUFFIXES.map(|suffix| format!("{path}{suffix}{query}")).into(),
        };
        Ok(Place::Url { url, sha256, format, signatures })
    }
}

fn web_address(text: &str) -> Option<String> {
    let is_scheme = |known: &&str| known.eq_ignore_ascii_case(parts(text.trim()).0);
    ["http", "https"].iter().any(is_scheme).then(|| text.trim().to_owned())
}

/// A URL's scheme, host and path: all of it that is no secret.
fn parts(url: &str) -> (&str, &str, &str) {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    (scheme, authority.rsplit('@').next().unwrap_or_default(), path)
}

impl Source {
    /// The name that requests use.
    pub fn name(&self) -> &IpId {
        &self.keys.name
    }

    pub(super) fn artifact(&self) -> Option<&Reference> {
        if let Place::Artifact(reference) = &self.place { Some(reference) } else { None }
    }

    /// Whether its repository's tags are versions of its IP. Not so if it is pinned to a digest.
    pub(super) fn has_versions(&self) -> bool {
        self.name().version().is_none() && self.artifact().is_some_and(|it| it.digest().is_none())
    }

    /// The entry for `id`, which is a version of this one: only the tag differs.
    pub(super) fn at_version(&self, id: &IpId) -> Result<Self> {
        let (reference, version) =
            self.artifact().zip(id.version()).context("it has no version")?;
        let keys = Keys { name: id.clone(), ..self.keys.clone() };
        Ok(Self { keys, place: Place::Artifact(reference.with_tag(version)?) })
    }

    pub(super) fn route(&self) -> Route {
        let path = |path: &Option<Absolute>| path.as_ref().map(|path| path.0.clone());
        let Keys { proxy, ca_file, auth_file, .. } = &self.keys;
        Route { proxy: proxy.clone(), ca_file: path(ca_file), auth_file: path(auth_file) }
    }

    /// Its time limit starts now.
    pub(super) fn transfer(&self) -> Transfer {
        Transfer::new(self.route(), self.keys.timeout.0, self.keys.retries)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Artifact(reference) => reference.fmt(f),
            Place::Url { url, .. } => {
                let (scheme, host, path) = parts(url);
                write!(f, "{scheme}://{host}{path}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_ip_url() {
        devlease_fuzz::seeds(["https://ann:secret@files.example/a/vadd.bit.bin?key=1#top"]).text(
            |url| {
                let keys =
                    serde_json::json!({ "name": "vadd", "url": url, "sha256": "0f".repeat(32) });
                let Ok(source) = Source::deserialize(keys) else { return false };
                let shown = source.to_string();
                assert!(
                    !shown.contains('?') && !shown.split('/').nth(2).unwrap().contains('@'),
                    "{shown}"
                );
                true
            },
        );
    }
}
