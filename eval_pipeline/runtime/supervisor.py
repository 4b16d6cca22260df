"""Running a command in a child process, so that a plugin cannot choose its exit code.

`os._exit(0)`, or native code that exits, would otherwise read as a pass.
"""

import contextlib
import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable

_INTERRUPTS = frozenset((signal.SIGINT, signal.SIGTERM))
_FORWARDED_INTERRUPT = signal.SIGURG  # otherwise unused, and ignored by default
_NO_EXIT_CODE = 255


def fork_supervised(default_exit_code: int) -> Callable[[int], None]:
    """Fork, and return only in the child. Call it before any thread starts.

    The parent forwards interrupts and exits when the child does. The child dies with the parent.

    Args:
        default_exit_code: The parent's exit code if the child ends without setting one.

    Returns:
        A function that sets the parent's exit code.
    """
    exit_code = mmap.mmap(-1, 1)
    exit_code[0] = _NO_EXIT_CODE
    read_end, write_end = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_INTERRUPTS, _FORWARDED_INTERRUPT})
    if child_pid := os.fork():
        for number in _INTERRUPTS:
            signal.signal(number, lambda *_: os.kill(child_pid, _FORWARDED_INTERRUPT))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = None
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be inherited as ignored
            status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
        if exit_code[0] != _NO_EXIT_CODE:
            os._exit(exit_code[0])
        with contextlib.suppress(OSError):
            cause = f"signal {-status}" if status and status < 0 else f"exit code {status}"
            print(f"error: the process ended with {cause} before it finished", file=sys.stderr)
        os._exit(default_exit_code)
    os.close(write_end)
    threading.Thread(target=_kill_on_parent_exit, args=[read_end], daemon=True).start()
    _handle_forwarded_interrupts()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return lambda code: exit_code.__setitem__(0, code)


def _kill_on_parent_exit(read_end: int) -> None:
    os.read(read_end, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _handle_forwarded_interrupts() -> None:
    """Ctrl-C reaches both processes, and must count once: a second interrupt skips saving."""
    read_end, write_end = os.pipe()
    os.set_blocking(read_end, False)
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)

    def read_received_signals() -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(read_end, 4096)
        return b""

    def handle_interrupt(*_: object) -> None:
        if _INTERRUPTS.isdisjoint(read_received_signals()):
            try:
                signal.raise_signal(signal.SIGINT)
            finally:
                read_received_signals()

    signal.signal(_FORWARDED_INTERRUPT, handle_interrupt)
