"""Starts the installed command as a user would, and reads what it leaves."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
PREFLIGHT = str(BIN / "preflight")
CPU_QUICK = ("--device", "cpu", "--profile", "quick")

_STEERING = re.compile(
    r"(PREFLIGHT|NCCL|GLOO|SLURM|SLURMD|OMPI|PET|TORCHELASTIC|MASTER|PYTEST|CUDA)_"
    r"|(RANK|WORLD_SIZE|RES_OPTIONS)$"
)


def environment(extra=None):
    """This process's environment, less whatever would steer preflight."""
    kept = {name: value for name, value in os.environ.items() if not _STEERING.match(name)}
    kept["PATH"] = f"{BIN}:{kept.get('PATH', os.defpath)}"
    return {**kept, **{name: str(value) for name, value in (extra or {}).items()}}


def preflight(*args, env=None, cwd=None, timeout=120, **options):
    """Runs the command to its end. Give it a ``cwd`` or ``--out`` for its report."""
    return subprocess.run(
        [PREFLIGHT, *map(str, args)],
        env=environment(env),
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, timeout=60, what="the condition"):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come true in {timeout} s"
        time.sleep(0.02)
    return value


class Saved(dict):
    """A report's JSON."""

    @classmethod
    def read(cls, path):
        path = Path(path)
        return cls(json.loads((path / "report.json" if path.is_dir() else path).read_text()))

    @property
    def first(self):
        """The root cause."""
        return self["findings"][0]

    @property
    def failures(self):
        return [finding for finding in self["findings"] if finding["severity"] != "warn"]

    @property
    def states(self):
        return {node["host"]: node["state"] for node in self["nodes"]}

    def check(self, check_id):
        return next(check for check in self["checks"] if check["id"] == check_id)

    def statuses(self, check_id):
        return {result["node"]: result["status"] for result in self.check(check_id)["results"]}

    def measured(self, check_id, name):
        return {
            result["node"]: measurement["value"]
            for result in self.check(check_id)["results"]
            for measurement in result["measurements"]
            if measurement["name"] == name
        }


class Process:
    """A command that runs in the background, in ``folder``, with its output in a file."""

    def __init__(self, command, folder, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log = self.folder / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("wb") as log:
            self.popen = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env=environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def report(self):
        return Saved.read(self.folder / "reports")

    @property
    def own_report(self):
        """That of a node which could not reach node 0."""
        (path,) = (self.folder / "reports").glob("report-*.json")
        return Saved.read(path)

    def wait_for(self, text, timeout=90):
        eventually(lambda: text in self.output or self.popen.poll() is not None, timeout, text)
        assert text in self.output, self.output

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=90):
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"still running after {timeout:.0f} s:\n{self.output}") from None

    def kill(self):
        self.popen.kill()
        self.popen.wait()
