"""Timing the real commands as whole processes. Peak memory is read the Linux way."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    result: dict[str, Any]


def extractor_command(*args: object) -> Measured:
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        command = [sys.executable, "-m", "extractor", *map(str, args), "--json"]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        # The child's own high-water mark: `ru_maxrss` would start from this process's size.
        peak = 0.0
        while os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            peak = max(peak, peak_megabytes(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - began
        process.wait()
        output.seek(0)
        return Measured(seconds, peak, json.load(output))


def peak_megabytes(pid: int | str = "self") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0.0)
