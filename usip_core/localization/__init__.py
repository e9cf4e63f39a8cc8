"""The pose in a map: global localization and pose tracking."""
