#!/bin/bash
# prepare.sh API ADDRESS NODE CGROUP PKI: readies a test host's namespaces to be a node. The one that has
# the API server's address makes the keys in the folder PKI.
set -euo pipefail
api=$1 address=$2 node=$3 cgroup=$4 pki=$5

busybox ip address add "$address/32" dev lo

for folder in /etc/cni /etc/kubernetes /var/lib/kubelet /var/log; do
    mkdir -p "$folder"
    mount -t tmpfs -o mode=755 private "$folder"
done

# The kubelet sets these for the whole machine.
mkdir /run/sysctl
for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    cat "/proc/sys/$setting" >"/run/sysctl/${setting##*/}"
    mount --bind "/run/sysctl/${setting##*/}" "/proc/sys/$setting"
done

# As under systemd. These mounts have no peer outside the namespace.
mount --make-rshared /

if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
    mkdir "/sys/fs/cgroup/$cgroup"
else
    for hierarchy in /sys/fs/cgroup/*/cgroup.procs; do mkdir -p "${hierarchy%/*}/$cgroup"; done
fi

# A node is ready only once it has a network, though every pod here uses the host's.
mkdir /etc/cni/net.d
echo '{"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/none.conflist

cat >kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $api, bindPort: 443}
nodeRegistration: {name: $node, criSocket: "unix:///unused"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short)
encryptionAlgorithm: ECDSA-P256
certificatesDir: $pki
END
if [[ $address == "$api" ]]; then
    kubeadm init phase certs all --config kubeadm.yaml
    kubeadm init phase kubeconfig all --config kubeadm.yaml
else
    kubeadm init phase kubeconfig kubelet --config kubeadm.yaml
fi
