"""Imports pycolmap and restores the SIGTERM handler, which its logging library replaces with a stack dump."""

import signal
import threading

import pycolmap

__all__ = ["pycolmap"]

# `getsignal` returns the last handler that Python installed, not the library's.
if threading.current_thread() is threading.main_thread():
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
