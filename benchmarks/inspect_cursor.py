"""The time from a key press to the redrawn screen, in `emdash-guard inspect` on a real terminal.

    python benchmarks/inspect_cursor.py

The text is a saved inspection of the demo model, repeated to the wanted length. A press counts as
done when the terminal has been sent the title of the new token. POSIX only.
"""

import os
import pty
import re
import select
import statistics
import subprocess
import sys
import tempfile
import termios
import time
from itertools import cycle, islice
from pathlib import Path

import psutil

from emdash_guard.dial.inspection import load_inspection, save_inspection

SAVED = Path(__file__).parent.parent / "tests" / "tui" / "demo-inspection.json"
KEYS = {"right": b"\x1b[C", "next dash": b"n", "end, home": b"\x1b[F \x1b[H"}
PRESSES = 40
TITLE = re.compile(rb"Token [\d,]+ of")


def lengthened(length, folder):
    inspection = load_inspection(SAVED)
    words = [token for token in inspection.before.tokens if token.phase == "answer"]
    inspection.passage.tokens, inspection.before = list(islice(cycle(words), length)), None
    save_inspection(inspection, path := Path(folder) / f"{length}.json")
    return path


def press(terminal, key):
    while select.select([terminal], [], [], 0.05)[0]:
        os.read(terminal, 1 << 16)
    started, output = time.perf_counter(), b""
    os.write(terminal, key)
    while not TITLE.search(output):
        if not select.select([terminal], [], [], 60)[0]:
            sys.exit("The screen did not change.")
        output += os.read(terminal, 1 << 16)
    return 1000 * (time.perf_counter() - started)


def pressed(terminal, keys, pid):
    """Each press's time, and the app's mean CPU time, which other work on the machine leaves be."""
    process = psutil.Process(pid)
    before = sum(process.cpu_times()[:2])
    times = [press(terminal, key) for key in islice(cycle(keys.split()), PRESSES)]
    return times, 1000 * (sum(process.cpu_times()[:2]) - before) / PRESSES


def timings(path, columns, rows):
    terminal, child = pty.openpty()
    termios.tcsetwinsize(child, (rows, columns))
    command = [Path(sys.executable).with_name("emdash-guard"), "inspect", path]
    with subprocess.Popen(command, stdin=child, stdout=child, stderr=child) as app:
        try:
            press(terminal, b"")
            time.sleep(2)
            return {name: pressed(terminal, keys, app.pid) for name, keys in KEYS.items()}
        finally:
            app.kill()


def main():
    with tempfile.TemporaryDirectory() as folder:
        short, long = lengthened(100, folder), lengthened(5000, folder)
        for size in ((80, 24), (160, 44)):
            base, found = timings(short, *size), timings(long, *size)
            for name, (times, cpu) in found.items():
                median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
                ratio = median / statistics.median(base[name][0])
                print(
                    f"{size[0]}x{size[1]} {name:>9}: median {median:.0f} ms, 95th percentile "
                    f"{slow:.0f} ms, CPU {cpu:.0f} ms, {ratio:.2f}x the time at 100 tokens"
                )


if __name__ == "__main__":
    main()
