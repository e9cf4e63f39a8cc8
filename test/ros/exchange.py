"""Sends a node a scan, and waits for its outputs."""

import numpy as np
from builtin_interfaces.msg import Time
from std_msgs.msg import Header

from usip_ros.outputs.messages import make_cloud_message


def make_scan_message(points, second=1):
    header = Header(stamp=Time(sec=second, nanosec=7), frame_id="os_lidar")
    return make_cloud_message(header, "xyzi", np.column_stack([points, points[:, 0]]))


def exchange_scan(graph, publisher, message, *outputs):
    """Return each output's message for one scan, which is resent until discovery is complete."""

    def get_replies():
        stamp = message.header.stamp
        return [
            [m for m in output if getattr(m, "markers", [m])[0].header.stamp == stamp]
            for output in outputs
        ]

    def resend_scan():
        publisher.publish(message)
        graph.spin_for(0.25)
        return all(get_replies())

    graph.wait_until(resend_scan)
    return [replies[0] for replies in get_replies()]
