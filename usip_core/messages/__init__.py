"""The nodes' output topics, for any sink: a ROS node, or a bag that is written without ROS."""
