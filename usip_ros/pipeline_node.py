"""Several nodes in one process, with one subscription and a shared stage graph."""

import argparse

from usip_ros.host.nodes import SCAN_NODES
from usip_ros.host.runner import parse_node_arguments
from usip_ros.host.scan_host import run_nodes


def main() -> None:
    parser = argparse.ArgumentParser(prog="pipeline", description=__doc__)
    parser.add_argument("nodes", nargs="+", choices=tuple(SCAN_NODES), help="The nodes to run.")
    run_nodes(*parser.parse_args(parse_node_arguments()[1]).nodes)


if __name__ == "__main__":
    main()
