# shellcheck shell=bash
# Devices that the kernel removes and adds again, with the packaged rule under the real udev. The guest's
# kernel has no USB, so they are disks: one known by udev's link, and one by its properties.
# shellcheck disable=SC2154 # lib.sh sets variables.

left=/dev/disk/by-id/virtio-left
right=/dev/devlease/disk/right/vd0

# tell_driver bind|unbind DEVICE...: udev has finished with each before the next.
tell_driver() {
    local device
    for device in "${@:2}"; do
        echo "$device" >"/sys/bus/virtio/drivers/virtio_blk/$1"
        udevadm settle --timeout="$patience"
    done
}

disks_that_come_back_in_the_other_order_return_to_their_holders() {
    local first=hooks.runc-old.systemd.first second=wrapper.crun-new.systemd.second
    local may_make='{"allow": true, "type": "b", "access": "m"}'
    modprobe --all virtio_pci virtio_blk
    udevadm settle --timeout="$patience"
    start $first disk,id=left "$may_make"
    start $second disk,id=right "$may_make"
    same "$(</sys/block/vda/serial) $(inside $first "probe $left")" 'left allowed '

    tell_driver unbind virtio0 virtio1
    same "$(inside $first "probe $left")$(inside $second "probe $right")" 'missing missing '
    tell_driver bind virtio1 virtio0

    same "$(</sys/block/vda/serial)" right
    reload_systemd
    same "$(inside $first "probe $left /dev/null; $(foreign_disk vda)")" 'allowed allowed denied '
    same "$(inside $second "probe $right /dev/vda; $(foreign_disk vdb)")" 'allowed allowed denied '
    remove $first
    remove $second
}

# foreign_disk NAME: a script that probes that disk by a node of its own making.
foreign_disk() { echo "mknod /dev/foreign b $(stat --format='%Hr %Lr' "/dev/$1"); probe /dev/foreign"; }

test_replug() { check disks_that_come_back_in_the_other_order_return_to_their_holders; }
