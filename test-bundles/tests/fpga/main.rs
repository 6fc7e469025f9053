//! The FPGA vendors, against made-up sysfs trees and stand-ins for the vendors' tools.

mod aocl;
mod aws;
mod boards;
mod chip;
mod clearing;
mod designs;
mod dfl;
mod jtag;
mod lab;
mod loader;
mod machine;
mod manager;
mod power;
mod users;
mod xrt;
