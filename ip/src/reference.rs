//! The name of an artifact in an OCI registry: `HOST/REPOSITORY[:TAG][@DIGEST]`.
//!
//! The grammar is that of the distribution spec, "Pulling manifests".

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// An artifact. Each part is safe in a URL, and the tag and the digest also as a file's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reference {
    /// Whether it was written with `https://` or with `http://`, if with either.
    pub is_https: Option<bool>,
    /// The registry, with any port.
    pub host: String,
    /// The path there.
    pub repository: String,
    tag: Option<String>,
    digest: Option<String>,
}

impl Reference {
    /// What the registry is asked for: the digest, or else the tag.
    pub fn target(&self) -> &str {
        self.digest.as_deref().or(self.tag.as_deref()).unwrap_or("latest")
    }

    pub(crate) fn digest(&self) -> Option<&str> {
        self.digest.as_deref()
    }

    /// Another tag of the same repository.
    pub(crate) fn with_tag(&self, tag: &str) -> Result<Self> {
        Ok(Self { tag: Some(checked_tag(tag)?), digest: None, ..self.clone() })
    }

    /// What has this hash in the same repository.
    pub(crate) fn with_hash(&self, sha256: &str) -> Self {
        Self { tag: None, digest: Some(format!("sha256:{sha256}")), ..self.clone() }
    }
}

pub(crate) fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn checked_tag(tag: &str) -> Result<String> {
    ensure!(
        tag.len() <= 128 && is_word(tag, "._-"),
        "{tag:?} can't be a tag: use up to 128 letters, digits and . _ -"
    );
    Ok(tag.to_owned())
}

fn is_host(text: &str) -> bool {
    let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((name, port)) => (name, Some(port)),
        None => (text, None),
    };
    let is_name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => is_word(name, ".-_"),
    };
    is_name && port.is_none_or(|port| is_word(port, "") && port.parse::<u16>().is_ok())
}

/// Any other needs a scheme before it: for the engines, `fpga/vadd` is on Docker Hub.
fn is_plainly_host(host: &str) -> bool {
    host.contains(['.', ':']) || host == "localhost"
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("", text.trim()));
        let is_https = match scheme.to_lowercase().as_str() {
            "" | "oci" | "oras" | "docker" => None,
            "https" => Some(true),
            "http" => Some(false),
            _ => bail!("an artifact has no scheme, or http:// for a registry without TLS"),
        };
        let (host, path) = rest.split_once('/').unwrap_or_default();
        let host = host.to_lowercase();
        ensure!(!host.contains('@'), "an artifact has no password in it: use `docker login`");
        ensure!(
            is_host(&host) && (is_plainly_host(&host) || is_https.is_some()),
            "an artifact starts with its registry, as in registry.example/fpga/vadd:1.4"
        );

        let (path, digest) = path.split_once('@').map_or((path, None), |(a, b)| (a, Some(b)));
        let digest = digest.map(str::to_lowercase);
        ensure!(
            digest.as_ref().is_none_or(|it| it.strip_prefix("sha256:").is_some_and(is_sha256)),
            "a digest is @sha256: and 64 hexadecimal digits"
        );
        let (path, tag) = path.split_once(':').map_or((path, None), |(a, b)| (a, Some(b)));
        let mut repository = path.trim_end_matches('/').to_lowercase();
        ensure!(
            repository.len() <= 255 && repository.split('/').all(|part| is_word(part, "._-")),
            "{path:?} can't be a repository: use letters, digits and . _ -, with / between parts"
        );
        if host == "docker.io" && !repository.contains('/') {
            repository.insert_str(0, "library/");
        }
        Ok(Self { is_https, host, repository, tag: tag.map(checked_tag).transpose()?, digest })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.is_https {
            Some(false) => "http://",
            _ if is_plainly_host(&self.host) => "",
            _ => "https://",
        };
        let separator = if self.digest.is_some() { '@' } else { ':' };
        write!(f, "{scheme}{}/{}{separator}{}", self.host, self.repository, self.target())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_is_read_as_people_write_it() {
        let (upper, lower) = ("AB".repeat(32), "ab".repeat(32));
        for (text, clean) in [
            (" oci://Reg.Example/FPGA/vadd:V1 ", "reg.example/fpga/vadd:V1"),
            ("localhost/vadd/", "localhost/vadd:latest"),
            ("http://[::1]:5000/vadd:1.4", "http://[::1]:5000/vadd:1.4"),
            ("https://registry/vadd", "https://registry/vadd:latest"),
            ("docker.io/vadd", "docker.io/library/vadd:latest"),
            (&format!("r:443/a:1@sha256:{upper}"), &format!("r:443/a@sha256:{lower}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), clean);
        }
    }

    #[test]
    fn a_wrong_reference_is_refused_with_the_cause() {
        for (text, cause) in [
            ("fpga/vadd:1.4", "starts with its registry"),
            ("reg.example:http/vadd", "starts with its registry"),
            ("me:secret@reg.example/vadd", "docker login"),
            ("reg.example/a/../b", "can't be a repository"),
            ("reg.example/a:1/../b", "can't be a tag"),
            ("reg.example/a:", "can't be a tag"),
            ("reg.example/a@sha256:abc", "64 hexadecimal digits"),
            ("ftp://reg.example/a", "http://"),
        ] {
            let message = text.parse::<Reference>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{text}: {message}");
        }
    }

    #[test]
    fn fuzz_reference() {
        let pinned = format!("http://[::1]:5000/a/b@sha256:{}", "0f".repeat(32));
        devlease_fuzz::seeds(["oci://Docker.io/vadd:1.4", "https://reg.example/a", &pinned]).text(
            |text| {
                let Ok(reference) = text.parse::<Reference>() else { return false };
                let mut steps = reference.repository.split('/').chain([reference.target()]);
                assert!(
                    steps
                        .all(|step| !step.starts_with('.') && !step.contains(['/', '?', '#', '%']))
                );
                let written = reference.to_string();
                assert_eq!(written.parse::<Reference>().unwrap().to_string(), written);
                true
            },
        );
    }
}
