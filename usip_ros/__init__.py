"""ROS 2 nodes around `usip_core`."""

import importlib.util
import os
import sys

from usip_core import __version__
from usip_core.errors import format_import_error

__all__ = ["__version__"]

# While Python locates the module of `python -m`, sys.argv[0] is "-m".
if sys.argv[:1] == ["-m"] and not importlib.util.find_spec("rclpy"):
    sys.exit(f"usip_ros: {format_import_error(ModuleNotFoundError(name='rclpy'))}")

# NumPy's matrices are small here, and OpenBLAS's idle workers busy-wait on the stages' cores.
# It reads this variable when NumPy is first imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
