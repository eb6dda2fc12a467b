#!/bin/sh
# Installs MPICH, and a C compiler for the program that stands in for all_reduce_perf_mpi.
# Debian 12's MPICH 4.0.2 often hangs in MPI_Finalize, and is not what the image ships.
set -eu

prefix="${XDG_CACHE_HOME:-$HOME/.cache}/preflight-testbeds/mpi"
command -v cc >/dev/null || apt-get install -y --no-install-recommends gcc libc6-dev
[ -x "$prefix/bin/mpiexec.hydra" ] ||
    micromamba create -y -q -p "$prefix" -c conda-forge 'mpich=5.0.*'
