# shellcheck shell=bash
# The .deb, and what its units do at the next boot without being asked.
# shellcheck disable=SC2154 # lib.sh and fence.sh set variables.

dpkg_installs_the_package_and_its_socket_listens_at_once() {
    dpkg --install /usr/local/devlease_*.deb
    same "$(systemctl is-active devlease.socket devlease.service)" $'active\ninactive'
}

# Docker's unit then begins with the boot, but its daemon only at `let_docker_start`.
ready_the_next_boot() {
    local settings=/etc/systemd/system/docker.service.d
    devlease cdi generate
    systemctl add-wants --no-reload multi-user.target docker.service
    mkdir $settings
    mkfifo "$work/gate"
    printf '[Service]\nExecStartPre=cat %s\n' "$work/gate" >$settings/gate.conf
}

let_docker_start() { : >"$work/gate"; }

# property UNIT NAME
property() { systemctl show --value --property="$2" "$1"; }

# ran_before_the_engines UNIT
ran_before_the_engines() {
    local ended engine began
    same "$(property "$1" Result)" success
    ended=$(property "$1" ExecMainExitTimestampMonotonic)
    ((ended > 0)) || fail "it has not run"
    for engine in containerd docker; do
        began=$(property $engine InactiveExitTimestampMonotonic)
        ((ended <= began)) || fail "it ended at $ended µs, and $engine began at $began"
    done
}

the_pools_are_offered_through_cdi_again() {
    mentions "$(</run/cdi/devlease-pool-cam.json)" devlease.io/cam cam1
}

the_socket_serves_an_ordinary_user() {
    same "$(property devlease.service ActiveState)" inactive
    same "$(verdict as ann devlease run cam,id=cam1 -- "${opener[@]}" /dev/cam1)" allowed
    same "$(property devlease.service ActiveState)" active
}

test_package_after_power_cut() {
    check ran_before_the_engines devlease-refresh.service
    check ran_before_the_engines devlease-cdi.service
    check the_pools_are_offered_through_cdi_again
    check the_socket_serves_an_ordinary_user
}
