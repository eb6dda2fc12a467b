"""Saved output of nccl-tests."""

from tests.explain.conftest import answer


def all_reduce(busbw, wrong=0):
    half = f"9000.1 {busbw / 1.75:.2f} {busbw:.2f} {wrong}"
    ranks = "".join(
        f"#  Rank {n} Group 0 Pid 7{n} on n1 device {n} [0x1{n}] NVIDIA H100 80GB HBM3\n"
        for n in range(8)
    )
    return (
        f"# Collective test starting: all_reduce_perf\n# Using devices\n{ranks}"
        "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        f"  8589934592 2147483648 float sum -1 {half} {half}\n"
        f"# Out of bounds values : {wrong} OK\n# Avg bus bandwidth    : {busbw}\n"
    )


def test_a_healthy_run_passes_beside_its_floor(explain_files):
    found = explain_files({"a.log": all_reduce(478)})
    (run,) = found.benchmarks
    assert (found.cause, run.verdict, run.collective, run.ranks) == (
        "none",
        "pass",
        "all_reduce",
        8,
    )
    assert 200 < run.floor < run.peak_busbw == 478


def test_a_slow_run_among_sound_ones_names_its_host_and_row(explain_files):
    found = explain_files({"a.log": all_reduce(478) + all_reduce(120)})
    assert answer(found) == ("low-bandwidth", [], ["n1"])
    assert [run.verdict for run in found.benchmarks] == ["pass", "slow"]
    assert "120.00" in found.evidence[0].text


def test_wrong_values_outrank_speed(explain_files):
    assert explain_files({"a.log": all_reduce(120, wrong=3)}).cause == "wrong-results"


def test_a_run_is_found_after_many_rows_of_another_programs_numbers(explain_files):
    found = explain_files({"a.log": "  1.25  3.50  4.75\n" * 120_000 + all_reduce(478)})
    assert [run.rows for run in found.benchmarks] == [1]
