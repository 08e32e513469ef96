"""Starting the second process that runs formula_worker.py, and asking it."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

MAX_SECONDS = 5.0  # of CPU time, to parse one formula or to compare two
_PROGRAM = Path(__file__).with_name("formula_worker.py")


class FormulaProcess:
    """The process that runs math-verify. It is slow to start, so all reports share one."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start anew, as a forked process must: what was running belongs to its parent."""
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def ask(self, *formulas: str) -> Any:
        """Return one formula's fingerprint, or whether two are equal, as parsed JSON.

        That is None if the process ran out of time or memory. The next request starts a new one.
        """
        with self._lock:
            try:
                return self._exchange(json.dumps([MAX_SECONDS, *formulas]))
            except BaseException:  # after Ctrl-C, the next request would get this one's reply
                self.close()
                raise

    def _exchange(self, request: str) -> Any:
        process = self._process
        if process is None or process.poll() is not None:
            process = self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        print(request, file=process.stdin, flush=True)
        if reply := process.stdout.readline():
            return json.loads(reply)
        status = process.wait()
        if status != -signal.SIGPROF:
            raise RuntimeError(f"math-verify's process ended with the status {status}.")
        return None

    def _start(self) -> "subprocess.Popen[str]":
        self.close()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", str(_PROGRAM)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            text=True,
            process_group=0,  # Ctrl-C is for this process, which then ends that one
        )
        assert process.stdout is not None
        if "ready\n" not in process.stdout:  # this reads up to that line, or to the end
            raise ImportError(
                "math-verify did not start, for the reason above. In a clone of pydecode, run: "
                'pip install --upgrade ".[report]"'
            )
        return process

    def close(self) -> None:
        """End the process, if there is one."""
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


SHARED_PROCESS = FormulaProcess()
atexit.register(SHARED_PROCESS.close)
os.register_at_fork(after_in_child=SHARED_PROCESS.forget)
