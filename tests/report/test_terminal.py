import contextlib
import io
import os
import pty
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from preflight.model.report import Conclusion, Verdict
from preflight.model.results import Severity, Status
from preflight.report.terminal import Terminal, closing_text
from preflight.report.wording import headline
from tests.report.pools import ODD_TEXT, finding

ROOT = finding(
    "gpu03.example.net",
    check="mesh.reach",
    summary="gpu03.example.net accepts no connection on ephemeral ports",
    evidence=("3 of 3 peers timed out",),
    fix="Allow all TCP between the nodes.",
)
WARNING = finding(
    "gpu01", check="host.shm", summary="/dev/shm is small", fix="Grow it.", severity=Severity.WARN
)
FAILED = Conclusion(
    verdict=Verdict.FAIL,
    findings=(ROOT, WARNING),
    more_findings=2,
    bad_nodes=("gpu03.example.net",),
    node_count=4,
    duration_s=9.4,
    notes=("No GPU was tested.",),
    report_path="reports/report.html",
    written_by="gpu00",
)
SESSION = """
import sys, time
from tests.report.test_terminal import *
terminal = Terminal(sys.stdout)
terminal.opened("preflight \\u2713")
terminal.waiting("waiting for [red]gpu03")
terminal.finished("gpu.visible", Status.PASS, "8 GPUs [/red] \\x1b]0;title\\x07", 0.3)
terminal.concluded(FAILED)
"""


def printed(act):
    stream = io.StringIO()
    act(Terminal(stream))
    return stream.getvalue()


def test_the_output_ends_with_the_root_cause_its_host_and_its_fix():
    assert printed(lambda terminal: terminal.concluded(FAILED)).splitlines() == [
        "",
        "WARN  host.shm  gpu01: /dev/shm is small",
        "      Fix: Grow it.",
        "2 more findings in the report.",
        "",
        "Note: No GPU was tested.",
        "Report: reports/report.html (on gpu00)",
        "Verdict: FAIL on 4 nodes in 9.4 s. Bad node: gpu03.example.net",
        "",
        "Root cause:",
        "FAIL  mesh.reach  gpu03.example.net accepts no connection on ephemeral ports",
        "      3 of 3 peers timed out",
        "      Fix: Allow all TCP between the nodes.",
    ]


def test_a_pass_ends_with_its_verdict_and_calls_no_warning_a_root_cause():
    passed = Conclusion(verdict=Verdict.PASS, findings=(WARNING,), duration_s=400)
    text = printed(lambda terminal: terminal.concluded(passed))
    assert text.endswith("Grow it.\n\nVerdict: PASS on 1 node in 6 min 40 s, with 1 warning\n")


@pytest.mark.parametrize(
    ("nodes", "summary", "expected"),
    [
        (("n1",), "n10 can't be reached", "n1: n10 can't be reached"),
        (("n1", "n2"), "n1 can't reach n2.", "n1 can't reach n2."),
        (("n1#2",), "n1#2 is slow", "n1#2 is slow"),
        (("n1 (on m)",), "it is slow", "n1 (on m): it is slow"),
        (tuple(f"n{n}" for n in range(500)), "no driver", "n[0-499]: no driver"),
    ],
)
def test_a_finding_names_its_nodes_once(nodes, summary, expected):
    assert headline(finding(*nodes, summary=summary)) == expected


def test_a_log_is_not_flooded_with_waiting():
    text = printed(lambda terminal: [terminal.waiting(f"{n} joined") for n in range(50)])
    assert text == "...     0 joined\n"


def test_odd_text_can_neither_steer_the_terminal_nor_forge_a_line():
    def act(terminal):
        terminal.note(ODD_TEXT)
        terminal.finished(ODD_TEXT, Status.FAIL, ODD_TEXT, 1)
        odd = finding(ODD_TEXT, summary=ODD_TEXT, fix=ODD_TEXT, evidence=(ODD_TEXT,))
        terminal.concluded(replace(FAILED, findings=(odd,), notes=(ODD_TEXT,)))

    lines = printed(act).split("\n")
    assert all(line.isprintable() and not line.startswith("PASS") for line in lines)


def test_lines_from_many_threads_stay_whole():
    def act(terminal):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(terminal.note, ["x" * 100] * 400))

    assert printed(act).splitlines() == ["x" * 100] * 400


def test_a_log_in_an_ascii_locale_gets_plain_lines():
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    script = SESSION + "assert 'rich' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", script], env=env)
    assert output.startswith(b"preflight \\u2713\n...     waiting for [red]gpu03\nPASS    gpu.vis")
    assert b"\x1b" not in output


def test_a_closed_pipe_changes_neither_the_run_nor_its_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", SESSION], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_terminal_gets_colour_and_a_live_line_and_is_left_as_it_was_found():
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "LANG": "C.UTF-8"}
    subprocess.run([sys.executable, "-c", SESSION], stdout=theirs, env=env, check=True, timeout=60)
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 65536):
            output += chunk
    os.close(ours)
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output.decode())
    assert b"\x1b[32mPASS" in output
    assert "waiting for [red]gpu03" in text
    assert "8 GPUs [/red] \\x1b]0;title\\x07" in text
    assert output.rindex(b"\x1b[?25h") > output.rindex(b"\x1b[?25l")
    assert text.endswith("Fix: Allow all TCP between the nodes.\r\n")


@pytest.mark.parametrize("limit", [4096, 300, 160])
@pytest.mark.parametrize("padding", ["", "é" * 5000])
def test_the_termination_text_keeps_the_host_and_the_fix_within_its_limit(limit, padding):
    root = replace(ROOT, summary=ROOT.summary + padding)
    text = closing_text(replace(FAILED, findings=(root, WARNING)), limit)
    assert len(text.encode()) <= limit
    assert "gpu03.example.net accepts" in text
    assert text.endswith("Fix: Allow all TCP between the nodes.\n")
