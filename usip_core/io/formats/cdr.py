"""The types of serialized ROS 2 messages, without a ROS installation."""

from rosbags.typesys import Stores, get_typestore

# Humble's bags store no message definitions, so its types are the default.
TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
