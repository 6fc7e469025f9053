//! `NVIDIA_DRIVER_CAPABILITIES`: which parts of the driver a container gets.

use std::str::FromStr;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Deserializer, Serialize};

pub(super) const VARIABLE: &str = "NVIDIA_DRIVER_CAPABILITIES";

/// A set of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(in crate::gpu) struct Capabilities(u8);

/// In the order of their bits.
const NAMES: [&str; 7] = ["compute", "utility", "video", "graphics", "display", "ngx", "compat32"];

/// What each library serves, by its name between `lib` or `libnvidia-` and the next dot or dash.
const LIBRARIES: [(Capabilities, &str); 7] = [
    (Capabilities::UTILITY, "ml cfg nscq"),
    (
        Capabilities::COMPUTE,
        "cuda cudadebugger opencl ptxjitcompiler fatbinaryloader compiler pkcs11 nvvm nvvm70 tileiras",
    ),
    (Capabilities::COMPUTE.with(Capabilities::GRAPHICS), "allocator gpucomp"),
    (Capabilities::VIDEO, "vdpau_nvidia encode opticalflow nvcuvid"),
    (
        Capabilities::GRAPHICS,
        "egl eglcore glcore glsi glvkspirv tls fbc ifr rtcore cbl vulkan vksc present nvoptix \
         GL EGL GLESv1_CM GLESv2 GLX_nvidia EGL_nvidia GLESv1_CM_nvidia GLESv2_nvidia",
    ),
    (Capabilities::DISPLAY, "gtk2 gtk3 wayland wfb"),
    (Capabilities::NGX, "ngx"),
];

impl Capabilities {
    pub(in crate::gpu) const COMPUTE: Self = Self(1);
    pub(in crate::gpu) const UTILITY: Self = Self(1 << 1);
    const VIDEO: Self = Self(1 << 2);
    pub(in crate::gpu) const GRAPHICS: Self = Self(1 << 3);
    const DISPLAY: Self = Self(1 << 4);
    const NGX: Self = Self(1 << 5);
    pub(super) const COMPAT32: Self = Self(1 << 6);
    /// All but `compat32`, which only doubles the others.
    pub(in crate::gpu) const ANY: Self = Self(Self::COMPAT32.0 - 1);
    const ALL: Self = Self::ANY.with(Self::COMPAT32);

    pub(super) const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(super) fn has_any(self, of: Self) -> bool {
        self.0 & of.0 != 0
    }

    /// A container that doesn't know the variable gets the whole driver, as from the toolkit's CDI spec.
    pub(super) fn asked_by(value: Option<&str>, is_legacy_image: bool) -> Result<Self> {
        match value.map(str::trim) {
            None if is_legacy_image => Ok(Self::ALL),
            None => Ok(Self::ANY),
            Some("") => Ok(Self::COMPUTE.with(Self::UTILITY)),
            Some(text) => {
                text.parse().map_err(|why| anyhow!("cannot use the container's {VARIABLE}: {why}"))
            }
        }
    }

    /// Reads a pool's key, which is written as the variable is.
    pub(in crate::gpu) fn from_key<'de, D: Deserializer<'de>>(key: D) -> Result<Self, D::Error> {
        String::deserialize(key)?.parse().map_err(serde::de::Error::custom)
    }

    /// Those that need a library. One that is new to us may be needed by any other.
    pub(in crate::gpu) fn of_library(file_name: &str) -> Self {
        let name = file_name.trim_start_matches("lib").trim_start_matches("nvidia-");
        let name = name.split(['.', '-']).next().unwrap_or_default();
        let known = LIBRARIES.iter().find(|(_, names)| names.split(' ').any(|it| it == name));
        known.map_or(Self::ANY, |(capabilities, _)| *capabilities)
    }
}

impl FromStr for Capabilities {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut set = Self::default();
        for word in text.split(',').map(|word| word.trim().to_ascii_lowercase()) {
            set = set.with(match word.as_str() {
                "" | "none" => continue,
                "all" => Self::ALL,
                "video" => Self::VIDEO.with(Self::COMPUTE),
                "display" => Self::DISPLAY.with(Self::GRAPHICS),
                word => match NAMES.iter().position(|name| *name == word) {
                    Some(bit) => Self(1 << bit),
                    None => {
                        let names = NAMES.join(", ");
                        return Err(format!(
                            "{word:?} is not a capability: use all, none, or some of {names}"
                        ));
                    }
                },
            });
        }
        Ok(set)
    }
}
