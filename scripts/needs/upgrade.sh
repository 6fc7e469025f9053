# shellcheck shell=bash
# What the tests of an upgrade need. scripts/setup runs these.
: "${cache:?}" "${project:?}"

# The upgrade is tested from this commit's programs, and from its .deb.
setup_upgrade() {
    local commit=f02d048 dir=$cache/last-release
    is_made "$dir" "$commit" && is_made "$dir/packages" "$commit" && return
    if ! git -C "$project" cat-file -e "$commit" 2>/dev/null; then
        say "SKIPPED: this copy has no history, so the last release can't be built"
        return
    fi
    if ! is_made "$dir" "$commit"; then
        say "building the last release into $dir"
        rm -rf "$dir"
        install_commit "$commit" dev "$dir"
        mark_made "$dir" "$commit"
    fi
    pack_commit "$commit" "$dir/bin" "$dir/packages"
    mark_made "$dir/packages" "$commit"
}

# pack_commit COMMIT PROGRAMS OUT: makes a .deb with that commit's own scripts/package.
pack_commit() {
    local source=$3/source
    setup_package
    say "packing the last release into $3"
    rm -rf "$3"
    mkdir -p "$source"
    git -C "$project" archive "$1" | tar -xC "$source"
    install_commit "$1" dev "$source" devlease-packaging
    # Its `cargo run` would build the libraries again, and it would refuse programs that aren't static.
    sed -Ei -e 's|cargo run .* -- |bin/write-manuals |' -e 's|die .*C library.*|true|' \
        -e '/^pack_(rpm|tarball)$/d' "$source/scripts/package"
    install -D --strip -t "$source/programs" "$2"/*
    "$source/scripts/package" "$source/programs" "$3" >/dev/null
    rm -r "$source"
}
