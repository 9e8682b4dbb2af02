"""The peak memory of a `comfy-int8` command, on Linux.

python benchmarks/memory.py FOLDER   converts a random MLC cache of 13.5 GB, which it writes there
"""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from random_mlc import llama_7b, write_cache


class Peak(NamedTuple):
    seconds: float
    resident: int
    unmapped: int  # sampled every 20 ms


def peak_of_command(*words: object) -> Peak:
    start, peaks = time.perf_counter(), {"VmHWM": 0, "RssAnon": 0}
    command = [sys.executable, "-m", "comfy_int8", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                key, _, value = line.partition(":")
                if key in peaks:
                    peaks[key] = max(peaks[key], 1024 * int(value.split()[0]))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Peak(time.perf_counter() - start, *peaks.values())


if __name__ == "__main__":
    index = write_cache(llama_7b(), Path(sys.argv[1]))
    print(peak_of_command("quantize", index, index.with_name("int8.safetensors")))
