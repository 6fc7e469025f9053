#!/bin/sh
# Stands in for nvidia-smi, with the answers in the folder /smi of the machine that it is part of.
smi=${0%/usr/bin/*}/smi

# In a container it lists the cards whose nodes are there, from the lines that tests append below.
if [ ! -d "$smi" ]; then
    while read -r _ word minor uuid; do
        if [ "$word" = card: ] && [ -c "/dev/nvidia$minor" ]; then echo "GPU $minor: Card (UUID: $uuid)"; fi
    done <"$0"
    exit
fi

echo "$*" >>"$smi/calls"
card=$(echo "$*" | sed -n 's/.*-i \([^ ]*\).*/\1/p' | tr , '|')
# `fault` runs if the card in `faulty` is among those asked about.
if [ -e "$smi/fault" ] && grep -Eqi "${card:-.}" "$smi/faulty"; then
    # shellcheck source=/dev/null
    . "$smi/fault"
fi

case $1 in
    -L) cat "$smi/list" ;;
    -q) cat "$smi/report" ;;
    --query-compute-apps=*) grep -Ei "gpu_bus_id|$card" "$smi/apps" ;;
    mig) exec "$smi/mig/run" "$@" ;;
    topo) cat "$smi/topo" ;;
    --query-gpu=*)
        awk -F', ' -v asked="${1#*=}" -v card="$card" '
            NR == 1 {
                for (i = 1; i <= NF; i++) { split($i, words, " "); column[words[1]] = i }
                count = split(asked, fields, ",")
                for (i = 1; i <= count; i++) if (!(fields[i] in column)) {
                    printf "Field \"%s\" is not a valid field to query.\n\n", fields[i]
                    exit 2
                }
            }
            NF && (NR == 1 || tolower($0) ~ card) {
                for (i = 1; i <= count; i++) printf "%s%s", $column[fields[i]], i < count ? ", " : "\n"
            }' "$smi/query"
        ;;
    *) exit 2 ;;
esac
exit
