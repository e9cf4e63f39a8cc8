"""The lifecycle of a node's process: initialize, spin, and exit without a traceback."""

import argparse
import itertools
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, Protocol

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.logging import get_logger
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.signals import SignalHandlerOptions

from usip_core.errors import InputError, format_error, logger
from usip_ros.host.parameters import check_parameter_names
from usip_ros.host.transport import configure_transport

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Worker(Protocol):
    """`run_loop` has its own thread, so that parameter services and diagnostics stay responsive."""

    stop_event: threading.Event

    @property
    def nodes(self) -> Sequence[Node]: ...

    def run_loop(self) -> None:
        """Run until `stop_event` is set. Returning earlier ends the process with status 0."""


class WorkerNode(Node):
    """A worker that is a single node."""

    def __init__(self, name: str, overrides: list[Parameter]) -> None:
        super().__init__(name, parameter_overrides=overrides)
        self.stop_event, self.nodes = threading.Event(), [self]


class _RosoutHandler(logging.Handler):
    """Forwards the warnings of usip_core to /rosout."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(record.getMessage())


def parse_node_arguments() -> tuple[dict[str, Any], list[str]]:
    """Return the parameters in `--overrides JSON`, and the other arguments before `--ros-args`.

    Launch files use it: a parameter file that names the node would override ROS arguments.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--overrides", type=json.loads, default={})
    words = itertools.takewhile(lambda word: word != "--ros-args", sys.argv[1:])
    parsed, others = parser.parse_known_args(list(words))
    return parsed.overrides, others


def run_worker(name: str, make_worker: Callable[[list[Parameter]], Worker]) -> None:
    """Spin the worker's nodes. Exit with 0 on SIGINT or SIGTERM, and with 1 on invalid input."""
    signals: list[int] = []
    for signal_number in _STOP_SIGNALS:
        # Only record it: an exception from the handler could interrupt an import or a kernel.
        signal.signal(signal_number, lambda caught, _: signals.append(caught))
    try:
        with configure_transport():
            _initialize_ros()
            overrides = parse_node_arguments()[0]
            worker = make_worker([Parameter(key, value=value) for key, value in overrides.items()])
        for node in worker.nodes:
            check_parameter_names(node)
        logger.addHandler(_RosoutHandler(worker.nodes[0]))
        _spin_nodes(worker, signals)
    except (InputError, OSError) as error:
        get_logger(name).fatal(str(error))
        sys.exit(1)
    finally:
        # ros2 launch sends its own SIGINT after the terminal's.
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        rclpy.try_shutdown()


def _initialize_ros() -> None:
    try:
        # ROS would parse any other argument that contains := as a remapping.
        words = itertools.dropwhile(lambda word: word != "--ros-args", sys.argv)
        rclpy.init(args=[sys.argv[0], *words], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise InputError(f"ROS cannot start: {format_error(error, 600)}") from error


def _spin_nodes(worker: Worker, signals: list[int]) -> None:
    outcome = ThreadPoolExecutor(1).submit(worker.run_loop)
    executor = SingleThreadedExecutor()
    for node in worker.nodes:
        executor.add_node(node)
    try:
        while not signals and not outcome.done():
            executor.spin_once(timeout_sec=0.1)
    finally:
        worker.stop_event.set()
        wait([outcome], timeout=2.0)
    if not outcome.done():
        # The worker is still importing or compiling, so a normal exit would wait for it.
        os._exit(0)
    for node in worker.nodes:
        node.destroy_node()
    outcome.result()
