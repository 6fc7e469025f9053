#!/bin/bash
# sandbox.sh DIR NODES PRIVATE_FOLDER...
# Waits until standard input closes, then removes all that is left of one test host. As a process of
# its own, it does so even when the test is killed. There are thousands of hosts, so it keeps to the
# shell's own commands where it can.
set -u
shopt -s nullglob
dir=$1 nodes=$2
name=${dir##*/}
shift 2

# While these are open, no other namespace or file system can take their identity. The host's
# programs start only after the line, so they have mounted nothing over the folders yet.
private=()
if read -r holder && exec 3<"/proc/$holder/ns/net"; then
    for folder; do exec {open}<"/proc/$holder/root$folder" && private+=("/proc/self/fd/$open"); done
    # A test that is killed just now must still be cleared up.
    trap '' PIPE
    echo
fi
read -r _

# Sets `groups` to the host's cgroups, innermost first, and `runs` to those of every `devlease run`.
find_cgroups() {
    local group
    groups=() runs=()
    while read -r group; do
        if [[ $group == */"$name"* ]]; then groups+=("$group"); else runs+=("$group"); fi
    done < <(exec find /sys/fs/cgroup -depth -type d \( -path "*/$name*" -o -name 'devlease-run-*' \))
}

# Containers are found by their cgroups, and all else by its network namespace.
find_processes() {
    local group process
    processes=()
    for group in "${groups[@]}"; do mapfile -tO "${#processes[@]}" processes <"$group/cgroup.procs"; done
    for process in /proc/[0-9]*; do
        [[ $process/ns/net -ef /proc/self/fd/3 ]] && processes+=("${process#/proc/}")
    done
}

# Whether the loop device $1 has its file in a private folder. The path can't tell, since the machine
# has those folders too. An overlay's files have another device number than its folders, so this makes one.
is_private() {
    local number folder
    read -r number < <(exec losetup --noheadings --output BACK-MAJ:MIN "$1") || return
    for folder in "${private[@]}"; do
        : >"$folder/.$name" && [[ $(stat --format=%Hd:%Ld "$folder/.$name") == "$number" ]] && return
    done
    return 1
}

for _ in {1..600}; do
    find_cgroups
    find_processes
    ((${#processes[@]} + ${#groups[@]})) || break
    kill -KILL "${processes[@]}"
    for group in "${groups[@]}"; do
        # A frozen process doesn't die.
        [[ -e $group/freezer.state ]] && echo THAWED >"$group/freezer.state"
    done
    sleep 0.02
    ((${#groups[@]})) && rmdir "${groups[@]}"
done 2>/dev/null

# The kernel refuses one that another host still uses.
((${#runs[@]})) && rmdir "${runs[@]}" 2>/dev/null

for loop in /sys/block/loop*/loop; do
    read -r file 2>/dev/null <"$loop/backing_file" || continue
    loop=${loop%/loop}
    loop=/dev/${loop##*/}
    case $file in
    */"$name"/*) losetup --detach "$loop" ;;
    */"${name%%-*}"-*/*) ;; # Another host's, as most are.
    *) is_private "$loop" 2>/dev/null && losetup --detach "$loop" ;;
    esac
done
exec rm -rf "$dir" "$nodes"
