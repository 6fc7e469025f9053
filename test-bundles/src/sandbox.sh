#!/bin/bash
# Keeps one test host's namespaces until standard input closes, then removes all that is left of
# the host. As a process of its own, it does so even when the test is killed.
set -u
dir=$1 nodes=$2 cgroups=$3
name=${dir##*/}

# The fence is attached to the root of cgroup v2, so no host sees the machine's. One that has v2 gets
# a subtree as its root, and its programs start in a cgroup below that, as a login's do.
subtree='' namespaces=(--mount --net)
if [[ $cgroups != V1 ]]; then
    subtree=/sys/fs/cgroup/$name
    [[ -e /sys/fs/cgroup/cgroup.procs ]] || subtree=/sys/fs/cgroup/unified/$name
    mkdir -p "$subtree/session" || exit
fi
[[ $cgroups != V2 ]] || namespaces+=(--cgroup)

# Runs in the new namespaces. What a program writes under these folders stays there.
furnish() {
    set -e
    mount -t tmpfs -o mode=755 run /run
    mount -t tmpfs shm /dev/shm
    # crun 1.8 gives its standard input to the container's root, which would change the machine's own.
    mkdir /run/layers
    mknod -m 666 /run/layers/null c 1 3
    mount --bind /run/layers/null /dev/null
    for folder in /etc /opt /var/lib; do
        layer=/run/layers$folder
        mkdir -p "$layer"/{upper,work}
        mount -t overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" layer "$folder"
    done
    rm -rf /etc/{cdi,containerd,containers,devlease,docker}
    if [[ $1 == V2 ]]; then
        umount -R /sys/fs/cgroup
        mount -t cgroup2 cgroup2 /sys/fs/cgroup
        echo $$ >/sys/fs/cgroup/session/cgroup.procs
    elif [[ $1 == Hybrid ]]; then
        mount --mkdir --bind "$2" /run/layers/cgroup
        umount /sys/fs/cgroup/unified
        mount --move /run/layers/cgroup /sys/fs/cgroup/unified
    elif [[ -e /sys/fs/cgroup/unified/cgroup.procs ]]; then
        umount /sys/fs/cgroup/unified
    fi
    busybox ip link set lo up
    echo $$
    exec sleep infinity >&-
}

own_cgroups() {
    find /sys/fs/cgroup -depth -type d -path "*/$name*" 2>/dev/null
}

# Containers are found by their cgroups, and all else by its network namespace.
own_processes() {
    own_cgroups | sed 's|$|/cgroup.procs|' | xargs -r cat 2>/dev/null
    find /proc/[0-9]*/ns/net -lname "${network/[/\\[}" 2>/dev/null | cut -d/ -f3
}

read -r holder < <(
    [[ $cgroups != V2 ]] || echo 0 >"$subtree/cgroup.procs" || exit
    exec unshare "${namespaces[@]}" bash -c "$(declare -f furnish); furnish $cgroups $subtree"
) || exit
# While it is open, no other namespace can get this one's number.
exec 3<"/proc/$holder/ns/net"
network=$(readlink "/proc/$holder/ns/net")
echo "$holder $subtree"
read -r _

for _ in {1..600}; do
    mapfile -t processes < <(own_processes)
    ((${#processes[@]})) && kill -KILL "${processes[@]}" 2>/dev/null
    mapfile -t groups < <(own_cgroups)
    ((${#processes[@]} + ${#groups[@]})) || break
    for group in "${groups[@]}"; do
        # A frozen process doesn't die.
        [[ -e $group/freezer.state ]] && echo THAWED >"$group/freezer.state"
    done
    sleep 0.02
    rmdir "${groups[@]}" 2>/dev/null
done

# Those of `devlease run`. The kernel refuses one that another host still uses.
find /sys/fs/cgroup -depth -type d -name 'devlease-run-*' -delete 2>/dev/null

losetup --list --noheadings --output NAME,BACK-FILE | awk -v name="/$name/" 'index($0, name) { print $1 }' |
    xargs -r losetup --detach
rm -rf "$dir" "$nodes"
