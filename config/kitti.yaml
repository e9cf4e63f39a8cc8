# KITTI's sensor sees the hood and mirrors of the ego vehicle out to about 2.7 m.
/**:
  ros__parameters:
    min_range: 2.7
