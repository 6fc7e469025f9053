//! Installs devlease on private hosts, in each way, and uses it there.
//!
//! `scripts/test-package` makes the packages, and runs these tests.
//!
//! The .rpm is installed by Debian's builds of `rpm` and `dnf`. Outside `releases` and `upgrade`, an
//! upgrade is the same version installed again. systemd checks the units and plans a boot with them, and
//! `make test-vm` boots them. Only bash's completions are tried. CI packs unoptimised programs, since
//! three optimised builds take too long.

mod arm64;
mod contents;
mod life;
mod machine;
mod recipes;
mod releases;
mod setup;
mod tutorial;
mod upgrade;
