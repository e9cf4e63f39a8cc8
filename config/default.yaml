# Copy this file, add what you need, and pass it as params_file:=my.yaml.
# docs/nodes.md lists every parameter. Write 1.0, not 1, for a floating-point value.
/**/detector:
  ros__parameters:
    weights: default
/**/localizer:
  ros__parameters:
    map_frame: map
/**/completion:
  ros__parameters:
    weights: default
