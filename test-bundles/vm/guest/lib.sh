# shellcheck shell=bash
# Running tests, and the containers that they share. Emulation makes every process costly, so this
# keeps to the shell's own commands where it can.

# Seconds after which something counts as hung.
patience=1200
work=/var/lib/suite
failed=0

# check TEST ARGUMENT...: runs a test, which ends at its first failing command.
check() {
    local began=$SECONDS status
    (
        set -eE
        shopt -s inherit_errexit
        trap 'echo "${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR
        "$@"
    ) </dev/null &>/run/output
    status=$?
    if ((status == 0)); then
        echo "ok      $* ($((SECONDS - began)) s)"
    else
        printf 'FAILED  %s\n%s\n' "$*" "$(</run/output)"
        journalctl --quiet --since="-$((SECONDS - began + 1))s" | tail -n 20
        ((++failed))
    fi
    return $status
}

# prepare STEP ARGUMENT...: like check, for a step without which the rest of a boot is pointless.
prepare() {
    check "$@"
    # shellcheck disable=SC2181 # In a condition, a failing command would not end the step.
    (($? == 0)) || finish
}

# The host answers by cutting the power.
finish() {
    echo "verdict: $failed failed"
    exec sleep infinity
}

fail() {
    echo "$*" >&2
    exit 1
}

# same FOUND EXPECTED
same() { [[ $1 == "$2" ]] || fail "expected \"$2\", found \"$1\""; }

# mentions TEXT PART...
mentions() {
    local part
    for part in "${@:2}"; do [[ $1 == *"$part"* ]] || fail "no \"$part\" in: $1"; done
}

wait_until() {
    local deadline=$((SECONDS + patience))
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"
        read -rt 1 <>/run/silent || true
    done
}

is_queued() { [[ $(devlease status) == *'Queue: 1 waiting'* ]]; }

# row_of DEVICE: its line in `devlease status`.
row_of() { devlease status --wide | grep "^$1 "; }

set_up_host() {
    local name
    mkfifo /run/silent
    for name in {runc,crun}-{old,new}; do
        echo "runtime = \"$name\""$'\n'"$(<config.toml)" >"/run/$name.toml"
    done
    [[ ! -d $work ]] || return 0
    install -D -m 644 config.toml /etc/devlease/config.toml
    mkdir -p $work/root/{bin,dev,proc,talk}
    cp /bin/busybox /usr/local/bin/vfio-read $work/root/bin
    ln -s busybox $work/root/bin/sh
    cp workload $work/root/bin
}

# make_line NAME: makes the folder through which a container's workload is asked.
make_line() {
    mkdir -p "$work/$1"
    mkfifo "$work/$1"/{in,out}
}

# ask NAME SCRIPT: has the container's own first process run SCRIPT, and prints what it says.
ask() {
    local answer
    {
        echo "$2" >&3
        IFS= read -rd $'\4' -t $patience answer <&4 || fail "$1 does not answer"
    } 3<>"$work/$1/in" 4<>"$work/$1/out"
    echo "${answer%$'\n'}"
}

# A container is called WAY.RUNTIME.DRIVER, with any ending. WAY is wrapper, hooks or bare.
# oci NAME COMMAND OPTION...: runs a command of that container's runtime on it.
oci() {
    local way runtime driver program options
    IFS=. read -r way runtime driver _ <<<"$1"
    program=$runtime options=(--root "/run/$runtime")
    [[ $way != wrapper ]] || program=devlease-runtime
    [[ $driver != systemd ]] || options+=(--systemd-cgroup)
    DEVLEASE_CONFIG=/run/$runtime.toml "$program" "${options[@]}" "${@:2}" "$1"
}

# start NAME REQUEST [RULE]: starts a container. RULE is one more for its device cgroup.
start() {
    local name=$1 bundle=/run/bundles/$1 cgroup=/suite/$1
    [[ $name != *.systemd* ]] || cgroup=machine.slice:suite:$name
    mkdir -p "$bundle"
    make_line "$BOOT/$name"
    echo '{
        "ociVersion": "1.0.2",
        "root": {"path": "'$work'/root"},
        "process": {
            "args": ["/bin/workload"], "cwd": "/", "user": {"uid": 0, "gid": 0},
            "env": ["PATH=/bin", "DEVLEASE_REQUEST='"$2"'"],
            "capabilities": {
                "bounding": ["CAP_MKNOD"], "effective": ["CAP_MKNOD"], "permitted": ["CAP_MKNOD"]
            }
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/run", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/talk", "source": "'"$work/$BOOT/$name"'", "options": ["bind"]}
        ],
        "linux": {
            "cgroupsPath": "'"$cgroup"'",
            "namespaces": [{"type": "pid"}, {"type": "mount"}],
            "resources": {"devices": [
                {"allow": false, "access": "rwm"},
                {"allow": true, "type": "c", "access": "m"}'"${3:+, $3}"'
            ]}
        }
    }' >"$bundle/config.json"
    [[ $name != hooks.* ]] || devlease configure runc --path "$bundle"
    oci "$name" run --detach --bundle "$bundle" &>"$bundle/log" || fail "$(<"$bundle/log")"
}

# inside NAME SCRIPT: asks a container that `start` made.
inside() { ask "$BOOT/$1" "$2"; }

remove() { oci "$1" delete --force; }
