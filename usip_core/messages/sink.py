"""The destination of messages."""

from typing import Any, Protocol

from usip_core.io.recordings.message_types import MessageTypes


class Publisher(Protocol):
    """The part of rclpy's publisher that the outputs use."""

    def publish(self, message: Any, /) -> None:
        """Send a message, or its serialized bytes."""

    def get_subscription_count(self) -> int:
        """Return 0 if a message need not be built."""


class MessageSink(Protocol):
    @property
    def types(self) -> MessageTypes: ...

    def create_publisher(self, type_name: str, topic: str) -> Publisher:
        """Return a publisher of a type in PACKAGES. Without that type, it has no subscribers."""
