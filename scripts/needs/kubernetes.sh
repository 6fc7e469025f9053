# shellcheck shell=bash
# What the tests on a cluster need. scripts/setup runs these.
: "${cache:?}" "${project:?}"

setup_kubernetes() {
    setup_test
    conda_env conda-kubernetes kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4 etcd
}
