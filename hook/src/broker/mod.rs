//! The broker: root's stand-in for ordinary users, who can't write the store.
//!
//! A program connects, sends one [`message::Ask`], and reads replies until the last. The kernel says who
//! it is. `listen` forks a `worker` for each connection, and [`Leases`] is the other end.
//!
//! Containers that may load designs reach a second socket. It takes nothing else, as their ids prove nothing.

mod client;
mod leases;
mod listen;
mod load;
pub mod message;
mod operations;
mod peer;
mod worker;

pub use client::BrokerError;
pub use leases::Leases;
pub use listen::serve;
pub use load::load_from_container;
