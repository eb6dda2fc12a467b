#!/bin/sh
# The tests compile their stand-in for the NVIDIA driver.
set -eu

if [ ! -x /usr/bin/cc ] || [ ! -f /usr/include/stdio.h ]; then
    apt-get install -y --no-install-recommends gcc libc6-dev
fi
