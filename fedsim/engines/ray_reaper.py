"""A program that clears up after a private Ray whose owner was killed outright.

It waits for the end of its standard input, which comes when the owner dies. Ray's agents would
outlive that by a minute, and its folder, to which rows may have been spilled, for good.
"""

import os
import shutil
import sys
from contextlib import suppress


def reap(folder: str) -> None:
    import psutil  # only now, to leave the cores to Ray as it starts

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            arguments, inside = process.cmdline(), folder + os.sep
            if arguments[:1] and arguments[0].startswith("ray::"):  # it has renamed itself
                logs = os.path.realpath(folder) + os.sep
                is_ours = any(each.path.startswith(logs) for each in process.open_files())
            else:
                is_ours = any(each.startswith("--") and f"={inside}" in each for each in arguments)
            if is_ours:
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    reap(sys.argv[1])
