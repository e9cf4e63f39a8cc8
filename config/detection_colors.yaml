# The ConfigPath of vision_msgs' Detection3DArray display. Its own table knows `person`, and draws
# `pedestrian`, `truck` and `bus` gray.
car: {r: 51, g: 179, b: 255}
truck: {r: 153, g: 128, b: 255}
bus: {r: 77, g: 255, b: 230}
pedestrian: {r: 255, g: 140, b: 26}
cyclist: {r: 255, g: 242, b: 179}
