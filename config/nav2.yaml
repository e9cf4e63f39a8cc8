# Nav2 for a differential-drive robot of 0.3 m radius, with the localizer in place of AMCL and
# map_server. It was checked against Nav2's Jazzy and Lyrical sources, but has not been run.
# Copy it, set your robot's radius and speeds, and pass it as nav2_params_file:=my.yaml.
#
# - nav2.launch.py remaps the absolute topics into its namespace.
# - A costmap's height limits are z in its own frame, which a ramp leaves. So they are open here,
#   and usip/obstacles applies them above the local ground.
# - usip/clearing clears, because usip/obstacles has no ray that ends on the ground.

bt_navigator:
  ros__parameters:
    global_frame: map
    robot_base_frame: base_link
    odom_topic: /odom

controller_server:
  ros__parameters:
    controller_frequency: 20.0
    odom_topic: /odom
    failure_tolerance: 0.3
    goal_checker_plugins: [general_goal_checker]
    general_goal_checker:
      plugin: nav2_controller::SimpleGoalChecker
      xy_goal_tolerance: 0.25
      yaw_goal_tolerance: 0.25
    controller_plugins: [FollowPath]
    FollowPath:
      plugin: nav2_regulated_pure_pursuit_controller::RegulatedPurePursuitController
      transform_tolerance: 0.3

planner_server:
  ros__parameters:
    planner_plugins: [GridBased]
    GridBased:
      plugin: nav2_navfn_planner::NavfnPlanner
      allow_unknown: false

local_costmap:
  local_costmap:
    ros__parameters:
      global_frame: odom
      robot_base_frame: base_link
      robot_radius: 0.3
      update_frequency: 5.0
      rolling_window: true
      width: 6
      height: 6
      resolution: 0.05
      plugins: [obstacle_layer, inflation_layer]
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: obstacles rays
        obstacles:
          topic: /usip/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          obstacle_max_range: 5.0
          expected_update_rate: 1.0
        rays:
          topic: /usip/clearing
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          raytrace_max_range: 6.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.8
        cost_scaling_factor: 3.0

global_costmap:
  global_costmap:
    ros__parameters:
      global_frame: map
      robot_base_frame: base_link
      robot_radius: 0.3
      update_frequency: 1.0
      track_unknown_space: true
      plugins: [static_layer, obstacle_layer, inflation_layer]
      static_layer:
        plugin: nav2_costmap_2d::StaticLayer
        map_topic: /usip/occupancy_grid
        map_subscribe_transient_local: true
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: obstacles rays
        obstacles:
          topic: /usip/obstacles
          data_type: PointCloud2
          marking: true
          clearing: false
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          obstacle_max_range: 5.0
          expected_update_rate: 1.0
        rays:
          topic: /usip/clearing
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          raytrace_max_range: 6.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        inflation_radius: 0.8
        cost_scaling_factor: 3.0

velocity_smoother:
  ros__parameters:
    feedback: OPEN_LOOP
    max_velocity: [0.5, 0.0, 1.5]
    min_velocity: [-0.3, 0.0, -1.5]

collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    transform_tolerance: 0.2
    source_timeout: 1.0
    polygons: [FootprintApproach]
    FootprintApproach:
      type: polygon
      action_type: approach
      footprint_topic: local_costmap/published_footprint
      time_before_collision: 1.2
      min_points: 2
    observation_sources: [obstacles]
    obstacles:
      type: pointcloud
      topic: /usip/obstacles
      min_height: -10000.0
      max_height: 10000.0

# Nav2 starts this server too, and it does not configure without a plugin.
docking_server:
  ros__parameters:
    dock_plugins: [simple_charging_dock]
    simple_charging_dock:
      plugin: opennav_docking::SimpleChargingDock
