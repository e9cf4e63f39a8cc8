"""The `localizer` node: scans in, the robot's pose in a map out."""

from usip_ros.host.scan_host import run_nodes


def main() -> None:
    run_nodes("localizer")


if __name__ == "__main__":
    main()
