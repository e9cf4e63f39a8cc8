name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  pinned:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: make test

  ros:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        distro: [jazzy, lyrical]
    steps:
      - uses: actions/checkout@v7
      - run: docker build --build-arg ROS_DISTRO=${{ matrix.distro }} --tag usip_ros .
      - name: Replay a scan through the launch file, which ends with the replay
        run: |
          docker run --rm --env ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST usip_ros bash -ec '
            python -c "import numpy, usip_core.runtime.example_scan as e; numpy.save(\"scan.npy\", e.make_example_scan())"
            ros2 launch usip_ros detector.launch.py input:=scan.npy'
