# shellcheck shell=bash
# What the virtual machine needs. scripts/setup runs these.
: "${cache:?}" "${project:?}"

setup_vm() {
    [[ $(uname -m) == x86_64 ]] || die "the virtual machine runs the built programs, so it needs x86-64"
    setup_package
    # QEMU is only unpacked, since it conflicts with other releases' qemu-utils. It loads these.
    apt_install mmdebstrap e2fsprogs libaio1 libbpf1 libcapstone4 libfdt1 libfuse3-3 \
        libglib2.0-0 libibverbs1 libjpeg62-turbo libnuma1 libpixman-1-0 libpmem1 libpng16-16 \
        librdmacm1 libsasl2-2 libslirp0 liburing2 libvdeplug2
    debian_unpack debian-qemu host qemu-system-x86 qemu-system-common qemu-system-data seabios
    debian_unpack_linked debian-runtimes forky runc crun
    local dir=$cache/vm maker recipe
    maker=$project/test-bundles/vm/make-image
    recipe=$(cat "$maker" "$cache/debian-runtimes/.recipe" | sha256sum)
    is_made "$dir" "$recipe" && return
    say "making the virtual machine's image in $dir"
    rm -rf "$dir"
    mkdir "$dir"
    as_root "$maker" "$dir" "$(realpath "$cache/debian-runtimes")"
    mark_made "$dir" "$recipe"
}
