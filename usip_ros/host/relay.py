"""A process that receives large best-effort scans under a small socket buffer limit.

A scan's fragments arrive faster than any receiver wakes up, so the buffers must hold a whole scan.
The relay announces four loopback ports, the most that Fast DDS sends to, and a socket filter keeps
every fourth fragment at each. It republishes the scans reliably, through shared memory.
"""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import rclpy
from rclpy.qos import QoSProfile, qos_profile_sensor_data
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import PointCloud2

from usip_ros.host.transport import configure_transport

RELAY_QOS = QoSProfile(depth=5)
_PORT_COUNT = 4
_SO_ATTACH_FILTER = 26
# Classic BPF's operation codes.
_LOAD_LENGTH, _LOAD_SHORT, _LOAD_BYTE, _LOAD_INDEXED_BYTE, _SET_INDEX = 0x80, 0x28, 0x30, 0x50, 0x01
_IF_EQUAL, _IF_GREATER, _MODULO, _RETURN = 0x15, 0x25, 0x94, 0x06
_FAST_DDS_VENDOR, _INFO_DESTINATION, _DATA_FRAGMENT = 0x010F, 0x0E, 0x16  # RTPS's identifiers


def start_relay(topic: str, output_topic: str, buffer_limit: int) -> "subprocess.Popen[bytes]":
    """Return a relay process from `topic` to `output_topic`. It exits when its stdin closes."""
    command = [sys.executable, "-m", __name__, topic, output_topic, str(buffer_limit)]
    # In a session of its own, the terminal's SIGINT cannot interrupt its imports.
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def attach_fragment_filter(udp_socket: socket.socket, index: int, count: int) -> None:
    """Make the kernel drop Fast DDS's fragments unless their number modulo `count` is `index`.

    Other vendors may send to one port only, so their datagrams pass, as do unknown layouts.
    """
    # Each instruction has a code, jumps if true and if false, and an operand. Offsets start at the
    # 8-byte UDP header, before a 20-byte RTPS header, an optional destination and a time stamp.
    program = [
        (_LOAD_LENGTH, 0, 0, 0),
        (_IF_GREATER, 0, 11, 128),
        (_LOAD_SHORT, 0, 0, 14),
        (_IF_EQUAL, 0, 9, _FAST_DDS_VENDOR),
        (_SET_INDEX, 0, 0, 0),
        (_LOAD_BYTE, 0, 0, 28),
        (_IF_EQUAL, 0, 1, _INFO_DESTINATION),
        (_SET_INDEX, 0, 0, 16),
        (_LOAD_INDEXED_BYTE, 0, 0, 40),
        (_IF_EQUAL, 0, 3, _DATA_FRAGMENT),
        (_LOAD_INDEXED_BYTE, 0, 0, 64),
        (_MODULO, 0, 0, count),
        (_IF_EQUAL, 0, 1, index),
        (_RETURN, 0, 0, 0xFFFFFFFF),
        (_RETURN, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    option = struct.pack("HP", len(program), ctypes.addressof(code))
    udp_socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, option)


def _find_free_ports() -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(_PORT_COUNT)
        ]
        for udp_socket in sockets:
            udp_socket.bind(("127.0.0.1", 0))
        return [udp_socket.getsockname()[1] for udp_socket in sockets]


def _filter_sockets(ports: Sequence[int]) -> None:
    """Fast DDS does not expose its sockets, so they are found among this process's descriptors."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with (
            suppress(OSError),
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_DGRAM) as copy,
        ):
            is_ipv4 = copy.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET
            if is_ipv4 and (port := copy.getsockname()[1]) in ports:
                attach_fragment_filter(copy, ports.index(port), len(ports))


def main() -> None:
    topic, output_topic, buffer_limit = sys.argv[1:]
    ports = _find_free_ports()
    with configure_transport(int(buffer_limit), ports):
        rclpy.init(args=[], signal_handler_options=SignalHandlerOptions.NO)
        node = rclpy.create_node(f"_usip_relay_{os.getpid()}", start_parameter_services=False)
    _filter_sockets(ports)
    publisher = node.create_publisher(PointCloud2, output_topic, RELAY_QOS)
    node.create_subscription(
        PointCloud2, topic, publisher.publish, qos_profile_sensor_data, raw=True
    )
    (reader := threading.Thread(target=sys.stdin.buffer.read, daemon=True)).start()
    while reader.is_alive():
        rclpy.spin_once(node, timeout_sec=0.2)
    node.destroy_node()
    rclpy.shutdown()


if __name__ == "__main__":
    main()
