"""Runs a node in a fork of a server that has already loaded torch and the kernels."""

import os
import runpy
import sys


def run_forked(program, arguments, environment, log_path):
    """Run `program`, a module's name or a script's Path, with its output in `log_path`."""
    os.environ.clear()
    os.environ.update(environment)
    with open(log_path, "wb") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    if isinstance(program, str):
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(program), run_name="__main__")
