//! Names that are checked once, where they enter, and are safe in messages and lists from then on.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The words that are options in a request, and so can't name a pool.
pub(crate) const OPTIONS: [&str; 10] =
    ["id", "model", "memory", "optional", "ip", "shared", "topology", "wait", "numa", "user"];

/// The options that give way to a pool of their name, since hosts had pools before they had these.
pub(crate) const LATER_OPTIONS: [&str; 8] =
    ["for", "priority", "booking", "join", "signal", "observe", "mig", "board"];

/// A text that can't serve as the name it was meant to be.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a valid {what}: {rule}")]
pub struct NameError {
    text: String,
    what: &'static str,
    rule: &'static str,
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $normalise:expr, $valid:expr, $rule:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(mut text: String) -> Result<Self, NameError> {
                if text.trim().len() != text.len() {
                    text = text.trim().to_owned();
                }
                if (1..=200).contains(&text.len()) && $valid(text.as_str()) {
                    $normalise(text.as_mut_str());
                    return Ok(Self(text));
                }
                Err(NameError { text: text.chars().take(200).collect(), what: $what, rule: $rule })
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                text.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

fn is_word(text: &str, punctuation: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

name!(
    /// The name of a pool, such as `gpu` or `acme.com/npu`, in lower case.
    PoolName,
    "pool name",
    str::make_ascii_lowercase,
    |text: &str| is_word(text, "._-/") && !OPTIONS.iter().any(|o| o.eq_ignore_ascii_case(text)),
    "use up to 200 letters, digits and . _ - /, and no word that is a request option"
);

name!(
    /// The stable identity of a device within its pool. It may contain `/`.
    DeviceId,
    "device id",
    |_| (),
    |text: &str| text.chars().all(|c| c.is_ascii_graphic() && !",;".contains(c)),
    "use up to 200 printable ASCII characters, without spaces, commas or semicolons"
);

impl DeviceId {
    /// What people are shown: an id as long as a GPU's UUID gives way to the first alias.
    pub fn label<'a>(&'a self, aliases: &'a [String]) -> &'a str {
        aliases.first().filter(|_| self.as_str().len() > 20).map_or(self.as_str(), String::as_str)
    }
}

name!(
    /// The name of an FPGA design in lower case, and perhaps a version: `vadd` or `vadd:1.4`. A
    /// version keeps its case, as a registry's tags do. It is safe as a file name.
    IpId,
    "IP name",
    |text: &mut str| {
        let end = text.find(':').unwrap_or(text.len());
        text[..end].make_ascii_lowercase();
    },
    |text: &str| text.splitn(2, ':').all(|part| is_word(part, "._-+")),
    "use up to 200 letters, digits and . _ - +, starting with a letter or digit, and perhaps a \
     version as in vadd:1.4; it is not a path"
);

impl IpId {
    /// The name, less any version.
    pub fn name(&self) -> &str {
        self.0.split_once(':').map_or(&self.0, |(name, _)| name)
    }

    /// What follows the colon.
    pub fn version(&self) -> Option<&str> {
        Some(self.0.split_once(':')?.1)
    }
}

name!(
    /// The name of a volume. It is safe as a file name.
    VolumeName,
    "volume name",
    |_| (),
    |text| is_word(text, "._-"),
    "use up to 200 letters, digits and . _ -, starting with a letter or digit"
);

name!(
    /// The name of a booking, in lower case.
    BookingName,
    "booking name",
    str::make_ascii_lowercase,
    |text| is_word(text, "._-"),
    "use up to 200 letters, digits and . _ -, starting with a letter or digit"
);

name!(
    /// The random id that tells one lease from every other, also of the same owner.
    LeaseId,
    "lease id",
    str::make_ascii_lowercase,
    |text: &str| text.len() == 32 && text.bytes().all(|b| b.is_ascii_hexdigit()),
    "it has 32 hexadecimal digits"
);

impl PoolName {
    /// The name as one component of a path. No two pools give the same.
    pub fn file_name(&self) -> String {
        self.0.replace('/', "+")
    }
}

/// One device of one pool. It prints as `pool:id`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceRef {
    /// The device's pool.
    pub pool: PoolName,
    /// The device's id there.
    pub id: DeviceId,
}

impl fmt::Display for DeviceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.pool, self.id)
    }
}

/// FNV-1a, which is the same in every release.
pub(crate) fn short_hash(bytes: impl IntoIterator<Item = u8>) -> u32 {
    let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x100_0193);
    bytes.into_iter().fold(0x811c_9dc5, mix)
}

/// Whether `text` is an owner's `id` or `name`, or the start of an id that is a hash. Other ids must be
/// whole: `pid-12` is not `pid-123`.
pub fn answers_to(id: &str, name: Option<&str>, text: &str) -> bool {
    const SHORTEST_START: usize = 4;
    let text = text.trim();
    let is_hash = id.len() >= 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let start = id.get(..text.len()).filter(|start| is_hash && start.len() >= SHORTEST_START);
    [Some(id), name, start].into_iter().flatten().any(|it| it.eq_ignore_ascii_case(text))
}

/// The candidate that `word` may be a slip for: they differ in at most one letter of three, or one
/// contains the other.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let is_like = |other: &&str| {
        let within = |long: &str, short: &str| short.len() >= 3 && long.contains(short);
        let length = word.chars().count().max(other.chars().count());
        3 * strsim::damerau_levenshtein(&word, other) <= length
            || within(&word, other)
            || within(other, &word)
    };
    least_unlike(&word, candidates.into_iter().filter(is_like))
}

/// The candidate most like `word`, however little that is.
pub fn least_unlike<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored =
        candidates.into_iter().map(|c| (strsim::normalized_damerau_levenshtein(&word, c), c));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, c)| c)
}

/// Names for a message. Engines show a refusal in full, so a long list is cut short.
pub(crate) fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 16;
    let names: Vec<&str> = names.collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=MOST => names.join(", "),
        count => format!("{} and {} more", names[..MOST].join(", "), count - MOST),
    }
}

/// Someone else's text with its control characters escaped, so that it stays on one line and
/// can't drive a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_become_files_cannot_leave_their_folder() {
        for bad in ["", "..", "../x", "/etc/passwd", "a/b", ".hidden", "a\nb", "-rf"] {
            assert!(bad.parse::<IpId>().is_err(), "{bad:?}");
            assert!(bad.parse::<VolumeName>().is_err(), "{bad:?}");
        }
        assert_eq!("a/../b".parse::<PoolName>().unwrap().file_name(), "a+..+b");
    }

    #[test]
    fn option_words_are_not_pool_names() {
        assert!("Memory".parse::<PoolName>().is_err());
        assert_eq!(" Acme.com/NPU ".parse::<PoolName>().unwrap().as_str(), "acme.com/npu");
    }

    #[test]
    fn only_a_word_that_is_much_alike_is_suggested() {
        let guess = |word| nearest(word, ["gpu", "fpga"].into_iter().chain(OPTIONS));
        assert_eq!(["gup", "GPUs", "mem"].map(guess), ["gpu", "gpu", "memory"].map(Some));
        assert_eq!(["nope", "cam", "x"].map(guess), [None; 3]);
    }

    #[test]
    fn control_characters_are_shown_not_sent() {
        assert_eq!(printable("a\n\x1b[2Jé"), "a\\n\\u{1b}[2Jé");
    }

    #[test]
    fn fuzz_names() {
        fn is_stable<T: FromStr + ToString + PartialEq>(text: &str) -> bool {
            let name = text.parse::<T>().ok();
            name.inspect(|it| assert!(it.to_string().parse().is_ok_and(|again: T| again == *it)))
                .is_some()
        }
        devlease_fuzz::texts(["Yarn.io/gpu", "Vadd:V1.4", "0000:3b:00.0/1"], |[pool, ip, id]| {
            assert!(!printable(id).contains(char::is_control));
            answers_to(id, Some(pool), ip);
            crate::model::is_same_part(pool, ip);
            is_stable::<PoolName>(pool) & is_stable::<IpId>(ip) & is_stable::<DeviceId>(id)
        });
    }
}
