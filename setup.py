"""colcon runs this file several times and parses it back, so it imports and reads nothing else."""

import sys
from glob import glob

from setuptools import find_packages, setup

# colcon installs these under lib/usip_ros, for `ros2 run`. pip would put such generic names on
# the user's PATH, so a wheel leaves them out.
NODES = ("detector", "completion", "tracker", "localizer", "pipeline", "player", "viewer")
is_wheel = bool({"bdist_wheel", "dist_info", "editable_wheel"} & set(sys.argv))
nodes = [] if is_wheel else [f"{name} = usip_ros.{name}_node:main" for name in NODES]

setup(
    name="usip_ros",
    version="0.2.0",
    description="Learned keypoints, objects, tracks and localization from LiDAR, for ROS 2",
    maintainer="usip_ros maintainers",
    maintainer_email="maintainers@usip-ros.example",
    # The last two are the terms of the shipped weights; docs/model-card.md says which has which.
    license="Apache-2.0 AND CC-BY-NC-SA-3.0 AND LicenseRef-NonCommercial-Research",
    license_files=["LICENSE", "docs/model-card.md"],
    python_requires=">=3.12",
    packages=find_packages(include=["usip_ros*", "usip_core*", "cuda_ext*"]),
    package_data={"": ["py.typed"], "usip_core": ["weights/*.safetensors"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/usip_ros"]),
        ("share/usip_ros", ["package.xml"]),
        ("share/usip_ros/launch", glob("launch/*.launch.py")),
        ("share/usip_ros/config", glob("config/*")),
    ],
    zip_safe=False,
    install_requires=[
        # GTSAM and small_gicp have no build for Python 3.15 yet. Loop closure and ICP need them.
        "gtsam>=4.2; python_version < '3.15'",
        "lz4>=4",
        "matplotlib>=3.8",
        "mcap>=1.1",
        "numba>=0.60",
        "numpy>=1.26",
        "pyyaml>=6",
        "rosbags>=0.11",
        "safetensors>=0.4",
        "scipy>=1.16",
        "small_gicp>=1.0.1; python_version < '3.15'",
        "torch>=2.9",
        "tqdm>=4.66",
        "zstandard>=0.22",
    ],
    extras_require={
        "open3d": ["open3d>=0.19"],
        "simulate": ["embreex>=4.4"],
        "train": ["embreex>=4.4", "lightning>=2.6", "tensorboard"],
        "evaluate": [
            "embreex>=4.4",
            "kiss-matcher>=1.0; python_version < '3.13'",
            "open3d>=0.19; python_version < '3.15'",
            "pyarrow",
        ],
        "las": ["laspy[lazrs]>=2.5"],
        "e57": ["pye57>=0.4.19"],
        "rerun": ["rerun-sdk>=0.47"],
        # What an environment needs when it also sees a ROS install's packages from apt.
        "ros": [
            # numba fails to import beside an older one.
            "coverage>=7.6.1",
            # The ROS modules of Jazzy and Kilted, which run on 3.12, are built against NumPy 1.
            "numpy<2; python_version < '3.13'",
            # From 80 on, `colcon build --symlink-install` fails.
            "setuptools<80",
            # tf_transformations imports it, and older releases fail under NumPy 2.
            "transforms3d>=0.4.2",
        ],
        # For machines without ROS. These must never go beside a ROS install.
        "ros-wheels": [
            "ros-rclpy[fastrtps]",
            "ros-diagnostic-msgs",
            "ros-nav-msgs",
            "ros-sensor-msgs",
            "ros-std-srvs",
            "ros-visualization-msgs",
        ],
        "test": ["embreex>=4.4", "evo", "pytest"],
    },
    entry_points={"console_scripts": ["usip = usip_core.cli:main", *nodes]},
)
