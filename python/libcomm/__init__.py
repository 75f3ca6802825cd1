"""Collective communication on NumPy, CuPy, Numba and PyTorch arrays, without copies."""

from ._communicator import Communicator, group
from ._library import Error, unique_id
from ._library import version as _version
from ._moe import MoE
from ._window import Window

__all__ = ["Communicator", "Error", "MoE", "Window", "group", "unique_id"]
__version__ = _version()
