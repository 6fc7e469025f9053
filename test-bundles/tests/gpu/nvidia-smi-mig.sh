#!/bin/sh
# Stands in for `nvidia-smi mig` and the driver behind it, on an H100 that is the machine's first card.
# Exit codes 2, 4 and 6 are those of its manual. That lists none for the other refusals, which have NVML's.
# In -lgip, the counts of free instances and of engines are fixed.
# Each instance is a file beside this one, named by its id, with its profile's id and its first slice.
here=${0%/*}
smi=${here%/*}
caps=${smi%/*}/proc/driver/nvidia/capabilities/gpu0/mig

# Id, name, most instances, GiB, multiprocessors, slices and starts.
profiles='19 1g.10gb 7 9.75 16 1 0,1,2,3,4,5,6
20 1g.10gb+me 1 9.75 16 1 0,1,2,3,4,5,6
15 1g.20gb 4 19.62 26 2 0,2,4,6
14 2g.20gb 3 19.62 32 2 0,2,4
9 3g.40gb 2 39.50 60 4 0,4
5 4g.40gb 1 39.50 64 4 0
0 7g.80gb 1 79.25 132 8 0'

# Sets name, size and starts for a profile's id.
look_up() {
    while read -r known name _ _ _ size starts; do
        [ "$known" != "$1" ] || return 0
    done <<END
$profiles
END
    return 1
}

# Calls a function for each instance, with id, profile, start, name and size set.
for_each() {
    for file in "$here"/[0-9]*; do
        [ -e "$file" ] || continue
        id=${file##*/}
        read -r profile start <"$file"
        look_up "$profile"
        "$1"
    done
}

refuse() {
    printf 'Unable to %s: %s\nFailed to %s: %s\n' "$1" "$3" "$2" "$3"
    exit "$4"
}

none() {
    echo "No $1 instances found: Not Found"
    exit 6
}

capability() {
    mkdir -p "$caps/$1"
    printf 'DeviceFileMinor: %d\nDeviceFileMode: 292\nDeviceFileModify: 1\n' "$2" >"$caps/$1/access"
}

# An instance that is made again has the same UUID.
publish_one() {
    [ -d "$caps/gi$id/ci0" ] || return 0
    printf '  MIG %-11s Device %2d: (UUID: MIG-%08d-0000-0000-0000-000000000000)\n' "$name" "$index" "$id" >&3
    printf '        MIG Device\n            %-29s : %d\n' Index "$index" >&4
    printf '            %-29s : %d\n' 'GPU Instance ID' "$id" 'Compute Instance ID' 0 >&4
    printf '            FB Memory Usage\n                Total                     : %d MiB\n' $((size * 9984)) >&4
    index=$((index + 1))
}

# Brings the answers to -L and -q up to date.
publish() {
    index=0
    read -r card <"$smi/list"
    { echo "$card" >&3; echo "GPU 00000000:1A:00.0" >&4; for_each publish_one; } 3>"$here/list" 4>"$here/report"
    mv "$here/list" "$here/report" "$smi"
}

check_room() {
    if [ $((start < at + length && at < start + size || profile == 20 && wanted == 20)) = 1 ]; then
        refuse "create a GPU instance on GPU  0 using profile $what" 'create GPU instances' 'Insufficient Resources' 23
    fi
}

list_one() {
    printf '|   0  MIG %-14s %4d %8d %10d:%d     |\n%s\n' "$name" "$profile" "$id" "$start" "$size" "$rule"
}

# Tests put scripts here, to run before or after one of the verbs.
hook() {
    # shellcheck source=/dev/null
    [ ! -e "$here/$1$verb" ] || . "$here/$1$verb"
}

shift
while [ $# -gt 0 ]; do
    case $1 in
        -i) shift ;;
        -gi) gi=$2; shift ;;
        -cgi) verb=$1 what=$2; shift ;;
        *) verb=$1 ;;
    esac
    shift
done
[ -w "$here" ] || { echo 'No GPU instances found: Insufficient Permissions'; exit 4; }
hook before

case $verb in
    -lgip)
        rule=+-----------------------------------------------------------------------------+
        printf '%s\n| %-75s |\n' "$rule" 'GPU instance profiles:'
        echo '| GPU   Name             ID    Instances   Memory     P2P    SM    DEC   ENC  |'
        echo '|                              Free/Total   GiB              CE    JPEG  OFA  |'
        echo '|=============================================================================|'
        echo "$profiles" | while read -r id title most memory units _; do
            printf '|   0  MIG %-13s %2d     %d/%d        %-10s No     %-6d 1     0   |\n' \
                "$title" "$id" "$most" "$most" "$memory" "$units"
            printf '| %61d     1     0   |\n%s\n' 1 "$rule"
        done
        ;;
    -lgipp)
        echo "$profiles" | while read -r id _ _ _ _ slices places; do
            if [ "$places" = 0 ]; then word='Placement '; else word=Placements; fi
            printf 'GPU  0 Profile ID %2d %s: {%s}:%d\n' "$id" "$word" "$places" "$slices"
        done
        ;;
    -lgi)
        rule=+-------------------------------------------------------+
        rows=$(for_each list_one)
        [ -n "$rows" ] || none GPU
        printf '%s\n| %-53s |\n' "$rule" 'GPU instances:'
        echo '| GPU   Name             Profile  Instance   Placement  |'
        echo '|                          ID       ID       Start:Size |'
        printf '|=======================================================|\n%s\n' "$rows"
        ;;
    -cgi)
        wanted=${what%:*} at=${what#*:}
        if ! look_up "$wanted" || [ "${starts#*"$at"}" = "$starts" ]; then
            refuse "create a GPU instance on GPU  0 using profile $what" 'create GPU instances' 'Invalid Argument' 2
        fi
        length=$size called=$name
        for_each check_room
        gi=$((8 / length - 1 + at / length))
        echo "$wanted $at" >"$here/$gi"
        capability "gi$gi" $((3 + 9 * gi))
        said=$(printf 'created GPU instance ID %2d on GPU  0 using profile MIG %s (ID %2d)' "$gi" "$called" "$wanted")
        ;;
    -cci)
        [ -e "$here/$gi" ] || none GPU
        read -r profile _ <"$here/$gi"
        look_up "$profile"
        said=$(printf 'created compute instance ID  0 on GPU  0 GPU instance ID %2d using profile MIG %s (ID  0)' "$gi" "$name")
        capability "gi$gi/ci0" $((4 + 9 * gi))
        publish
        ;;
    -dci)
        [ -d "$caps/gi$gi/ci0" ] || none compute
        rm -r "$caps/gi$gi/ci0"
        publish
        said=$(printf 'destroyed compute instance ID  0 from GPU  0 GPU instance ID %2d' "$gi")
        ;;
    -dgi)
        [ -e "$here/$gi" ] || none GPU
        if [ -d "$caps/gi$gi/ci0" ] || [ -e "$here/in-use" ]; then
            refuse "destroy GPU instance ID  $gi from GPU  0" 'destroy GPU instances' 'In use by another client' 19
        fi
        rm -r "${here:?}/$gi" "$caps/gi$gi"
        said=$(printf 'destroyed GPU instance ID %2d from GPU  0' "$gi")
        ;;
    *) exit 2 ;;
esac
hook after
[ -z "$said" ] || echo "Successfully $said"
