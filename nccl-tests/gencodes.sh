#!/bin/bash
# Prints nvcc's -gencode flags: machine code for every architecture that this nvcc supports, and
# PTX for the newest, which later GPUs can compile.
#
#   gencodes.sh [OLDEST]   leaves out the architectures before OLDEST, such as 60
#   CUDA_ARCHS="80 90"     chooses them instead; "8.0;9.0" and "sm_80,sm_90" mean the same
set -euo pipefail

oldest=${1:-0}
# The list is not in order: nvcc 13.0 puts sm_110 before sm_103.
supported=$(nvcc --list-gpu-code | sed -n 's/^sm_\([0-9]*\)$/\1/p' | sort -n)

read -ra wanted <<<"$(tr ',;\n\r' ' ' <<<"${CUDA_ARCHS:-}")"
chosen=()
for word in "${wanted[@]}"; do
    arch=$(sed 's/^sm_//; s/+PTX$//; s/\.//' <<<"$word")
    if [[ -z $arch ]] || ! grep -qxF -- "$arch" <<<"$supported"; then
        echo "CUDA_ARCHS: this nvcc has no architecture '$word'. It has: ${supported//$'\n'/ }" >&2
        exit 2
    fi
    chosen+=("$arch")
done
if ((${#wanted[@]} == 0)); then
    for arch in $supported; do
        ((arch < oldest)) || chosen+=("$arch")
    done
fi
if ((${#chosen[@]} == 0)); then
    echo "This nvcc has no architecture from sm_$oldest upward. Use a newer CUDA." >&2
    exit 2
fi

for arch in $(printf '%s\n' "${chosen[@]}" | sort -nu); do
    printf -- '-gencode=arch=compute_%s,code=sm_%s ' "$arch" "$arch"
done
printf -- '-gencode=arch=compute_%s,code=compute_%s\n' "$arch" "$arch"
