# shellcheck shell=bash
# The vfio vendor on the kernel's own driver, and NUMA binding by what the kernel says of a card.
# shellcheck disable=SC2154 # lib.sh sets variables.

# The first function of the card on each NUMA node, and the card that is grouped with the disks.
cards=(0000:41:00.0 0000:81:00.0)
beside_disks=0000:00:10.1
# What an edu card's first register holds: https://www.qemu.org/docs/master/specs/edu.html
identification=010000ed

bind_cards() {
    modprobe --all vfio_iommu_type1 vfio-pci
    echo 1234 11e8 >/sys/bus/pci/drivers/vfio-pci/new_id
    udevadm settle --timeout="$patience"
}

# group_node ADDRESS
group_node() {
    local group
    group=$(readlink "/sys/bus/pci/devices/$1/iommu_group")
    echo "/dev/vfio/${group##*/}"
}

a_card_without_its_driver_is_not_leased() {
    mentions "$(row_of "edu:${cards[0]}")" unhealthy 'bind it to vfio-pci'
}

a_group_that_the_kernel_refuses_is_not_leased() {
    vfio-read "$(group_node $beside_disks)" $beside_disks && fail "the kernel allows the group"
    mentions "$(row_of edu:$beside_disks)" unhealthy 'not viable' 'bound to nvme'
}

# WAY.RUNTIME NODE
drives_its_card_from_that_numa_node_and_no_other_card() {
    local name=$1.systemd.edu$2 card=${cards[$2]} own other
    own=$(group_node "$card")
    other=$(stat --format='%Hr %Lr' "$(group_node "${cards[1 - $2]}")")
    start "$name" "edu,id=$card,numa=bind"
    same "$(inside "$name" "vfio-read $own $card; foreign $other; binding")" \
        "$identification"$'\n'"denied cpus=$2 mems=$2"
    remove "$name"
}

a_lease_covers_every_function_of_a_group() {
    local name=wrapper.crun-old.systemd.group second=${cards[1]%0}1
    start $name "edu,id=${second#0000:}"
    # shellcheck disable=SC2016 # The container expands it.
    same "$(inside $name 'echo $PCIDEVICE_EDU')" "${cards[1]},$second"
    same "$(inside $name "vfio-read $(group_node "$second") $second")" $identification
    (start $name.rival "edu,id=${cards[1]}") 2>/run/refusal && fail "the group was leased twice"
    mentions "$(</run/refusal)" "held by $name"
    remove $name
}

test_vfio() {
    check a_card_without_its_driver_is_not_leased
    prepare bind_cards
    check a_group_that_the_kernel_refuses_is_not_leased
    check drives_its_card_from_that_numa_node_and_no_other_card wrapper.runc-old 0
    check drives_its_card_from_that_numa_node_and_no_other_card wrapper.crun-new 1
    check drives_its_card_from_that_numa_node_and_no_other_card hooks.crun-old 0
    check drives_its_card_from_that_numa_node_and_no_other_card hooks.runc-new 1
    check a_lease_covers_every_function_of_a_group
}
