//! `NVIDIA_REQUIRE_*`: what an image needs of the driver and of each card.
//!
//! The rules are those of src/cli/dsl.c in NVIDIA/libnvidia-container. Every variable must hold.
//! In one, spaces part alternatives, and commas the conditions of each.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use anyhow::{Context, Result, bail, ensure};

use super::Variables;
use super::version::Version;
use crate::gpu::nvidia::properties::Properties;

const PREFIX: &str = "NVIDIA_REQUIRE_";
const SWITCH: &str = "NVIDIA_DISABLE_REQUIRE";
const LEGACY: &str = "CUDA_VERSION";

/// CUDA's own images have about 4 KiB.
const MAX_BYTES: usize = 64 << 10;

const OPERATORS: [(&str, &[Ordering]); 6] = [
    ("!=", &[Less, Greater]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("=", &[Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
];

/// Whether a container may require anything.
pub(in crate::gpu::nvidia) fn has_requirements(variables: &Variables<'_>) -> bool {
    variables.keys().any(|name| name.starts_with(PREFIX) || *name == LEGACY)
}

/// Refuses a container that needs what `card` doesn't have. What isn't known of it passes.
pub(super) fn check(variables: &Variables<'_>, card: &Properties) -> Result<()> {
    let is_on = |text: &&str| matches!(&*text.trim().to_ascii_lowercase(), "1" | "t" | "true");
    if variables.get(SWITCH).is_some_and(is_on) {
        return Ok(());
    }
    // Jetson's images name files to mount in these.
    let is_rule =
        |name: &str| name.strip_prefix(PREFIX).is_some_and(|it| !it.starts_with("JETPACK"));
    let stated =
        variables.iter().filter(|(name, _)| is_rule(name)).map(|(name, text)| (*name, *text));
    let legacy = legacy_version(variables).map(|version| format!("cuda>={version}"));
    for (name, text) in stated.chain(legacy.as_deref().map(|text| (LEGACY, text))) {
        let is_met = holds(text, card).with_context(|| {
            format!("cannot read the container's {name}: mend it, or set {SWITCH}=1")
        })?;
        let mut alternatives = text.split_whitespace();
        let first = alternatives.next().unwrap_or_default();
        let others = alternatives.next().map_or("", |_| " or an older driver that it lists");
        let others = if first.starts_with("cuda") { others } else { "" };
        ensure!(
            is_met,
            "the container needs {first:.200}{others} ({name}), and this host has {card}.\n\
             Use a newer driver, another card or an older image. {SWITCH}=1 starts it all the same."
        );
    }
    Ok(())
}

/// The CUDA version of an image from before `NVIDIA_REQUIRE_CUDA`, without its third number.
pub(super) fn legacy_version(variables: &Variables<'_>) -> Option<String> {
    let get = |name| variables.get(name).map(|text| text.trim()).filter(|text| !text.is_empty());
    let version = get(LEGACY).filter(|_| get("NVIDIA_REQUIRE_CUDA").is_none())?;
    let version = Vec::from_iter(version.split('.').take(2)).join(".");
    // Other images use the name for their own ends, as in `cu121` or `121`.
    (version.contains('.') && Version::parse(&version).is_some()).then_some(version)
}

fn holds(text: &str, card: &Properties) -> Result<bool> {
    ensure!(text.len() <= MAX_BYTES, "it is longer than the limit of 64 KiB");
    'alternatives: for alternative in text.split_whitespace() {
        for condition in alternative.split(',').filter(|condition| !condition.is_empty()) {
            if !is_true(condition, card).with_context(|| format!("in \"{condition:.80}\""))? {
                continue 'alternatives;
            }
        }
        return Ok(true);
    }
    Ok(text.trim().is_empty())
}

fn is_true(condition: &str, card: &Properties) -> Result<bool> {
    const FORM: &str = "write a condition such as cuda>=12.4";
    let (name, rest) = condition.split_at(condition.find(['<', '>', '=', '!']).context(FORM)?);
    let split =
        |(sign, orders): &(&str, &'static [Ordering])| Some((*orders, rest.strip_prefix(sign)?));
    let (orders, wanted) = OPERATORS.iter().find_map(split).context(FORM)?;
    let known = match name.to_ascii_lowercase().as_str() {
        "cuda" => &card.cuda,
        "driver" => &card.driver,
        "arch" => &card.arch,
        "brand" => {
            ensure!(orders.contains(&Less) == orders.contains(&Greater), "a brand takes = or !=");
            let order = |brand: &String| brand.cmp(&wanted.to_ascii_lowercase());
            return Ok(card.brand.as_ref().is_none_or(|brand| orders.contains(&order(brand))));
        }
        _ => bail!("only cuda, driver, arch and brand can be required"),
    };
    let wanted = Version::parse(wanted).context("a version is numbers with dots between them")?;
    let known = known.as_deref().and_then(Version::parse);
    Ok(known.is_none_or(|known| orders.contains(&known.cmp(&wanted))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_requirements() {
        let known = |text: &str| Some(text.to_owned());
        let card = Properties {
            driver: known("570.86.15"),
            cuda: known("12.8"),
            arch: None,
            brand: known("tesla"),
        };
        devlease_fuzz::texts(
            ["cuda>=13 brand=tesla,driver>=535,driver<571,arch!=7.0", "12.4.1"],
            |[rule, version]| {
                check(&[("NVIDIA_REQUIRE_X", rule), (LEGACY, version)].into(), &card).is_ok()
            },
        );
    }
}
