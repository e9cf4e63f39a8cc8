"""The `detector` node: scans in, keypoints out."""

from usip_ros.host.scan_host import run_nodes


def main() -> None:
    run_nodes("detector")


if __name__ == "__main__":
    main()
