"""The test process is an ordinary ROS 2 program with default DDS settings."""

import itertools
import multiprocessing
import os
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray
from forked_nodes import run_forked
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.qos import QoSProfile
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import PointCloud2

from usip_ros.harness.processes import build_node_command, spawn_node
from usip_ros.host.subscription import RELIABILITY_POLICIES

_namespace_ids = itertools.count()
_FORKS = multiprocessing.get_context("forkserver")


class RosGraph:
    """One namespace, which holds the test's node and the nodes under test."""

    def __init__(self, stack, log_directory):
        self.namespace = f"/test_{os.getpid()}_{next(_namespace_ids)}"
        self.node = rclpy.create_node("tester", namespace=self.namespace)
        stack.callback(self.node.destroy_node)
        self._stack, self._log_directory = stack, log_directory
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._reports = self.collect_messages(DiagnosticArray, "/diagnostics")

    def start_node(self, name, parameters=None, arguments=()):
        """Start a node by a fork. A test of a process's start, memory or exit uses `spawn_node`."""
        module, *arguments = build_node_command(name, self.namespace, parameters, arguments)
        return self._fork_program(name, module, arguments)

    def spawn_node(self, name, parameters=None, **options):
        """Return the Popen of a node in a new interpreter."""
        log = self._stack.enter_context((self._log_directory / name).open("wb"))
        process = spawn_node(name, self.namespace, parameters, log_file=log, **options)
        return self._stack.enter_context(process)

    def start_script(self, code, *arguments):
        """Run Python `code` that starts nodes in this namespace. Its log is named "script"."""
        (path := Path(self._stack.enter_context(TemporaryDirectory())) / "script.py").write_text(
            code
        )
        self._fork_program(
            "script", path, [*arguments, "--ros-args", "-r", f"__ns:={self.namespace}"]
        )

    def _fork_program(self, log_name, program, arguments):
        (log_path := self._log_directory / log_name).touch()
        options = program, arguments, dict(os.environ), log_path
        (process := _FORKS.Process(target=run_forked, args=options)).start()
        for stop in (process.kill, lambda: process.join(10), process.terminate):  # in reverse order
            self._stack.callback(stop)
        return process

    def read_log(self, name):
        return (self._log_directory / name).read_text()

    def collect_messages(self, interface_type, topic, qos=100):
        messages = []
        self.node.create_subscription(interface_type, topic, messages.append, qos)
        return messages

    def create_scan_publisher(self, reliability="reliable"):
        qos = QoSProfile(depth=10, reliability=RELIABILITY_POLICIES[reliability])
        return self.node.create_publisher(PointCloud2, "points", qos)

    def spin_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > deadline)

    def wait_until(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            logs = [path.read_text() for path in self._log_directory.iterdir()]
            assert time.monotonic() < deadline, "timed out\n" + "\n".join(logs)
            self._executor.spin_once(timeout_sec=0.02)
        return result

    def get_status(self, name):
        """Return the node's latest diagnostics."""
        for report in reversed(self._reports):
            for status in report.status:
                if status.name == f"{self.namespace}/{name}":
                    values = {entry.key: float(entry.value) for entry in status.values}
                    return {"level": status.level, "message": status.message, **values}
        return {"message": ""}

    def call_service(self, interface_type, service, **request):
        client = self.node.create_client(interface_type, service)
        self.wait_until(client.service_is_ready)
        future = client.call_async(interface_type.Request(**request))
        self.wait_until(future.done)
        return future.result()

    def set_parameter(self, node, name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call_service(
            SetParameters, f"{node}/set_parameters", parameters=parameters
        ).results[0]


@pytest.fixture(scope="session")
def _ros(detector, completer):
    """The models are warmed up first, so that the nodes find their kernels compiled."""
    _FORKS.set_forkserver_preload(["fork_server"])
    rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
    yield
    rclpy.shutdown()


def _create_graph(_ros, tmp_path_factory):
    with ExitStack() as stack:
        yield RosGraph(stack, tmp_path_factory.mktemp("logs"))


graph = pytest.fixture(_create_graph, name="graph")
other_graph = pytest.fixture(_create_graph, name="other_graph")
