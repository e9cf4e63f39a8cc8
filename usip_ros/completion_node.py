"""The `completion` node: scans in, objects and completed vehicles out."""

from usip_ros.host.scan_host import run_nodes


def main() -> None:
    run_nodes("completion")


if __name__ == "__main__":
    main()
