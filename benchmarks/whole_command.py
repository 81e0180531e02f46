"""The time and peak memory of one command, measured from outside."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class Measured(NamedTuple):
    printed: Any
    seconds: float
    cpu_seconds: float
    megabytes: float
    """A child's peak starts from its parent's, so keep the caller small."""

    def against(self, tenth: "Measured") -> str:
        return (
            f"{self.seconds:.0f} s ({self.cpu_seconds:.1f} s of CPU) and {self.megabytes:.0f} MB. "
            f"Against a tenth of them: {self.cpu_seconds / tenth.cpu_seconds:.1f} times the CPU, "
            f"{self.megabytes / tenth.megabytes:.2f} the memory"
        )


def measure(*arguments: str | Path) -> Measured:
    measured = measure_program("emdash-guard", *arguments, "--json")
    return measured._replace(printed=json.loads(measured.printed))


def measure_program(name: str, *arguments: str | Path) -> Measured:
    command = [Path(sys.executable).with_name(name), *arguments]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    seconds = time.perf_counter() - started
    return Measured(printed, seconds, usage.ru_utime + usage.ru_stime, megabytes)
