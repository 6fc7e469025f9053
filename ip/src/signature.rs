//! Checks the signatures that `cosign sign-blob --key` makes: ECDSA on P-256, of a file's SHA-256.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use p256::ecdsa::signature::hazmat::PrehashVerifier;
use p256::ecdsa::{self, VerifyingKey};
use p256::pkcs8::DecodePublicKey;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a signature's name has after that of its file. Either may hold any of the forms.
pub(crate) const SUFFIXES: [&str; 2] = [".sigstore.json", ".sig"];

/// The longest signature, in bytes. A bundle with its log entry has about a tenth of that.
pub(crate) const MAX_SIZE: u64 = 64 << 10;

/// A signature without what its file had around it, and so short enough for a message.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature(String);

impl Signature {
    /// What is in no known form is kept as an empty one, for the refusal to tell.
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(parse(bytes).map(|it| BASE64_STANDARD.encode(it.to_der())).unwrap_or_default())
    }
}

/// Where the signatures of the file at `path` would be.
pub(crate) fn paths(path: &Path) -> [PathBuf; 2] {
    SUFFIXES.map(|suffix| {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        name.into()
    })
}

/// The signatures that lie beside the file at `path`.
pub(crate) fn beside(path: &Path) -> Vec<Signature> {
    let open = |path| File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path);
    let files = paths(path).into_iter().filter(|path| path.is_file());
    files.filter_map(|path| read(open(path).ok()?)).collect()
}

pub(crate) fn read(file: File) -> Option<Signature> {
    let mut bytes = Vec::new();
    file.take(MAX_SIZE).read_to_end(&mut bytes).ok().map(|_| Signature::new(&bytes))
}

/// The files of `ip_signers`. They are read at each check, so a start without IP never opens them.
#[derive(Debug, Clone, Default)]
pub(crate) struct Signers(pub(crate) Vec<PathBuf>);

impl Signers {
    pub(crate) fn are_set(&self) -> bool {
        !self.0.is_empty()
    }

    /// If there are signers, refuses the file with this hash unless one has made one of `signatures`.
    pub(crate) fn check(&self, sha256: &str, signatures: &[Signature]) -> Result<()> {
        if !self.are_set() {
            return Ok(());
        }
        let keys = self.keys()?;
        ensure!(
            !signatures.is_empty(),
            "it has no signature, and this host loads only signed IP (ip_signers). Sign it with \
             `cosign sign-blob --key KEY --bundle FILE.sigstore.json FILE`"
        );
        let signatures: Vec<_> =
            signatures.iter().filter_map(|it| parse(it.0.as_bytes())).collect();
        ensure!(
            !signatures.is_empty(),
            "its signature is not one that `cosign sign-blob --key` makes with an ECDSA P-256 key"
        );
        let hash = hex::decode(sha256)?;
        let has_signed =
            |key: &VerifyingKey| signatures.iter().any(|it| key.verify_prehash(&hash, it).is_ok());
        ensure!(
            keys.iter().any(has_signed),
            "its signature is by no key in ip_signers, or the file has changed since: sign it again"
        );
        Ok(())
    }

    fn keys(&self) -> Result<Vec<VerifyingKey>> {
        let of = |path: &PathBuf| {
            keys_in(path).with_context(|| format!("cannot use {} of ip_signers", path.display()))
        };
        Ok(self.0.iter().map(of).collect::<Result<Vec<_>>>()?.concat())
    }
}

fn keys_in(path: &Path) -> Result<Vec<VerifyingKey>> {
    const WANTED: &str = "it must be an ECDSA P-256 public key in PEM, such as cosign.pub";
    let text = fs::read_to_string(path)?;
    let key = |block: &str| {
        let der = decode(block.split_once("-----END")?.0)?;
        VerifyingKey::from_public_key_der(&der).ok()
    };
    let keys: Option<Vec<_>> = text.split("-----BEGIN PUBLIC KEY-----").skip(1).map(key).collect();
    keys.filter(|keys| !keys.is_empty()).context(WANTED)
}

/// A Sigstore bundle, cosign's older bundle, or the bare signature in base64 or as it is.
fn parse(bytes: &[u8]) -> Option<ecdsa::Signature> {
    let encoded = || {
        let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}');
        let Ok(bundle) = serde_json::from_str::<Value>(text) else { return decode(text) };
        let field = bundle.pointer("/messageSignature/signature").or(bundle.get("base64Signature"));
        decode(field?.as_str()?)
    };
    ecdsa::Signature::from_der(encoded().as_deref().unwrap_or(bytes)).ok()
}

fn decode(base64: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(base64.split_whitespace().collect::<String>()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_signature() {
        let bundle = r#"{"messageSignature":{"signature":"MAYCAQECAQE="}}"#;
        devlease_fuzz::seeds([bundle, "MAYCAQECAQE=\n", "0\x06\x02\x01\x01\x02\x01\x01"]).bytes(
            |bytes| {
                let signature = parse(bytes);
                assert_eq!(parse(Signature::new(bytes).0.as_bytes()), signature);
                signature.is_some()
            },
        );
    }
}
