#!/bin/bash
# Prints the targets that a program or library holds, one sm_90 or compute_120 a line, and fails
# if one that the given -gencode flags ask for is missing.
#
#   targets.sh FILE [GENCODE...]
set -euo pipefail

file=${1:?usage: targets.sh FILE [GENCODE...]}
shift

# cuobjdump names each piece of code, so a target comes up many times. It calls PTX sm_N too.
targets=$(
    cuobjdump --list-elf "$file" | sed -n 's/.*\.sm_\([0-9]*[af]\?\)\.cubin$/sm_\1/p' | sort -uV
    cuobjdump --list-ptx "$file" 2>/dev/null |
        sed -n 's/.*\.sm_\([0-9]*[af]\?\)\.ptx$/compute_\1/p' | sort -uV
)
for flag in "$@"; do
    if ! grep -qxF -- "${flag##*code=}" <<<"$targets"; then
        echo "$file holds no code for ${flag##*code=}, only for: ${targets//$'\n'/ }" >&2
        exit 1
    fi
done
echo "$targets"
