//! IP: the designs that FPGAs are programmed with.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::names::IpId;

/// One build of an IP. A name may have one for each board.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ip {
    /// The name that requests use.
    pub id: IpId,
    /// The file. It is empty for an IP that the vendor fetches by name.
    pub path: PathBuf,
    /// The file's SHA-256, in lower-case hexadecimal. Builds with equal hashes are the same.
    pub sha256: String,
    /// The digest of the OCI artifact that the file is part of, as `sha256:HEX`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The file's suffix in lower case, such as `xclbin`.
    pub format: String,
    /// The board, shell or part that its header names.
    pub board: Option<String>,
    /// What hardware that holds it reports, such as an xclbin's UUID.
    pub identity: Option<String>,
    /// What else its header says.
    pub details: BTreeMap<String, String>,
    /// Whether its file is yet to be downloaded, so that its header is unknown. Only
    /// a catalogue's `preview` returns such a build.
    #[serde(skip)]
    pub needs_download: bool,
    /// Whether a holder has brought it, so that it is not the operator's and no other user may get it.
    #[serde(skip)]
    pub is_own: bool,
}

impl Ip {
    /// A file of which only the suffix and the hash are known.
    pub fn new(id: IpId, path: PathBuf, sha256: String) -> Self {
        let format = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Self {
            id,
            path,
            sha256,
            digest: None,
            format,
            board: None,
            identity: None,
            details: BTreeMap::new(),
            needs_download: false,
            is_own: false,
        }
    }
}

/// What a card holds, as far as it is known.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LoadedIp {
    /// See [`Ip::id`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<IpId>,
    /// See [`Ip::sha256`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// See [`Ip::identity`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
}

impl LoadedIp {
    /// What hardware knows only by its own identifier.
    pub fn with_identity(identity: impl Into<String>) -> Self {
        Self { identity: Some(identity.into()), ..Self::default() }
    }

    /// Whether this is `ip`, judged by the most exact thing that is known: hash, identity or name.
    pub fn is(&self, ip: &Ip) -> bool {
        self.is_build(&ip.into())
    }

    pub(crate) fn is_build(&self, build: &Self) -> bool {
        match (&self.sha256, &build.sha256, &self.identity) {
            (Some(ours), Some(theirs), _) => ours.eq_ignore_ascii_case(theirs),
            (_, _, Some(_)) => self.identity == build.identity,
            _ => self.id.is_some() && self.id == build.id,
        }
    }

    /// Whether this is another file that hardware can't tell from `build`: a rebuilt one can keep
    /// its identity and its name, and then only the hash tells.
    pub(crate) fn looks_like(&self, build: &Self) -> bool {
        let is_alike = match &build.identity {
            Some(_) => self.identity == build.identity,
            None => self.id == build.id,
        };
        is_alike && !self.is_build(build)
    }

    /// Whether hardware that reports this can't hold `remembered`.
    pub(crate) fn contradicts(&self, remembered: &Self) -> bool {
        let differs = |ours: &Option<String>, theirs| ours.is_some() && ours != theirs;
        differs(&self.identity, &remembered.identity) || differs(&self.sha256, &remembered.sha256)
    }
}

impl From<&Ip> for LoadedIp {
    fn from(ip: &Ip) -> Self {
        Self {
            id: Some(ip.id.clone()),
            sha256: Some(ip.sha256.clone()),
            identity: ip.identity.clone(),
        }
    }
}
