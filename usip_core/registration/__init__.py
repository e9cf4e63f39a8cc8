"""The pose between two scans."""
