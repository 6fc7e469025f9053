//! The vendors of GPUs.

mod amd;
pub(crate) mod by_nodes;
mod numbering;
pub(crate) mod nvidia;

use crate::Kind;
use crate::kind::Detect;
use crate::sysroot::{drm_nodes, node_edit};

pub(crate) const KINDS: &[Kind] = &[
    Kind {
        name: "nvidia",
        build: nvidia::build,
        detect: Some(Detect::new("gpu", nvidia::present)),
    },
    Kind {
        name: "jetson",
        build: nvidia::jetson::build,
        detect: Some(Detect::new("gpu", nvidia::jetson::present)),
    },
    Kind {
        name: "wsl",
        build: nvidia::wsl::build,
        detect: Some(Detect::new("gpu", nvidia::wsl::present)),
    },
    Kind {
        name: nvidia::imex::KIND,
        build: nvidia::imex::build,
        detect: Some(Detect::new(nvidia::imex::KIND, nvidia::imex::present)),
    },
    Kind { name: "amd", build: amd::build, detect: Some(Detect::new("gpu", amd::present)) },
];

/// The value on the line of `text` that is `key`, then `separator`, then the value.
fn field<'a>(text: &'a str, key: &str, separator: char) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(separator));
    pairs.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
}
