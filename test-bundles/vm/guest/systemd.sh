# shellcheck shell=bash
# A container keeps its device, gains no other and stays on its NUMA node, whatever rewrites its
# cgroup. A reload is slow and reaches every container, so they all run at once.

request=cam,id=cam0,shared,numa=bind

has_its_grant() {
    same "$(inside "$1" 'probe /dev/cam0 /dev/null; foreign 60 1; binding')" \
        'allowed allowed denied cpus=1 mems=1'
}

starts_with_its_device_on_its_numa_node() {
    # Otherwise the first container's link would serve them all. It is back before any reload.
    rm -f /dev/char/60:0
    start "$1" $request
    has_its_grant "$1"
}

keeps_its_grant_after_a_reload() { has_its_grant "$1"; }

keeps_its_grant_after_an_update() {
    oci "$1" update --memory 100000000 --pids-limit 99
    has_its_grant "$1"
}

keeps_its_grant_after_an_update_and_a_reload() { has_its_grant "$1"; }

# systemd rewrites the cgroups just after a reload, and before it answers the next call.
reload_systemd() {
    systemctl daemon-reload
    systemctl show --property=Version >/dev/null
}

# Without this, the tests above could pass on a machine whose reloads take nothing away.
without_devlease_a_reload_revokes_a_device() {
    local name=bare.runc-old.systemd
    start $name '' '{"allow": true, "type": "c", "major": 61, "minor": 0, "access": "rwm"}'
    same "$(inside $name 'foreign 61 0')" 'allowed '
    reload_systemd
    same "$(inside $name 'foreign 61 0')" 'denied '
    remove $name
}

deleted_containers_give_their_devices_back() {
    local name
    for name in "${names[@]}"; do remove "$name"; done
    mentions "$(row_of cam:cam0)" free
}

cgroups_are() { same "$(stat --file-system --format=%T /sys/fs/cgroup)" "$1"; }

# each TEST: runs it on each container in the caller's `names`.
each() {
    local name
    for name in "${names[@]}"; do check "$1" "$name"; done
}

# test_systemd FILE_SYSTEM RUNTIME...
test_systemd() {
    local runtime names=()
    prepare cgroups_are "$1"
    for runtime in "${@:2}"; do names+=({hooks,wrapper}."$runtime".systemd); done
    each starts_with_its_device_on_its_numa_node
    check without_devlease_a_reload_revokes_a_device
    each keeps_its_grant_after_a_reload
    each keeps_its_grant_after_an_update
    prepare reload_systemd
    each keeps_its_grant_after_an_update_and_a_reload
    check deleted_containers_give_their_devices_back
}

# test_cgroupfs RUNTIME...: where the runtime makes the cgroup itself, only an update rewrites it.
test_cgroupfs() {
    local runtime names=()
    for runtime; do names+=({hooks,wrapper}."$runtime".cgroupfs); done
    each starts_with_its_device_on_its_numa_node
    each keeps_its_grant_after_an_update
    check deleted_containers_give_their_devices_back
}
