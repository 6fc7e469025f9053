# shellcheck shell=bash
# Debian's Docker under its own unit, and a power cut while its containers hold leases.
# shellcheck disable=SC2154,SC2016 # lib.sh and vfio.sh set variables, and containers expand some.

# Three services want the pool `dac`, which after the power cut has one device in service.
rivals=(impatient patient-1 patient-2)

# serve NAME REQUEST
serve() {
    make_line "$1"
    docker run --detach --restart always --name "$1" --network none --volume "$work/$1:/talk" \
        --env "DEVLEASE_REQUEST=$2" suite /bin/workload
}

start_docker() {
    mkdir -p /etc/docker
    echo '{"bridge": "none", "iptables": false}' >/etc/docker/daemon.json
    devlease configure docker --as-default
    systemctl start docker
    tar -c -C "$work/root" . | docker import - suite
}

a_docker_container_keeps_its_device_after_an_update_and_a_reload() {
    local id
    id=$(serve impatient dac,id=dac0)
    docker update --cpu-shares 512 impatient
    reload_systemd
    same "$(ask impatient 'probe /dev/dac0; foreign 60 3')" 'allowed denied '
    [[ -d /sys/fs/cgroup/system.slice/docker-$id.scope ]] || fail "Docker doesn't use the systemd driver"
}

# Everything is written out but the cordons, which have to see to that themselves.
hold_leases_and_cordon() {
    serve patient-1 dac,wait=1h
    serve patient-2 dac,wait=1h
    serve driver "edu,id=${cards[1]},numa=bind"
    start hooks.crun-old.systemd.holder cam
    start wrapper.crun-old.systemd.holder cam
    same "$(devlease status | grep -c ' leased ')" 6
    sync
    devlease cordon dac:dac1 --reason 'loose cable'
    devlease cordon dac:dac2 --reason 'fan failure'
}

test_docker_before_power_cut() {
    prepare start_docker
    check a_docker_container_keeps_its_device_after_an_update_and_a_reload
    check a_privileged_container_of_another_runtime_does_not_pass
    prepare ready_the_next_boot
    check hold_leases_and_cordon
}

every_lease_has_ended() {
    local name=wrapper.crun-old.systemd
    mentions "$(devlease status --json)" '"leases": []'
    start $name cam=2
    same "$(inside $name 'probe /dev/cam0 /dev/cam1')" 'allowed allowed '
    remove $name
}

every_cordon_is_in_place() {
    [[ $(row_of dac:dac0) != *cordoned* ]] || fail 'dac0 is cordoned'
    mentions "$(row_of dac:dac1)" cordoned 'loose cable'
    mentions "$(row_of dac:dac2)" cordoned 'fan failure'
}

a_newcomer_does_not_get_the_device_of_a_container_that_will_come_back() {
    ! devlease run dac -- true || fail 'it got dac0'
}

# The wrapper has looked for the card and found it without its driver.
awaits_driver() {
    local pid specs=(/run/containerd/*/moby/*/config.json)
    [[ -e ${specs[0]} ]] && grep -qs 'DEVLEASE_REQUEST=edu' "${specs[@]}" || return
    for pid in $(busybox pidof devlease-runtime); do
        ! grep -qs nanosleep "/proc/$pid/wchan" || return 0
    done
    return 1
}

docker_finishes_starting_with_more_containers_than_devices() {
    let_docker_start
    wait_until awaits_driver
    bind_cards
    timeout "$patience" systemctl start docker
}

a_container_comes_back_with_a_card_whose_driver_was_late() {
    same "$(ask driver "vfio-read $(group_node "${cards[1]}") \${PCIDEVICE_EDU%,*}; binding")" \
        "$identification"$'\n''cpus=1 mems=1'
}

the_earlier_holder_comes_back_with_the_device_and_the_others_say_why_not() {
    local name running error winners=()
    while read -r name running error; do
        if [[ $running == true ]]; then
            winners+=("${name#/}")
        else
            mentions "$error" 'cannot lease' 'Docker is still starting'
        fi
    done < <(docker inspect --format '{{.Name}} {{.State.Running}} {{json .State.Error}}' "${rivals[@]}")
    same "${winners[*]}" impatient
    same "$(ask impatient 'echo $DEVLEASE_DEVICES; probe /dev/dac0')" $'dac:dac0\nallowed '
}

once_docker_is_up_a_container_queues_again() {
    local name=patient-1
    docker start $name &
    wait_until is_queued
    devlease uncordon dac:dac1
    wait $!
    same "$(ask $name 'probe /dev/dac1')" 'allowed '
}

test_docker_after_power_cut() {
    check every_lease_has_ended
    check every_cordon_is_in_place
    check a_newcomer_does_not_get_the_device_of_a_container_that_will_come_back
    prepare docker_finishes_starting_with_more_containers_than_devices
    check a_container_comes_back_with_a_card_whose_driver_was_late
    check the_earlier_holder_comes_back_with_the_device_and_the_others_say_why_not
    check once_docker_is_up_a_container_queues_again
}
