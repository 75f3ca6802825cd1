"""Lets Ctrl-C end a call that waits inside the library, without a signal handler of our own.

Python raises KeyboardInterrupt only once the call has returned, but it writes the signal's number
to the wake-up descriptor at once. So the main thread lends that descriptor to a watcher thread for
the length of each such call, and the watcher makes the call return.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# A call that ends by itself this soon after Ctrl-C leaves its communicator working.
_GRACE_S = 0.1


class _Wait:
    __slots__ = ("end", "lender")

    def __init__(self, end: Callable[[], object]) -> None:
        self.end = end
        self.lender: list[int] = []  # the wake-up descriptor to give back, or -1 for none


class _Watcher:
    def __init__(self) -> None:
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.main_thread = threading.main_thread().ident
        self.wait: _Wait | None = None
        self.lock = threading.RLock()  # held to read the pipe and to end a wait
        threading.Thread(target=self._watch, name="libcomm-ctrl-c", daemon=True).start()

    def read_signals(self, wait: _Wait | None) -> bytes:
        """Empties the pipe, and passes the signals on to an event loop that expects them."""
        numbers = b""
        with self.lock, suppress(OSError):
            numbers = os.read(self.reader, 1 << 16)
            if wait and wait.lender and wait.lender[0] != -1:
                os.write(wait.lender[0], numbers)
        return numbers

    def give_back(self, wait: _Wait) -> None:
        try:
            signal.set_wakeup_fd(wait.lender[0])
        except (OSError, ValueError):  # The program has closed its descriptor.
            wait.lender[0] = -1
            signal.set_wakeup_fd(-1)
        self.read_signals(wait)

    def _watch(self) -> None:
        poller = select.poll()
        poller.register(self.reader, select.POLLIN)
        while poller.poll() == [(self.reader, select.POLLIN)]:
            with self.lock:
                wait = self.wait
                is_ctrl_c = signal.SIGINT in self.read_signals(wait)
            # A handler of the program's own may want the call to go on.
            if wait and is_ctrl_c and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._end(wait)

    def _end(self, wait: _Wait) -> None:
        """Tries until the call has returned, as it may not have made its communicator yet."""
        while self.wait is wait:
            time.sleep(_GRACE_S)
            with self.lock:
                if self.wait is wait:
                    wait.end()


_watcher: _Watcher | None = None
_start_lock = threading.Lock()


def _start_watcher() -> _Watcher:
    global _watcher
    with _start_lock:
        _watcher = _watcher or _Watcher()
        return _watcher


def _forget_watcher() -> None:
    global _watcher, _start_lock
    if _watcher:
        os.close(_watcher.reader)
        os.close(_watcher.writer)
    _watcher, _start_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_watcher)


def run(call: Callable[[], int], end: Callable[[], object]) -> int:
    """Returns call(). If Ctrl-C comes while it waits, another thread runs end()."""
    # Any thread's first call starts the watcher, since no thread can be started at exit.
    watcher = _watcher or _start_watcher()
    if threading.get_ident() != watcher.main_thread or watcher.wait:
        return call()
    wait = _Wait(end)
    try:
        try:
            watcher.wait = wait
            try:
                # This runs in C, so no KeyboardInterrupt can come between taking and noting it.
                wait.lender.extend(map(signal.set_wakeup_fd, (watcher.writer,)))
            except ValueError:  # In a program that embeds Python, this thread may get no signals.
                watcher.main_thread = None
            return call()
        finally:
            if wait.lender and wait.lender[0] != -1:
                watcher.give_back(wait)
            elif wait.lender:
                signal.set_wakeup_fd(-1)
            watcher.wait = None
    except BaseException:
        watcher.wait = None
        watcher.read_signals(wait)  # so that this Ctrl-C cannot end a later call
        raise
