"""The process between the command and the script. It is outside the guard, and runs none of the script's code.

It finds a guard that holds, relays the script's requests, keeps the time limit, and in the end kills all that the
script has started. `python -m` this, with the scratch folder and a pipe that closes when the command ends.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from ...runtime import log
from ..guards import Guard, guards_to_try
from ..guards.libc import call
from ..messages import BAD_WRITES, CLOCK, NEEDS_COPIES, NO_GUARD, Render
from ..network.relay import Relay
from ..request import ScriptRequest
from ..scratch import Scratch
from . import worker

# How long a script may take to notice that its time is up, before it is killed.
_SECONDS_OF_GRACE = 10
# For our own work around a run: importing PyTorch, and adding up.
_LEAST_SECONDS_OF_OURS = 600
_SECONDS_BETWEEN_LOOKS = 0.02
_ADOPT_ORPHANS = 36


def main(scratch: Scratch, lifeline: int) -> NoReturn:
    """End with the status of the script's process, or as it was ended."""
    request, render = pickle.loads(scratch.request.read_bytes())
    if sys.platform == "linux":
        call("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)
    status = _Supervisor(request, render, scratch, lifeline).run()
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


class _Supervisor:
    def __init__(self, request: ScriptRequest, render: Render, scratch: Scratch, lifeline: int) -> None:
        self._request, self._render, self._scratch, self._lifeline = request, render, scratch, lifeline
        self._relay = Relay(scratch)

    def run(self) -> int:
        """Run the script under the first guard that holds, and return its status."""
        guards: list[Guard | None] = [None] if self._request.unguarded else [*guards_to_try()]
        for guard in guards:
            written: set[str] = set()
            log.debug(__spec__.name, "starting the script with the guard: %s", guard and guard.value)
            status = self._run_worker(guard, written)
            while status in (NEEDS_COPIES, *BAD_WRITES) and set(self._scratch.opened_read_only.entries()) - written:
                written |= set(self._scratch.opened_read_only.entries())
                print(f"dry-run: starting again, with a private copy of {', '.join(sorted(written))}", file=sys.stderr)
                self._scratch.withheld.clear()
                status = self._run_worker(guard, written)
            if status != NO_GUARD:
                return status
        return NO_GUARD

    def _run_worker(self, guard: Guard | None, written: set[str]) -> int:
        events, report = os.pipe()
        if (process := os.fork()) == 0:
            try:
                for descriptor in events, self._lifeline, self._relay.fileno():
                    os.close(descriptor)
                worker.main(self._request, self._render, self._scratch, guard, written, report)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        try:
            return self._watch(process, events)
        finally:
            _kill_descendants(self._scratch)
            os.close(events)
            os.close(report)

    def _watch(self, process: int, events: int) -> int:
        """Serve a worker until it ends. With `--fit`, each of its forks has the time limit for itself."""
        seconds, relay = self._request.limits.seconds, self._relay.fileno()
        timed, deadline, is_running = process, time.monotonic() + max(seconds, _LEAST_SECONDS_OF_OURS), False
        while True:
            ready, _, _ = select.select([events, self._lifeline, relay], [], [], _SECONDS_BETWEEN_LOOKS)
            if self._lifeline in ready:
                self._abandon()
            if relay in ready:
                self._relay.handle_request()
            if events in ready:
                is_running, timed = CLOCK.unpack(os.read(events, CLOCK.size))
                deadline = time.monotonic() + (seconds if is_running else max(seconds, _LEAST_SECONDS_OF_OURS))
            ended, status = os.waitpid(process, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            if time.monotonic() > deadline:
                if not is_running:
                    self._scratch.killed.add(timed)
                with suppress(ProcessLookupError):
                    os.kill(timed, signal.SIGXCPU if is_running else signal.SIGKILL)
                deadline, is_running = time.monotonic() + _SECONDS_OF_GRACE, False

    def _abandon(self) -> NoReturn:
        """The command was interrupted or killed, and may be unable to clean up."""
        _kill_descendants(self._scratch)
        self._scratch.remove()
        os._exit(1)


def _kill_descendants(scratch: Scratch) -> None:
    """Also those that have left the session. A process may start another while it is being killed."""
    while living := _living_descendants(scratch):
        for process in living:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(living, timeout=1)


def _living_descendants(scratch: Scratch) -> list[psutil.Process]:
    found = psutil.Process().children(recursive=True)
    if sys.platform != "linux":
        # Orphans do not come back to this process there, so they are known by their environment.
        others = [process for process in psutil.process_iter(["environ"]) if process.pid != os.getpid()]
        found += [
            process for process in others if (process.info["environ"] or {}).get("TMPDIR") == str(scratch.temporary)
        ]
    return [process for process in found if _can_be_killed(process)]


def _can_be_killed(process: psutil.Process) -> bool:
    try:
        process.send_signal(0)
    except psutil.Error:
        return False
    return True


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), int(sys.argv[2]))
