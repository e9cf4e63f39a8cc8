# This follows the recipe in docs/install.md. It has not been built yet.
#
#   docker build --build-arg ROS_DISTRO=lyrical --tag usip_ros .
#   docker run --rm --network host --ipc host usip_ros \
#       ros2 launch usip_ros detector.launch.py topic:=/velodyne_points
ARG ROS_DISTRO=jazzy
FROM ros:${ROS_DISTRO}-ros-base

# For a GPU, pass the index of a CUDA build of torch.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
SHELL ["/bin/bash", "-c"]
WORKDIR /workspace
COPY . src/usip_ros

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rosdep update --rosdistro "$ROS_DISTRO" \
    && rosdep install --from-paths src --ignore-src --dependency-types exec -y \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv --system-site-packages .venv && touch .venv/COLCON_IGNORE
ENV PATH=/workspace/.venv/bin:$PATH
RUN pip install --no-cache-dir --upgrade pip \
    && pip install --no-cache-dir --only-deps "./src/usip_ros[ros]" --extra-index-url "$TORCH_INDEX"

RUN . "/opt/ros/$ROS_DISTRO/setup.bash" && python -m colcon build --packages-select usip_ros

ENTRYPOINT ["/bin/bash", "-c", ". /workspace/install/setup.bash && exec \"$@\"", "usip_ros"]
CMD ["ros2", "launch", "usip_ros", "detector.launch.py"]
