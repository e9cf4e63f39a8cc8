import json

import numpy as np
import pytest
from table_shape import make_table

from usip_core import InputError, ops
from usip_core.datasets.shapes import read_packed, read_shapes

NATIVE_DIRECTORY = "native/shapenetcore_partanno_segmentation_benchmark_v0"


def test_directory_of_meshes_and_clouds_is_read_and_scored(usip, tmp_path):
    import open3d

    root, table = tmp_path / "shapes", make_table()
    for name in ("test/$balls$", "test/tables", "train/tables"):
        (root / name).mkdir(parents=True)
    sphere = open3d.geometry.TriangleMesh.create_sphere(40).translate((500, 0, 0))
    for name in ("a.obj", "b.PLY"):
        open3d.io.write_triangle_mesh(str(root / "test/$balls$" / name), sphere)
    np.savetxt(root / "test/tables/c.csv", table[:900], delimiter=",")
    np.save(root / "train/tables/d.npy", table)
    shapes = read_shapes(root, "test", 2048)
    assert {name: len(group) for name, group in shapes.items()} == {"$balls$": 2, "tables": 1}
    np.testing.assert_allclose(np.linalg.norm(shapes["$balls$"], axis=2), 1, atol=0.08)

    plot_path = tmp_path / "shapes.png"
    (rows,) = json.loads(usip("eval", "shapes", root, "--json", "--plot", plot_path)).values()
    assert rows["mean of categories"]["shapes"] == 3
    assert plot_path.read_bytes().startswith(b"\x89PNG")

    (root / "test/tables/broken.stl").write_text("solid")
    with pytest.raises(InputError, match="broken.stl is damaged"):
        read_shapes(root, "test", 2048)


@pytest.mark.parametrize(("suffix", "counts"), [("", (6, 3)), ("_normal", (3, 1))])
def test_published_layouts_preserve_splits(shape_data, suffix, counts):
    for split, count in zip(("train", "test"), counts, strict=True):
        categories = read_shapes(shape_data / (NATIVE_DIRECTORY + suffix), split, 2048)
        shapes = np.concatenate(list(categories.values()))
        assert shapes.shape == (count, 2048, 3)
        np.testing.assert_allclose(np.linalg.norm(shapes, axis=2).max(axis=1), 1, atol=0.05)


def test_packed_shapes_match_published_shapes(shape_data):
    path = shape_data / "shapenet_part/Airplane_test.npz"
    index = list(np.load(path)["ids"]).index("a1708ad923f3b51abbf3143b1cb6076a")
    published = read_shapes(shape_data / NATIVE_DIRECTORY, "test", 4000)["Airplane"][0]
    assert ops.compute_nearest_distances(read_packed(path)[index], published).max() < 0.002
