# shellcheck shell=bash
# A booking, through a power cut and steps of the real wall clock.

plug_in_scopes() {
    rm -f /dev/scope{0,1}
    mknod /dev/scope0 c 60 100
    mknod /dev/scope1 c 60 101
}

# Nothing syncs the disk after this.
book_just_before_the_power_cut() {
    plug_in_scopes
    devlease book scope=2,for=3h --at 'in 5h' --name lab
}

is_kept_for_the_booking() {
    mentions "$(devlease run scope,for=9h -- true 2>&1)" 'booking lab'
}

a_booking_outlasts_the_power_cut_and_a_clock_that_jumps_past_it() {
    plug_in_scopes
    is_kept_for_the_booking
    date --set '+9 hours'
    devlease run scope,for=9h -- true
    date --set '-9 hours'
    is_kept_for_the_booking
}

awaits_the_booking() { [[ $(devlease status) == *booking=lab* ]]; }

a_waiter_notices_that_the_clock_has_jumped_to_its_booking() {
    devlease run scope=2,booking=lab,wait=9h -- true &
    wait_until awaits_the_booking
    date --set '+5 hours'
    wait $!
    mentions "$(devlease book --json)" '"is_taken_up": true'
    date --set '-5 hours'
}

test_booking_after_power_cut() {
    prepare a_booking_outlasts_the_power_cut_and_a_clock_that_jumps_past_it
    check a_waiter_notices_that_the_clock_has_jumped_to_its_booking
}
