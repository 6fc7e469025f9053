# shellcheck shell=bash
# What `make fuzz` needs. scripts/setup runs this.

setup_fuzz() {
    apt_install g++ jq libclang-rt-14-dev
}
