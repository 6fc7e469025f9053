//! Every way into every engine, registered by `devlease configure` or `devlease cdi generate`.

mod chaining;
mod command;
mod containerd;
mod cri;
mod crio;
mod docker;
mod docker_queue;
mod docker_restart;
mod identity;
mod nri;
mod podman;
mod podman_queue;
mod removal;
mod runc;
mod story;
