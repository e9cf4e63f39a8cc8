"""Read-only access to bag files through mcap, rosbags and sqlite3, and the bag writer."""
