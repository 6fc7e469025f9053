# shellcheck shell=bash
# Ordinary users, and the broker under the units that the packages install.
# shellcheck disable=SC2154,SC2016 # lib.sh sets variables, and users' shells expand some.

# as USER COMMAND...
as() { chroot --userspec="$1:$1" --groups="$1" / "${@:2}"; }

# opens USER NODE: says whether the fence and the node's mode let that user through.
opens() {
    case $(as "$1" sh -c ': <"$0"' "$2" 2>&1) in
    *'No such device'*) echo allowed ;;
    *) echo denied ;;
    esac
}

add_users() {
    local uid=2000 name
    for name in ann bo cy; do
        echo "$name:x:$((++uid)):$uid::/:/bin/sh" >>/etc/passwd
        echo "$name:x:$uid:" >>/etc/group
    done
}

three_users_share_a_card_through_the_sandboxed_broker_and_its_restart() {
    local waiter
    chmod 600 /dev/cam1
    mentions "$(as ann devlease hold cam,id=cam0,cam,id=cam1,for=1h --name mine)" cam:cam0
    same "$(opens bo /dev/cam0) $(opens ann /dev/cam0)" 'denied denied'
    mentions "$(as ann devlease run --join mine -- sh -c ': </dev/cam1' 2>&1)" 'No such device'
    mentions "$(as cy devlease evict mine 2>&1)" 'not yours'

    as bo devlease run --name next cam,id=cam0,wait=1h -- sh -c '(: </dev/cam0) 2>&1 || true' >/run/next &
    waiter=$!
    wait_until is_queued
    /usr/libexec/devlease/after-install
    same "$(opens cy /dev/cam0)" denied
    as ann devlease release mine
    wait $waiter
    mentions "$(</run/next)" 'No such device'
    same "$(opens cy /dev/cam0) $(opens ann /dev/cam1)" 'allowed denied'
    chmod 666 /dev/cam1
}

broker_has_gone() { [[ $(systemctl is-active devlease.service) == inactive ]]; }

test_users() {
    prepare add_users
    check three_users_share_a_card_through_the_sandboxed_broker_and_its_restart
}

# Later, so that its idle time passes during other tests.
test_broker_goes() { check wait_until broker_has_gone; }
