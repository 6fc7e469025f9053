# shellcheck shell=bash
# What the test of an upgrade needs. scripts/setup runs these.
: "${cache:?}" "${project:?}"

# The upgrade is tested from the programs of this commit.
setup_upgrade() {
    local commit=f02d048 dir=$cache/last-release
    is_made "$dir" "$commit" && return
    if ! git -C "$project" cat-file -e "$commit" 2>/dev/null; then
        say "SKIPPED: this copy has no history, so the last release can't be built"
        return
    fi
    say "building the last release into $dir"
    rm -rf "$dir"
    install_commit "$commit" dev "$dir"
    mark_made "$dir" "$commit"
}
