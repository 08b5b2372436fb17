"""Every GPU test and benchmark, within ten minutes: `python -m benchmarks.gpu`.

A part that fails, or that is stopped at its limit, is named at the end, and the others still run.
"""

import os
import signal
import subprocess
import sys
import time

from ffkit.cli.output import print_table
from ffkit.system.cuda import get_cuda_error

TOTAL_SECONDS = 590
# Each part's share of the time. Unused time goes to the later parts.
PARTS = {
    "pytest -m gpu -q -n 4 --dist load": 4,
    "benchmarks.gpu_extraction": 4,
    "benchmarks.training": 4,
    "benchmarks.backbone": 3,
}


def run_part(part: str, seconds: float) -> str:
    process = subprocess.Popen([sys.executable, "-m", *part.split()], process_group=0)
    try:
        return "failed" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "stopped"
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)  # with its workers and compilers
            process.wait()


def main() -> None:
    deadline, shares, rows = time.monotonic() + TOTAL_SECONDS, sum(PARTS.values()), []
    if problem := get_cuda_error():
        raise SystemExit(f"This needs a GPU, and {problem}.")
    for part, share in PARTS.items():
        print(f"\n{part}", flush=True)
        start_time = time.monotonic()
        rows.append(
            (
                part,
                run_part(part, (deadline - start_time) * share / shares),
                round(time.monotonic() - start_time),
            )
        )
        shares -= share
    print_table(("part", "outcome", "seconds"), rows)
    raise SystemExit(any(row[1] != "done" for row in rows))


if __name__ == "__main__":
    main()
