"""A Fast DDS profile under which large scans arrive from publishers with default settings.

Between processes on one machine, Fast DDS prefers shared memory. A default publisher's segment
holds 512 kB, so a larger best-effort scan overwrites itself, and a subscriber cannot enlarge it.
Offering only UDP, with large socket buffers, needs no change to the publisher.

Where the kernel caps those buffers, as it does by default, UDP would lose scans that shared memory
delivers. There the profile keeps shared memory, and only enlarges this process's own segment;
larger best-effort scans then come through `relay`.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import rclpy

_DISCOVERY_RANGE = "ROS_AUTOMATIC_DISCOVERY_RANGE"
_LOCALHOST_ONLY = "ROS_LOCALHOST_ONLY"
_PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")
# Fast DDS 2 reads only the second, and from Kilted on that one causes a warning. Kilted is also
# where rclpy gained this class.
_PROFILE_VARIABLE = _PROFILE_VARIABLES[0 if hasattr(rclpy, "InitContextManager") else 1]
_USER_VARIABLES = (*_PROFILE_VARIABLES, "FASTDDS_BUILTIN_TRANSPORTS", "ROS2_EASY_MODE")
_USER_FILES = ("DEFAULT_FASTDDS_PROFILES.xml", "DEFAULT_FASTRTPS_PROFILES.xml")
_BUFFER_SIZE = 16 << 20  # bytes
_MIN_UDP_BUFFER_SIZE = 1 << 20  # bytes; under a lower limit UDP is no better than shared memory
_SEGMENT_SIZE = 8 << 20  # bytes, a few KITTI scans; Docker allows a container 64 MB in total

_PROFILE = """<?xml version="1.0" encoding="UTF-8"?>
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors><transport_descriptor>
    <transport_id>usip_shm</transport_id>
    <type>SHM</type>
    <segment_size>{segment}</segment_size>
  </transport_descriptor><transport_descriptor>
    <transport_id>usip_udp</transport_id>
    <type>UDPv4</type>
    <sendBufferSize>{buffer}</sendBufferSize>
    <receiveBufferSize>{buffer}</receiveBufferSize>
    <maxInitialPeersRange>32</maxInitialPeersRange>
    {interfaces}
  </transport_descriptor></transport_descriptors>
  <participant profile_name="usip_ros" is_default_profile="true"><rtps>
    {locators}
    <userTransports>{shared_memory}<transport_id>usip_udp</transport_id></userTransports>
    <useBuiltinTransports>false</useBuiltinTransports>
    {discovery}
  </rtps></participant>
</profiles>
"""
_SHARED_MEMORY = "<transport_id>usip_shm</transport_id>"
_LOOPBACK_INTERFACE = "<interfaceWhiteList><address>127.0.0.1</address></interfaceWhiteList>"
_LOOPBACK_LOCATOR = "<locator><udpv4><address>127.0.0.1</address><port>{}</port></udpv4></locator>"
_LOCAL_DISCOVERY = """<builtin>
      <metatrafficUnicastLocatorList><locator/></metatrafficUnicastLocatorList>
      <initialPeersList><locator><udpv4><address>127.0.0.1</address></udpv4></locator></initialPeersList>
    </builtin>"""


def read_socket_buffer_limit() -> int:
    """Return the kernel's limit on receive buffers in bytes, or 0 if it is not known."""
    path = Path("/proc/sys/net/core/rmem_max")
    return int(path.read_text()) if path.exists() else 0


def build_transport_profile(
    environment: Mapping[str, str], limit: int, ports: Sequence[int] = ()
) -> tuple[str, dict[str, str]] | None:
    """Return the XML and the variables to set, or None if the user has configured DDS.

    ports: if any, the process receives data only at these UDP ports of the loopback interface.
    """
    if _is_user_configured(environment):
        return None
    is_loopback_only = environment.get(_LOCALHOST_ONLY) == "1"
    is_local = is_loopback_only or (
        environment.get(_DISCOVERY_RANGE) == "LOCALHOST"
        and not environment.get("ROS_STATIC_PEERS")
        and not environment.get("ROS_DISCOVERY_SERVER")
    )
    locators = "".join(map(_LOOPBACK_LOCATOR.format, ports))
    profile = _PROFILE.format(
        locators=locators and f"<defaultUnicastLocatorList>{locators}</defaultUnicastLocatorList>",
        buffer=min(limit, _BUFFER_SIZE),
        segment=_SEGMENT_SIZE,
        shared_memory=_SHARED_MEMORY if limit < _MIN_UDP_BUFFER_SIZE else "",
        interfaces=_LOOPBACK_INTERFACE if is_loopback_only else "",
        discovery=_LOCAL_DISCOVERY if is_local else "",
    )
    # Either localhost setting would re-enable shared memory, so the profile replaces it.
    changes = {_DISCOVERY_RANGE: "SYSTEM_DEFAULT"} if is_local else {}
    return profile, changes | ({_LOCALHOST_ONLY: "0"} if is_loopback_only else {})


def _is_user_configured(environment: Mapping[str, str]) -> bool:
    return (
        any(environment.get(name) for name in _USER_VARIABLES)
        or any(Path(name).is_file() for name in _USER_FILES)
        or "fastrtps" not in (environment.get("RMW_IMPLEMENTATION") or "fastrtps")
        or environment.get(_DISCOVERY_RANGE) == "OFF"
    )


@contextmanager
def configure_transport(limit: int = 0, ports: Sequence[int] = ()) -> Iterator[None]:
    """Apply the profile while ROS is initialized and the first node created, then restore."""
    limit = limit or read_socket_buffer_limit()
    if not (plan := build_transport_profile(os.environ, limit, ports)):
        yield
        return
    original = dict(os.environ)
    with tempfile.NamedTemporaryFile("w", prefix="usip_dds_", suffix=".xml") as file:
        file.write(plan[0])
        file.flush()
        changes = plan[1] | {_PROFILE_VARIABLE: file.name}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update({name: original[name] for name in changes if name in original})


def find_restrictive_limit() -> int:
    """Return the limit on receive buffers in bytes if it is too small for large scans, or 0."""
    return limit if (limit := read_socket_buffer_limit()) < _MIN_UDP_BUFFER_SIZE else 0


def can_configure_transport() -> bool:
    """Return whether this process uses Fast DDS without settings of the user's."""
    return not _is_user_configured(os.environ)


def format_loss_advice() -> str:
    """Return the remedies for lost best-effort scans, as part of a log message."""
    advice = "make the publisher reliable"
    if 0 < read_socket_buffer_limit() < _BUFFER_SIZE:
        advice += f", or run `sudo sysctl -w net.core.rmem_max={_BUFFER_SIZE}` and restart"
    if _is_user_configured(os.environ):
        advice += "; your own DDS settings are in use, and their buffers must hold a whole scan"
    return f"{advice} (docs/nodes.md, Transport)"
