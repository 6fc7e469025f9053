# shellcheck shell=bash
# What the demo, the lints, the tests and the benchmarks need. scripts/setup runs these.
: "${cache:?}" "${project:?}"

setup_demo() {
    # Docker's own packages bring a runc that conflicts with Debian's.
    have runc || apt_install runc
    apt_install busybox-static
}

setup_lint() {
    apt_install cppcheck shellcheck
}

# Debian 12 lacks nextpnr-ecp5 and XRT's programs. Its own loader is tested too, and keeps the name.
unpack_fpga_tools() {
    local loader=$cache/debian-fpga/bin/openFPGALoader
    debian_unpack_linked debian-fpga forky openfpgaloader libxrt-utils libxrt-alveo2 yosys yosys-abc \
        nextpnr-ecp5 nextpnr-ecp5-chipdb fpga-trellis fpga-trellis-database
    [[ ! -e $loader ]] || mv "$loader" "$loader-forky"
}

# test-bundles/src/tools.rs finds these programs by the names of their folders.
setup_test() {
    setup_demo
    # The last five are the libraries that the unpacked engines load.
    apt_install crun conmon curl device-tree-compiler jq musl-tools openfpgaloader openssl strace tmux \
        rootlesskit uidmap \
        libdevmapper1.02.1 libgpgme11 libseccomp2 libsubid4 libsystemd0
    debian_unpack debian-old host containerd docker.io podman
    debian_unpack debian-new forky containerd docker.io docker-cli
    debian_unpack_linked debian-newest newest podman netavark runc crun conmon
    debian_unpack debian-tools host prometheus
    debian_unpack debian-registry host docker-registry
    conda_env conda-registry oras 'cosign>=3'
    unpack_fpga_tools
    conda_env conda-new 'runc>=1.4' 'crun>=1.27' 'podman>=5' conmon docker-compose
    conda_env conda-apptainer apptainer
    # These read made-up sysfs trees. rocm-smi is a Python script.
    apt_install python3
    debian_unpack debian-sysfs host udev libkmod2 ibverbs-utils ibverbs-providers libibverbs1 \
        libnl-3-200 libnl-route-3-200 rocminfo libhsa-runtime64-1 libhsakmt1 libdrm2 libdrm-amdgpu1 \
        libnuma1 libelf1
    conda_env conda-rocm rocm-smi=7
}

setup_bench() {
    setup_slurm
    apt_install time
}

# Only unpacked, so that no service starts and no user is added.
setup_slurm() {
    setup_demo
    apt_install libdbus-1-3 libhwloc15 liblz4-1 libmunge2 libnuma1 libpam0g libreadline8
    debian_unpack debian-slurm host munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd
}
