"""The `tracker` node: scans in, tracks out."""

from usip_ros.host.scan_host import run_nodes


def main() -> None:
    run_nodes("tracker")


if __name__ == "__main__":
    main()
