from types import SimpleNamespace

import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore

from usip_core import InputError, read_cloud
from usip_core.io.formats.pointcloud2 import decode_fields

POINTS = np.random.default_rng(0).normal(0, 20, (12, 3)).astype(np.float32)


def decode_xyz(cloud):
    return decode_fields(cloud).measured


def make_message(step=16, offsets=(0, 4, 8), dtype="<f4", height=1, padding=0, **changes):
    dtype, width = np.dtype(dtype), len(POINTS) // height
    row_step = width * step + padding
    data = bytearray(b"\xff" * height * row_step)
    for i, point in enumerate(POINTS):
        for offset, value in zip(offsets, point, strict=True):
            start = i // width * row_step + i % width * step + offset
            data[start : start + dtype.itemsize] = np.array(value, dtype).tobytes()
    fields = [
        SimpleNamespace(name=name, offset=offset, datatype=7 if dtype.itemsize == 4 else 8)
        for name, offset in zip("xyz", offsets, strict=True)
    ]
    layout = {"height": height, "width": width, "point_step": step, "row_step": row_step}
    layout |= {"fields": fields, "data": bytes(data), "is_bigendian": dtype.byteorder == ">"}
    return SimpleNamespace(**layout | changes)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"step": 22, "height": 3},
        {"step": 48, "height": 4},
        {"step": 26, "offsets": (13, 1, 7)},
        {"step": 18, "height": 2, "row_step": 0},
        {"height": 3, "padding": 10},
        {"dtype": ">f4"},
        {"dtype": "<f8", "step": 24, "offsets": (0, 8, 16)},
        {"row_step": 9999},
    ],
    ids=str,
)
def test_point_steps_padding_and_byte_orders_decode(layout):
    assert np.array_equal(decode_xyz(make_message(**layout)), POINTS)


# Per driver: extra fields, point_step, height, and the value of an invalid return.
DRIVERS = {
    "Velodyne": ("intensity f4 12, ring u2 16, time f4 18", 22, 3, np.nan),
    "Velodyne, Foxy": ("intensity f4 12, ring u2 16", 18, 3, np.nan),
    "Velodyne, ROS 1": ("intensity f4 16, ring u2 20", 32, 1, np.nan),
    "Ouster": ("intensity f4 16, t u4 20, reflectivity u2 24, ring u2 26, range u4 32", 48, 4, 0),
    "Livox": ("intensity f4 12, tag u1 16, line u1 17, timestamp f8 18", 26, 1, 0),
    "Hesai": ("intensity f4 12, ring u2 16, timestamp f8 18", 26, 1, 0),
    "RoboSense": ("intensity f4 12", 16, 2, np.nan),
    "RoboSense, feature": ("intensity f4 12, feature u1 16", 17, 6, np.nan),
    "RoboSense, all": (
        "intensity f4 12, ring u2 16, timestamp f8 18, feature u1 26",
        27,
        2,
        np.nan,
    ),
    "Gazebo": ("intensity f4 16, ring u2 24", 32, 4, np.inf),
    "Gazebo 9": ("intensity f4 12, ring u2 16", 18, 4, -np.inf),
    "RealSense": ("rgb f4 16", 20, 1, 0),
    "kitti2bag": ("i f4 12", 16, 1, np.nan),
}


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("order", "<>")
def test_driver_layouts_decode_to_the_same_points(tmp_path, driver, order):
    extra_fields, step, height, invalid_value = DRIVERS[driver]
    fields = [part.split() for part in f"x f4 0, y f4 4, z f4 8, {extra_fields}".split(",")]
    names, dtypes, offsets = zip(*fields, strict=True)
    layout = {"names": names, "formats": [order + dtype for dtype in dtypes], "itemsize": step}
    rows = np.ones(len(POINTS), np.dtype(layout | {"offsets": list(map(int, offsets))}))
    for axis, values in zip("xyz", POINTS.T, strict=True):
        rows[axis], rows[axis][5] = values, invalid_value
    store, codes = get_typestore(Stores.LATEST), {"u1": 2, "u2": 4, "u4": 6, "f4": 7, "f8": 8}
    types = {name.split("/")[-1]: dtype for name, dtype in store.types.items()}
    cloud = types["PointCloud2"](
        header=types["Header"](types["Time"](1, 2), "lidar"),
        height=height,
        width=len(rows) // height,
        fields=[
            types["PointField"](name, int(offset), codes[dtype], 1)
            for name, dtype, offset in fields
        ],
        is_bigendian=order == ">",
        point_step=step,
        row_step=0 if "," in driver else step * len(rows) // height,
        data=np.frombuffer(rows.data.tobytes(), np.uint8),
        is_dense=True,
    )
    (tmp_path / "a.cdr").write_bytes(store.serialize_cdr(cloud, cloud.__msgtype__))
    assert np.array_equal(read_cloud(tmp_path / "a.cdr"), np.delete(POINTS, 5, axis=0))


@pytest.mark.parametrize(("datatype", "dtype"), [(9, "<i8"), (10, "<u8"), (11, "?")])
def test_lyrical_field_types_decode(datatype, dtype):
    flags = np.arange(len(POINTS)) % 2
    rows = np.rec.fromarrays([*POINTS.T, *[flags.astype(dtype)] * 2])
    cloud = make_message(step=rows.itemsize, data=rows.tobytes())
    for name, offset in (("intensity", 12), ("generated", rows.dtype.fields["f4"][1])):
        cloud.fields.append(SimpleNamespace(name=name, offset=offset, datatype=datatype))
    fields = decode_fields(cloud)
    assert fields.extra_names == ("intensity", "generated")
    assert np.array_equal(fields.columns, np.c_[POINTS, flags, flags])
    assert np.array_equal(fields.measured, POINTS[::2])


def test_empty_cloud_needs_no_fields():
    assert decode_xyz(make_message(width=0, fields=[], data=b"")).shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"fields": make_message().fields[:2]}, r"has fields \[x, y\], needs x, y, z"),
        ({"data": b"123"}, "3 bytes of data"),
        ({"point_step": 10}, "overruns"),
        ({"width": 2**31}, "limit"),
    ],
)
def test_invalid_cloud_error_names_the_cause(changes, text):
    with pytest.raises(InputError, match=text):
        decode_xyz(make_message(**changes))


def test_random_headers_decode_or_raise_input_error():
    rng, decoded = np.random.default_rng(0), 0
    for _ in range(2000):
        cloud = make_message(height=2)
        setattr(cloud, rng.choice(["height", "width", "point_step", "row_step"]), rng.choice(40))
        setattr(cloud.fields[1], rng.choice(["offset", "datatype"]), rng.choice(16))
        try:
            points = decode_xyz(cloud)
        except InputError:
            continue
        assert points.shape == (cloud.height * cloud.width, 3)
        decoded += 1
    assert 100 < decoded < 1900


def test_real_unaligned_message_decodes(lidar_data):
    raw = (lidar_data / "bags/ros2_pointcloud2_message.cdr").read_bytes()
    cloud = get_typestore(Stores.LATEST).deserialize_cdr(raw, "sensor_msgs/msg/PointCloud2")
    expected = cloud.data.reshape(64000, 26)[:, :12].copy().view("<f4")
    np.testing.assert_array_equal(decode_xyz(cloud), expected)
