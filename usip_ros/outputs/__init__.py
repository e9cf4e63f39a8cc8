"""The publishers that need rclpy. Those that a bag shares are in `usip_core.messages`."""
