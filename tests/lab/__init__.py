"""The fault lab: real hosts in network namespaces, on one bridge with no way out.

@pytest.mark.lab
def test_a_cut_link_is_named(lab):
    hosts = lab.hosts(3)
    lab.cut(hosts[1], hosts[2])
    run = lab.run(*CPU_QUICK)
    assert run.report.first["nodes"] == ["node1", "node2"]
"""

from tests.lab.hosts import Host, unavailable
from tests.lab.lab import Lab, Run

__all__ = ["Host", "Lab", "Run", "unavailable"]
