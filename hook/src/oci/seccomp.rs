//! Keeps a spec's seccomp profile as text. It is most of an engine's spec, and none of our concern.
//! The `seccomp` section of the start's benchmark shows what that saves.

use anyhow::Result;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::spec::Spec;

/// Parses a spec with `null` in its profile's place, and returns the profile beside it.
pub(super) fn split(bytes: &[u8]) -> Result<(Spec, Option<Box<RawValue>>)> {
    #[derive(Deserialize)]
    struct Outline<'a> {
        #[serde(borrow)]
        linux: Linux<'a>,
    }
    #[derive(Deserialize)]
    struct Linux<'a> {
        #[serde(borrow)]
        seccomp: &'a RawValue,
    }
    let without_profile = |Outline { linux: Linux { seccomp } }| {
        let start = seccomp.get().as_ptr().addr() - bytes.as_ptr().addr();
        let rest = [&bytes[..start], b"null", &bytes[start + seccomp.get().len()..]].concat();
        let spec = Spec::parse(&rest).ok().filter(|spec| spec.0["linux"].is_object())?;
        Some((spec, Some(seccomp.to_owned())))
    };
    match serde_json::from_slice(bytes).ok().and_then(without_profile) {
        Some(parts) => Ok(parts),
        None => Ok((Spec::parse(bytes)?, None)),
    }
}

/// The spec with its profile back in place, for writing.
pub(super) fn join<'a>(spec: &'a Spec, profile: Option<&'a RawValue>) -> impl Serialize + 'a {
    Joined { json: &spec.0, way: &["linux", "seccomp"], profile }
}

struct Joined<'a> {
    json: &'a Value,
    /// The keys that lead from `json` to the profile, if it lies there.
    way: &'a [&'a str],
    profile: Option<&'a RawValue>,
}

impl Serialize for Joined<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.profile, self.way, self.json) {
            (Some(profile), [], _) => profile.serialize(serializer),
            (Some(_), [next, way @ ..], Value::Object(object)) => {
                serializer.collect_map(object.iter().map(|(key, json)| {
                    (key, Joined { json, way, profile: self.profile.filter(|_| key == next) })
                }))
            }
            _ => self.json.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_comes_back_as_it_was_with_a_profile_or_without() {
        for (text, has_profile) in [
            (
                r#"{"a":{"seccomp":1},"linux":{"b":2,"seccomp":{"n": ["é"]},"c":3},"seccomp":4}"#,
                true,
            ),
            (r#"{"linux":{"seccomp":null}}"#, true),
            (r#"{"linux":{}}"#, false),
            (r#"{"linux":[1]}"#, false),
        ] {
            let (spec, profile) = split(text.as_bytes()).unwrap();
            assert_eq!(profile.is_some(), has_profile, "{text}");
            assert_eq!(serde_json::to_string(&join(&spec, profile.as_deref())).unwrap(), text);
        }
    }

    #[test]
    fn fuzz_spec() {
        let seed = r#"{"process":{"env":["DEVLEASE_REQUEST=gpu"]},"linux":{"seccomp":{"a":[1]}},"hooks":{"poststop":[{"path":"/devlease-hook","args":["x","--request=a"],"env":["DEVLEASE_CHANGE_0={\"at\":\"/process/env\",\"item\":true,\"old\":\"A=1\",\"index\":0}"]}]}}"#;
        devlease_fuzz::seeds([seed]).and_corpus(&["bundles"]).bytes(|bytes| {
            let Ok((mut spec, profile)) = split(bytes) else { return false };
            let written = serde_json::to_vec(&join(&spec, profile.as_deref())).unwrap();
            if let Ok(whole) = Spec::parse(bytes) {
                assert_eq!(Spec::parse(&written).unwrap().0, whole.0);
            }
            let was_edited = crate::oci::is_edited(&spec);
            crate::oci::revert(&mut spec);
            was_edited & crate::oci::request::is_made(&spec)
        });
    }
}
