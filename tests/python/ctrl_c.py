"""Sends this process SIGINT at a moment when its main thread is inside the library."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager

from libcomm import _interrupts


@contextmanager
def pressed(calls_before=0, afterwards=lambda: None, handler=signal.default_int_handler):
    """The signal comes in the block's first call that may wait, after `calls_before` others."""
    gc.collect()  # A finalizer's call must not be counted.
    run, calls = _interrupts.run, []

    def press():
        entering.wait()
        os.kill(os.getpid(), signal.SIGINT)
        afterwards()

    def run_and_press(call, end):
        if threading.current_thread() is not threading.main_thread():
            return run(call, end)
        calls.append(call)
        if len(calls) != calls_before + 1:
            return run(call, end)

        def announce_and_call():
            entering.set()  # The presser gets the GIL only when the library's call releases it.
            return call()

        return run(announce_and_call, end)

    entering, interval = threading.Event(), sys.getswitchinterval()
    previous = signal.signal(signal.SIGINT, handler)
    sys.setswitchinterval(1000)
    time.sleep(0.02)  # lets threads take the GIL that began to wait under the old interval
    threading.Thread(target=press, daemon=True).start()
    _interrupts.run = run_and_press
    try:
        yield
    finally:
        _interrupts.run = run
        sys.setswitchinterval(interval)
        signal.signal(signal.SIGINT, previous)


@contextmanager
def interrupted(calls_before=0):
    """The block must end with KeyboardInterrupt."""
    try:
        with pressed(calls_before):
            yield
    except KeyboardInterrupt:
        return
    raise AssertionError("there was no KeyboardInterrupt")
