//! The FPGA vendors, against made-up sysfs trees, with their makers' tools or stand-ins for them.

mod aocl;
mod aws;
mod boards;
mod chip;
mod clearing;
mod designs;
mod dfl;
mod driver;
mod guide;
mod jtag;
mod lab;
mod loader;
mod machine;
mod manager;
mod opae;
mod power;
mod synthesis;
mod users;
mod xrt;
mod xrt_smi;
