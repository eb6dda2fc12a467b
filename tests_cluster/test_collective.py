"""The job's own collectives work."""

import pytest

from preflight.cluster.rounds.collective import run_collectives
from preflight.cluster.view import Cluster
from preflight.plugin.check import Check
from preflight.plugin.deadline import Deadline


@pytest.mark.check(
    needs=[
        "gpu.runtime",
        "topology.file",
        "host.shm",
        "network.hostname",
        "network.rdma",
        "peers.drift",
        "mesh.mtu",
    ]
)
def test_all_reduce(cluster: Cluster, deadline: Deadline, check: Check) -> None:
    """A process group forms, and all-reduce, all-gather and all-to-all give exact values.

    There is one rank for each GPU, under the job's own settings, and the transport is recorded. If
    the group fails, pairs of nodes are tried to find the one at fault, and the ranks' output is
    read for a known cause. A rank that hangs is killed, and its Python stack is the evidence.
    """
    deadline.extend(7 * cluster.group_deadline_s(len(cluster.members)))
    check.report(run_collectives(cluster))
