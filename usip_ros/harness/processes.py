"""Nodes as child processes."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any


def restrict_discovery_to_localhost() -> None:
    """Restrict DDS discovery in this process and its children to localhost."""
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    os.environ.pop("ROS_STATIC_PEERS", None)


def build_node_command(
    name: str, namespace: str, parameters: Mapping[str, Any] | None, arguments: Sequence[str]
) -> list[str]:
    """Return the module and the arguments that run the node `name`, or several joined by spaces."""
    module = ["usip_ros.pipeline_node", *name.split()] if " " in name else [f"usip_ros.{name}_node"]
    command = [*module, "--ros-args", *arguments]
    command += ["-r", f"__ns:={namespace}"]
    for key, value in (parameters or {}).items():
        # JSON is valid YAML, and its quotes keep a directory named 00 a string.
        command += ["-p", f"{key}:={json.dumps(value, ensure_ascii=False)}"]
    return command


@contextmanager
def spawn_node(
    name: str,
    namespace: str,
    parameters: Mapping[str, Any] | None = None,
    *,
    arguments: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    log_file: IO[bytes] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Yield the process of the node `name`, or of several space-separated ones; stop it on exit."""
    command = [sys.executable, "-m", *build_node_command(name, namespace, parameters, arguments)]
    variables = {**os.environ, **(environment or {})}
    with subprocess.Popen(command, env=variables, stdout=log_file, stderr=log_file) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()
