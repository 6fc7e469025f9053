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

# For `make test-package DIST=dist`: minimal roots of the oldest Debian that the archive serves and of the
# newest, each with its own apt, rpm and runc.
setup_releases() {
    local suite dir packages=busybox-static,rpm,runc expires=true
    apt_install dnf mmdebstrap
    apt_update
    # mmdebstrap reads none of the host's settings, and a host whose mirror is a snapshot has this one.
    eval "$(apt-config shell expires Acquire::Check-Valid-Until/b)"
    for suite in bullseye sid; do
        dir=$cache/root-$suite
        is_made "$dir" "$packages" && continue
        say "making a root of Debian $suite in $dir"
        as_root rm -rf --one-file-system "$dir"
        mkdir "$dir"
        as_root mmdebstrap --quiet --mode=unshare --variant=apt --include="$packages" \
            --aptopt="Acquire::Check-Valid-Until \"$expires\"" \
            --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "$suite" "$dir/root" "$(debian_mirror)"
        mark_made "$dir" "$packages"
    done
}
