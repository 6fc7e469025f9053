# shellcheck shell=bash
# Functions that the project's scripts share. Source this file; it runs nothing.

# Programs and images that are slow to get. The test harness looks in the same place.
cache=${DEVLEASE_CACHE:-$HOME/.cache/devlease}

project=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

# The programs of `cargo build`.
built=${DEVLEASE_BIN_DIR:-${CARGO_TARGET_DIR:-$project/target}/debug}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# skip REASON: fails in CI, and elsewhere says aloud what is left out.
skip() {
    [[ -z ${CI:-} ]] || die "$1"
    say "SKIPPED: $1"
}

have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Refreshes the host's package lists, at most once in a script.
apt_update() {
    [[ -z ${apt_updated:-} ]] || return 0
    have apt-get || die "this needs Debian's apt-get. On other systems, use a Debian 12 machine or VM."
    as_root apt-get -qq update
    apt_updated=1
}

# apt_install PACKAGE...: installs those that are missing, and never removes one. For a package
# that has a service, use debian_unpack.
apt_install() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends --no-remove "${missing[@]}" >/dev/null
}

# Prints the address of the Debian archive that this host uses.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands this itself.
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | awk 'NR == 1' | grep . ||
        die "apt knows no Debian archive. Run apt-get update on a Debian host."
}

# is_made DIR RECIPE and mark_made DIR RECIPE: a folder that is half made, or was made from
# another recipe, is made again.
is_made() { [[ -f $1/.recipe && $(<"$1/.recipe") == "$2" ]]; }
mark_made() { printf '%s\n' "$2" >"$1/.recipe"; }

# debian_unpack NAME SUITE PACKAGE...: unpacks the packages, without their dependencies, into
# $cache/NAME, with links to their programs in $cache/NAME/bin. No maintainer script runs, so no
# service starts and the host's own engines stay as they are. SUITE `host` is the host's release.
# `newest` takes each package from experimental if it is there, and otherwise from unstable.
debian_unpack() {
    local dir=$cache/$1 recipe=${*:2}
    is_made "$dir" "$recipe" && return
    debian_source "$2"
    debian_extract "$dir" "${@:3}"
    mark_made "$dir" "$recipe"
}

# debian_unpack_linked NAME SUITE PACKAGE...: the same, for programs that need their own release's
# libraries. Those are unpacked too, and the programs are changed to load them.
debian_unpack_linked() {
    local dir=$cache/$1 recipe="linked ${*:2}" plan needed folder program
    is_made "$dir" "$recipe" && return
    apt_install patchelf
    debian_source "$2"
    plan=$(apt-get "${apt_options[@]}" --simulate --no-install-recommends install "${@:3}")
    mapfile -t needed < <(awk '$1 == "Inst" && $2 ~ /^z?lib/ && $2 !~ /-bin$/ { print $2 }' <<<"$plan")
    debian_extract "$dir" "${@:3}" "${needed[@]}"
    folder=$dir/root/usr/lib/$(uname -m)-linux-gnu
    for program in "$dir"/bin/*; do
        patchelf --print-interpreter "$program" &>/dev/null || continue
        patchelf --set-interpreter "$folder"/ld-linux-*.so.? "$program"
        patchelf --force-rpath --set-rpath "$folder" "$program"
    done
    mark_made "$dir" "$recipe"
}

# debian_source SUITE: sets apt_options so that apt sees that suite alone. Its lists are fetched at
# most once in a script.
debian_source() {
    local dir=$cache/apt-$1 keys=/usr/share/keyrings/debian-archive-keyring.gpg mirror suites=("$1") suite
    apt_update
    apt_options=(-qq -o "APT::Sandbox::User=$(id -un)")
    [[ $1 != host ]] || return 0
    apt_options+=(-o "Dir::Etc::SourceList=$dir/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null
        -o "Dir::State::Lists=$dir/lists" -o "Dir::Cache=$dir" -o Dir::Cache::pkgcache=packages.bin)
    [[ $1 != newest ]] || suites=(experimental unstable) apt_options+=(-t experimental)
    [[ " ${apt_listed:-} " != *" $1 "* ]] || return 0
    mirror=$(debian_mirror)
    mkdir -p "$dir/lists/partial"
    for suite in "${suites[@]}"; do
        echo "deb [signed-by=$keys target=Packages] $mirror $suite main"
    done >"$dir/sources.list"
    apt-get "${apt_options[@]}" update
    apt_listed+=" $1"
}

# debian_extract DIR PACKAGE...
debian_extract() {
    local dir=$1 file
    shift
    say "unpacking into $dir"
    rm -rf "$dir"
    mkdir -p "$dir"/{bin,root,packages}
    (cd "$dir/packages" && apt-get "${apt_options[@]}" download "$@")
    for file in "$dir"/packages/*.deb; do dpkg-deb -x "$file" "$dir/root"; done
    rm -r "$dir/packages"
    find "$dir/root" -regex '.*/s?bin/[^/]*' -exec ln -srft "$dir/bin" {} +
}

# conda_env NAME SPEC...: installs programs from conda-forge into $cache/NAME/bin. Without
# micromamba it skips them.
conda_env() {
    local dir=$cache/$1
    shift
    is_made "$dir" "$*" && return
    if ! have micromamba; then
        skip "micromamba is not installed, so these can't be tested: $*"
        return
    fi
    say "installing $* into $dir"
    rm -rf "$dir"
    micromamba create -qy -r "$cache/mamba" -p "$dir" --override-channels -c conda-forge "$@" >/dev/null
    mark_made "$dir" "$*"
}

# install_commit COMMIT PROFILE DIR [PACKAGE]: installs that commit's programs into DIR/bin, as a user would from
# git. It shares the project's built dependencies, and leaves the project's built programs alone.
install_commit() {
    local builds=${CARGO_TARGET_DIR:-$project/target} commit
    commit=$(git -C "$project" rev-parse "$1")
    # Cargo would take the checkout's built crates for the commit's. It keeps those of each wrapper apart.
    install -D <(printf '%s\n' '#!/bin/sh' 'exec "$@"') "$builds/wrappers/$commit"
    RUSTC_WORKSPACE_WRAPPER=$builds/wrappers/$commit CARGO_BUILD_BUILD_DIR=$builds \
        cargo install --quiet --locked --git "file://$project" --rev "$commit" "${4:-devlease}" \
        --profile "$2" --target-dir "$3/target" --root "$3"
    rm -r "$3/target"
}

# pack_unoptimised OUT: packs the built programs as a .deb in OUT, as cheaply as can be.
pack_unoptimised() {
    install -D --strip -t "$1/bin" "$built"/devlease{,-hook,-nri,-runtime} &&
        PACKAGE_GZIP_LEVEL=0 "$project/scripts/package" "$1/bin" "$1" deb >/dev/null &&
        rm -r "${1:?}/bin"
}

# Prints the compiler for arm64: the usual one if it has that target, and else conda-forge's.
arm64_rustc() {
    if [[ -d $(rustc --print target-libdir --target aarch64-unknown-linux-gnu) ]]; then
        echo rustc
    else
        echo "$cache/conda-arm64/bin/rustc"
    fi
}

# forget_stores DIR: removes what devlease keeps in /run for the stores in DIR, which is about to go.
forget_stores() {
    local copies=/run/devlease.copies folder
    [[ -d $copies ]] || return 0
    find "$copies" -name state_dir -lname "$1/*" -printf '%h\n' | while read -r folder; do
        find "$copies" -lname "$folder" -delete
        rm -r "$folder"
    done
    rmdir --ignore-fail-on-non-empty "$copies"
}
