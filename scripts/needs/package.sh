# shellcheck shell=bash
# What making and testing packages needs. scripts/setup runs these.
: "${cache:?}" "${project:?}"

setup_package() {
    apt_install binutils jq rpm
}

setup_arm64() {
    apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
    # A compiler takes only the library of its own build.
    [[ $(arm64_rustc) == rustc ]] ||
        conda_env conda-arm64 rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94
}

setup_lintian() {
    apt_install lintian
}
