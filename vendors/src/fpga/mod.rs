//! The vendors of real FPGAs.

mod aocl;
mod aws;
mod dfl;
mod image;
mod jtag;
mod manager;
mod sysfs;
#[cfg(test)]
mod testing;
mod tools;
mod xrt;

use crate::Kind;
use crate::kind::Detect;
use allocator_lib::host::Sysroot;

pub(crate) const KINDS: &[Kind] = &[
    Kind { name: aws::NAME, build: aws::build, detect: detect(aws::present) },
    Kind { name: xrt::NAME, build: xrt::build, detect: detect(xrt::present) },
    Kind { name: dfl::NAME, build: dfl::build, detect: detect(dfl::present) },
    Kind { name: aocl::NAME, build: aocl::build, detect: detect(aocl::present) },
    Kind { name: manager::NAME, build: manager::build, detect: detect(manager::present) },
    // The chips of JTAG probes are also in many things that aren't FPGAs.
    Kind { name: jtag::NAME, build: jtag::build, detect: None },
];

const fn detect(present: fn(&Sysroot) -> bool) -> Option<Detect> {
    Some(Detect::new("fpga", present))
}
