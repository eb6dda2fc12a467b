"""Real torchrun jobs on lab hosts, each broken in one way and then explained from its logs."""

import json
from pathlib import Path

import pytest

from tests.kit import BIN, eventually, preflight

pytestmark = pytest.mark.lab

JOB = Path(__file__).with_name("broken_job.py")


def torchrun(lab, host, fault="none", culprit=-1, *, master="node0", patience=60, env=None):
    (ready := lab.folder / "ready").mkdir(exist_ok=True)
    return host.spawn(
        BIN / "torchrun",
        f"--nnodes={len(lab.all)}",
        f"--node-rank={lab.all.index(host)}",
        f"--master-addr={master}",
        "--master-port=29500",
        f"--rdzv-conf=timeout={patience}",
        *(JOB, fault, culprit),
        env={"READY_FOLDER": ready, **(env or {})},
    )


def explain(lab, processes):
    (logs := lab.folder / "logs").mkdir()
    for number, process in enumerate(processes):
        (logs / f"{number}.log").write_text(process.output)
    found = json.loads(preflight("explain", "--json", logs).stdout)
    return found["cause"], found["ranks"], found["hosts"]


def run_to_the_end(lab, *args, **options):
    processes = [torchrun(lab, host, *args, **options) for host in lab.all]
    for process in processes:
        process.wait()
    return explain(lab, processes)


def test_an_exception_on_one_node_outranks_the_closed_connection_on_the_other(lab):
    lab.hosts(2)
    assert run_to_the_end(lab, "raises", 1) == ("user-exception", [1], ["node1"])


@pytest.mark.slow
def test_a_full_disk_is_named(lab):
    lab.hosts(1)
    assert run_to_the_end(lab, "fills-disk", 0) == ("disk-full", [0], ["node0"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("sleeps", "straggler-rank"), ("never-joins", "store-timeout")]
)
def test_a_rank_is_shown_by_its_silence(lab, fault, cause):
    processes = [torchrun(lab, host, fault, 1) for host in lab.hosts(3)]
    for place in (0, 2):
        processes[place].wait()
    assert explain(lab, processes)[:2] == (cause, [1])


@pytest.mark.slow
def test_a_rank_that_sends_more_than_the_others_is_a_mismatch(lab):
    lab.hosts(3)
    found = run_to_the_end(lab, "sends-more", 2, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    assert found == ("collective-mismatch", [2], ["node2"])


@pytest.mark.slow
def test_a_firewall_that_leaves_only_the_store_port_open(lab):
    for host in lab.hosts(2):
        rule = (
            "iif eth0 tcp flags syn / syn,ack tcp dport != 29500 reject with icmpx host-unreachable"
        )
        host.nft(f"table inet t {{\nchain c {{\ntype filter hook input priority 0;\n{rule}\n}}\n}}")
    processes = [torchrun(lab, host) for host in lab.all]
    eventually(lambda: any(each.popen.poll() for each in processes), 90, "a node gives up")
    assert explain(lab, processes)[0] == "peer-unreachable"


@pytest.mark.slow
def test_host_names_that_resolve_to_loopback(lab):
    for host in lab.hosts(2):
        host.resolve(host.name, "127.0.1.1")
    processes = [torchrun(lab, host, master=lab.all[0].address) for host in lab.all]
    eventually(lambda: any(each.popen.poll() for each in processes), 90, "a node gives up")
    assert explain(lab, processes)[0] == "wrong-interface"


@pytest.mark.slow
def test_a_taken_port(lab):
    (host,) = lab.hosts(1)
    listen = "import socket,time; s=socket.create_server(('',29500)); print('up'); time.sleep(99)"
    host.spawn(BIN / "python", "-uc", listen).wait_for("up")
    assert run_to_the_end(lab)[0] == "port-in-use"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("node", "master", "cause"),
    [
        (0, "node0", "store-timeout"),
        (1, "node0", "store-unreachable"),
        (1, "nod0", "name-resolution"),
    ],
)
def test_a_node_that_meets_nobody(lab, node, master, cause):
    process = torchrun(lab, lab.hosts(2)[node], master=master, patience=2)
    process.wait()
    assert explain(lab, [process]) == (cause, [], [])
