# ruff: noqa: E501
"""Lines as PyTorch, NCCL and the launchers print them, for logs of our own."""

from dataclasses import dataclass


@dataclass
class Job:
    cause: str
    ranks: list
    hosts: list
    files: dict


def job(cause, ranks, hosts, *parts, **files):
    files = files or {"job": parts}
    return Job(
        cause, ranks, hosts, {f"{n.replace('_', '-')}.log": text(p) for n, p in files.items()}
    )


def text(parts):
    if isinstance(parts, str):
        return parts.rstrip("\n") + "\n"
    return "".join(map(text, parts))


def prefixed(prefix, *parts):
    return "".join(f"{prefix}{line}\n" for line in text(parts).splitlines())


def steps(count=5, first=100):
    return [f"step {n} | loss: 2.{n} | lr 3e-4" for n in range(first, first + count)]


def raised(rank, *error):
    """With no rank, as torch printed it before 2.2."""
    lines = [
        "Traceback (most recent call last):",
        '  File "/srv/train.py", line 88, in <module>',
        "    main()",
        *error,
    ]
    return prefixed("" if rank is None else f"[rank{rank}]: ", lines)


def nccl_error(
    rank,
    last,
    kind="ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.",
):
    error = "torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/NCCLUtils.hpp:275, unhandled system error (run with NCCL_DEBUG=INFO for details)"
    return raised(rank, error, kind, "Last error:", last)


def peer_gone(rank, peer="10.0.0.9"):
    kind = "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."
    return nccl_error(rank, f"socketProgress: Connection closed by remote peer {peer}<40112>", kind)


def timeout(rank, seq=812, op="ALLREDUCE", numel=4096, member=None, at="10:20:00"):
    return f"[rank{rank}]:[E611 {at}.118204771 ProcessGroupNCCL.cpp:616] [Rank {rank if member is None else member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn={numel}, NumelOut={numel}, Timeout(ms)=600000) ran for 600014 milliseconds before timing out."


def old_timeout(rank, seq=812, op="ALLREDUCE"):
    return f"[E ProcessGroupNCCL.cpp:821] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, Timeout(ms)=1800000) ran for 1805926 milliseconds before timing out."


def in_group(rank, member, group, seq):
    return f"[rank{rank}]:[E611 10:20:00.218204771 ProcessGroupNCCL.cpp:1785] [PG ID 2 PG GUID {group} Rank {member}] Exception (either an error or timeout) detected by watchdog at work: {seq}, last enqueued NCCL work: {seq}, last completed NCCL work: {seq - 1}."


def dump_signal(rank, enqueued, completed):
    return f"[rank{rank}]:[E611 10:20:01.110956967 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout from  rank 1 and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is most likely caused by incorrect usages of collectives, e.g., wrong sizes used across ranks."


def info(host, local, message):
    return f"{host}:{700 + local}:{800 + local} [{local}] NCCL INFO {message}"


def warn(host, local, message, source="misc/socket.cc:533"):
    return f"\n{host}:{700 + local}:{800 + local} [{local}] {source} NCCL WARN {message}"


def started(host, first, count, world, interface="eth0:10.0.0.1"):
    return [
        [
            info(host, local, f"Bootstrap : Using {interface}<0>"),
            info(
                host,
                local,
                f"comm 0x55d1 rank {first + local} nranks {world} cudaDev {local} nvmlDev {local} busId {local + 1}b000 commId 0x3e - Init START",
            ),
        ]
        for local in range(count)
    ]


def torchrun_ended(host, failed, code=1, first=0, count=4, at="10:20:05"):
    """``failed`` holds global ranks, with the one that torchrun calls the root cause first."""

    def entry(place, rank):
        return [
            f"[{place}]:",
            f"  time      : 2025-06-11_{at}",
            f"  host      : {host}",
            f"  rank      : {rank} (local_rank: {rank - first})",
            f"  exitcode  : {code} (pid: {700 + rank - first})",
            "  error_file: <N/A>",
            "  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html",
        ]

    start = f"0611 {at}.004000 650 torch/distributed/elastic/multiprocessing/api.py:897]"
    return [
        [f"W{start} Sending process {700 + n} closing signal SIGTERM" for n in range(count) if first + n not in failed],
        f"E{start} failed (exitcode: {code}) local_rank: {failed[0] - first} (pid: {700 + failed[0] - first}) of binary: /usr/bin/python",
        agent_raised("    raise ChildFailedError(", "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        "=" * 60, "train.py FAILED", "-" * 60, "Failures:",
        [entry(place, rank) for place, rank in enumerate(failed[1:], 1)] or "  <NO_OTHER_FAILURES>",
        "-" * 60, "Root Cause (first observed failure):", entry(0, failed[0]), "=" * 60,
    ]  # fmt: skip


def agent_raised(*error):
    return raised(
        None,
        '  File "/usr/lib/python3/torch/distributed/launcher/api.py", line 269, in launch_agent',
        *error,
    )
