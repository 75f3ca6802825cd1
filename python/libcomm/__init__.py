"""Collective communication on NumPy, CuPy, Numba and PyTorch arrays, without copies."""

from ._communicator import Communicator, group, unique_id
from ._library import Error
from ._library import version as _version

__all__ = ["Communicator", "Error", "group", "unique_id"]
__version__ = _version()
