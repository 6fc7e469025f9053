//! The programs of Kubernetes, and how each is started.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use test_bundles::Run;

use super::Node;

/// The first node's address. It is also the first of the service range, so pods reach the API server
/// without kube-proxy.
const API: &str = "10.96.0.1";
const SHARING: &str = "--feature-gates=DRAConsumableCapacity=true";

/// In the first node's folder.
pub(super) const PKI: &str = "pki";
pub(super) const PROXY: &str = "api.socket";

pub(crate) const ADMIN: &str = "/etc/kubernetes/super-admin.conf";
pub(crate) const ACCOUNT: &str = "system:serviceaccount:devlease:devlease-dra";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Component {
    Etcd,
    ApiServer,
    /// `kubectl proxy`, which spares the tests TLS.
    Proxy,
    Controllers,
    Scheduler,
    Kubelet,
}

pub(crate) fn tool(name: &str) -> PathBuf {
    test_bundles::tool(name).unwrap_or_else(|| panic!("no {name}: run scripts/setup kubernetes"))
}

/// Makes the keys and files that the components start from.
pub(super) fn prepare(node: &Node<'_>, pki: &Path, containerd: &Path) {
    let host = node.host;
    host.script("kubeadm", &format!("exec '{}' \"$@\"", tool("kubeadm").display()));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pods/cluster/prepare.sh");
    host.command(script).args([API, &node.address, &node.name, host.name()]).arg(pki).ok();

    let audit = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["ResponseStarted", "ResponseComplete"],
        "rules": [{"level": "Metadata", "users": [ACCOUNT]}],
    });
    host.write("audit.json", audit.to_string());
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{}", containerd.display()),
        "authentication": {"x509": {"clientCAFile": pki.join("ca.crt")}},
        "cgroupRoot": format!("/{}", host.name()),
        // Leave the machine alone, and don't mind its state.
        "makeIPTablesUtilChains": false,
        "oomScoreAdj": 0,
        "volumePluginDir": "/run/volume-plugins",
        "failSwapOn": false,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": false,
        // Retry a failed prepare, and restart the driver, sooner than in a minute.
        "syncFrequency": "2s",
        "nodeStatusUpdateFrequency": "2s",
        "nodeLeaseDurationSeconds": 8,
        "featureGates": {"KubeletCrashLoopBackOffMax": true, "DRAConsumableCapacity": true},
        "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
    });
    host.write("kubelet.json", kubelet.to_string());
}

impl Component {
    pub(super) fn command(self, node: &Node<'_>) -> Command {
        let line = match self {
            Self::Etcd => {
                "etcd --data-dir=/run/etcd --advertise-client-urls=http://127.0.0.1:2379
                --listen-client-urls=http://127.0.0.1:2379 --listen-peer-urls=http://127.0.0.1:2380"
                    .to_owned()
            }
            // That feature needs a newer etcd than conda-forge has.
            Self::ApiServer => format!(
                "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={API}
                --secure-port=443 --service-cluster-ip-range={API}/24 --allow-privileged
                --authorization-mode=Node,RBAC --client-ca-file={PKI}/ca.crt
                --tls-cert-file={PKI}/apiserver.crt --tls-private-key-file={PKI}/apiserver.key
                --service-account-issuer=https://{API} --service-account-key-file={PKI}/sa.pub
                --service-account-signing-key-file={PKI}/sa.key
                --kubelet-client-certificate={PKI}/apiserver-kubelet-client.crt
                --kubelet-client-key={PKI}/apiserver-kubelet-client.key
                --kubelet-preferred-address-types=InternalIP
                --feature-gates=SizeBasedListCostEstimate=false {SHARING}
                --audit-policy-file=audit.json --audit-log-path=audit.log"
            ),
            Self::Proxy => format!("kubectl proxy --kubeconfig={ADMIN} --unix-socket={PROXY}"),
            Self::Controllers => format!(
                "kube-controller-manager --kubeconfig={ADMIN}
                --leader-elect=false --secure-port=0 --root-ca-file={PKI}/ca.crt
                --controllers=daemonset,garbagecollector,nodelifecycle,resource-claim-controller,\
                root-ca-cert-publisher,serviceaccount {SHARING}
                --node-monitor-grace-period=10s --node-monitor-period=1s"
            ),
            Self::Scheduler => format!(
                "kube-scheduler --kubeconfig=/etc/kubernetes/scheduler.conf --leader-elect=false
                --secure-port=0 {SHARING}"
            ),
            Self::Kubelet => format!(
                "kubelet --kubeconfig=/etc/kubernetes/kubelet.conf --config=kubelet.json
                --hostname-override={} --node-ip={}",
                node.name, node.address
            ),
        };
        let mut words = line.split_whitespace();
        let mut command = node.host.command(tool(words.next().expect("a program")));
        command.args(words);
        command
    }
}
