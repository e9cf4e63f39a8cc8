import contextlib
import os
import socket
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from exchange import exchange_scan
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import Header

from usip_ros.host.diagnostics import ERROR
from usip_ros.host.relay import attach_fragment_filter
from usip_ros.host.transport import build_transport_profile, configure_transport
from usip_ros.outputs.messages import make_cloud_message

DEFAULT_BUFFER_LIMIT = 212_992
# A socket that asks for no more than the limit gets what it would get on a kernel with that limit.
DETECTOR_WITH_DEFAULT_LIMIT = f"""
from usip_ros.host import subscription, transport
subscription._SCAN_TIMEOUT = 1.0
transport.read_socket_buffer_limit = lambda: {DEFAULT_BUFFER_LIMIT}
from usip_ros.detector_node import main
main()
"""


@pytest.mark.parametrize(
    "environment",
    [
        {"FASTDDS_DEFAULT_PROFILES_FILE": "mine.xml"},
        {"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"},
        {"FASTDDS_BUILTIN_TRANSPORTS": "LARGE_DATA"},
        {"RMW_IMPLEMENTATION": "rmw_cyclonedds_cpp"},
        {"ROS_AUTOMATIC_DISCOVERY_RANGE": "OFF"},
    ],
)
def test_user_dds_settings_are_not_overridden(environment):
    assert build_transport_profile(environment, DEFAULT_BUFFER_LIMIT) is None


def test_profile_in_the_working_directory_is_not_overridden(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("DEFAULT_FASTRTPS_PROFILES.xml").touch()
    assert build_transport_profile({}, DEFAULT_BUFFER_LIMIT) is None


@pytest.mark.parametrize(
    ("environment", "is_local"),
    [
        ({}, False),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST"}, True),
        ({"ROS_LOCALHOST_ONLY": "1"}, True),
        ({"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_STATIC_PEERS": "robot"}, False),
    ],
)
def test_localhost_variable_is_unset_only_if_the_profile_enforces_it(environment, is_local):
    profile, changes = build_transport_profile(environment, DEFAULT_BUFFER_LIMIT)
    peer = ElementTree.fromstring(profile).find(".//{*}initialPeersList//{*}address")
    assert (peer is not None and peer.text == "127.0.0.1") == bool(changes) == is_local
    assert ("interfaceWhiteList" in profile) == ("ROS_LOCALHOST_ONLY" in environment)


def test_environment_is_restored():
    original = dict(os.environ)
    with configure_transport():
        assert dict(os.environ) != original
    assert dict(os.environ) == original


@pytest.mark.parametrize(
    ("limit", "has_shared_memory"), [(DEFAULT_BUFFER_LIMIT, True), (4 << 20, False)]
)
def test_shared_memory_is_disabled_only_with_large_socket_buffers(limit, has_shared_memory):
    transports = ElementTree.fromstring(build_transport_profile({}, limit)[0]).find(
        ".//{*}userTransports"
    )
    assert ("usip_shm" in [element.text for element in transports]) == has_shared_memory


def test_best_effort_scans_of_both_sizes_arrive_under_the_default_buffer_limit(graph, drive):
    results = graph.collect_messages(PointCloud2, "usip/keypoints")
    publisher = graph.create_scan_publisher("best_effort")
    graph.start_script(DETECTOR_WITH_DEFAULT_LIMIT)
    graph.wait_until(lambda: graph.get_status("detector").get("level") == ERROR)
    assert "sysctl -w net.core.rmem_max" in graph.get_status("detector")["message"]

    # 1.2 MB needs the relay, and 480 kB fits the publisher's shared memory.
    for start, point_count, message in (
        (100, 100_000, "by a relay"),
        (200, 40_000, "(best_effort)"),
    ):
        scan = make_cloud_message(Header(), "xyz", np.resize(drive[0].points, (point_count, 3)))
        scan.header.stamp.sec = start
        exchange_scan(graph, publisher, scan, results)
        for second in range(start + 1, start + 21):
            scan.header.stamp.sec = second
            publisher.publish(scan)
            with contextlib.suppress(AssertionError):  # best effort may lose a scan under load
                graph.wait_until(lambda s=second: results[-1].header.stamp.sec == s, timeout=4)
        seconds = [cloud.header.stamp.sec for cloud in results if cloud.header.stamp.sec > start]
        assert seconds == sorted(set(seconds))
        assert len(seconds) >= 17
        graph.wait_until(lambda text=message: text in graph.get_status("detector")["message"])
    graph.wait_until(lambda: publisher.get_subscription_count() == 1)


@pytest.mark.parametrize("destination", [b"", b"\x0e" + bytes(15)])
def test_filter_keeps_every_fourth_fragment_and_all_other_datagrams(destination):
    def make_datagram(number, vendor=b"\x01\x0f", submessage=b"\x16"):
        header = b"RTPS\x02\x03" + vendor + bytes(12) + destination + b"\x09" + bytes(11)
        return header + submessage + bytes(23) + bytes([number]) + bytes(200)

    fragments = [make_datagram(number) for number in range(1, 9)]
    others = [make_datagram(1, vendor=b"\x01\x10"), make_datagram(1, submessage=b"\x15"), b"RTPS"]
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", 0))
        udp_socket.settimeout(20)
        attach_fragment_filter(udp_socket, 2, 4)
        for datagram in fragments + others:
            udp_socket.sendto(datagram, udp_socket.getsockname())
        assert [udp_socket.recv(999) for _ in range(5)] == fragments[1::4] + others
