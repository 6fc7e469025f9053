//! Pods and the driver on a real cluster, which all these tests share. `make test-k8s` runs them.

mod chart;
mod claims;
mod cluster;
mod ledger;
mod nodes;
mod nri;
mod nvidia;
mod recovery;
mod replug;
mod sharing;
mod slices;
mod workload;

use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Duration;

use test_bundles::{Cgroups, Host, Runtime};

type Cluster = cluster::Cluster<'static>;
type Node = cluster::Node<'static>;

// Each host's keeper removes it all when this process ends.
static HOSTS: LazyLock<[Host; 2]> = LazyLock::new(|| [host(), host()]);
static CLUSTER: LazyLock<RwLock<Cluster>> = LazyLock::new(|| RwLock::new(Cluster::start(&*HOSTS)));

fn host() -> Host {
    // Beside v1, the kubelet has its controllers there, and the fence holds in v2.
    let cgroups =
        if Runtime::default().cgroups == Cgroups::V1 { Cgroups::Hybrid } else { Cgroups::V2 };
    let host = Host::on(Runtime { cgroups, ..Runtime::default() });
    for ip in ["vadd", "gzip"] {
        host.write(format!("ip/{ip}.bin"), format!("{ip}-bits"));
    }
    host
}

/// The cluster, for a test that keeps to pools and pods of its own.
fn shared() -> RwLockReadGuard<'static, Cluster> {
    CLUSTER.read().unwrap_or_else(PoisonError::into_inner)
}

/// The cluster, for a test that disturbs it or needs it quiet.
fn alone() -> RwLockWriteGuard<'static, Cluster> {
    // The others go first, and all at once: any that came after this one would wait for their turn.
    LazyLock::force(&CLUSTER);
    std::thread::sleep(Duration::from_millis(500));
    CLUSTER.write().unwrap_or_else(PoisonError::into_inner)
}
