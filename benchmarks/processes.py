"""Driving measurements that each have a process, so that a crash does not hide the others."""

import json
import statistics
import subprocess
import sys


class Process:
    """A `measure.Subject`, and the figures that it has given. If it dies, it gives no more."""

    def __init__(self, *arguments):
        self.child = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.measure", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.figures, self.alive, self._loaded = {}, True, False

    def _reply(self):
        reply = next((json.loads(line) for line in self.child.stdout if line[0] == "{"), None)
        self.alive = reply is not None
        return reply or {}

    def load(self):
        if not self._loaded:
            self._loaded = True
            self._reply()

    def ask(self, *request):
        self.load()
        if not self.alive:
            return {}
        print(json.dumps(request), file=self.child.stdin, flush=True)
        return self._reply()

    def record(self, *request):
        self.figures |= self.ask(*request)

    def close(self):
        self.child.kill()
        self.child.wait()


def time_eager(processes, turns=5):
    """Gives each process the median of its rounds, for which they take turns."""
    rounds = [[process.ask("eager") for process in processes] for _ in range(turns)]
    for process, replies in zip(processes, zip(*rounds, strict=True), strict=True):
        if process.alive:
            process.figures["eager"] = statistics.median(reply["eager"] for reply in replies)
