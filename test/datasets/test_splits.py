import os
from itertools import chain

import numpy as np
import pytest

from usip_core import read_cloud
from usip_core.datasets.splits import read_places, split_validation
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.io.recordings.discovery import open_recording


@pytest.mark.parametrize("places", [[list(range(20))], [[i, i + 100] for i in range(17)]])
def test_validation_is_disjoint_from_training(places):
    training, validation = (list(chain(*split)) for split in split_validation(places))
    assert validation
    assert sorted(training + validation) == sorted(chain(*places))


def test_only_train_rows_of_scan_index_are_read(lidar_data):
    places = list(chain(*read_places([lidar_data])))
    assert (len(places), sum(map(len, places))) == (37, 88)


def test_kitti_download_keeps_published_split(download):
    training, validation = read_places([download])
    assert ([len(place) for place in training], len(validation)) == ([5, 5], 1)
    expected = read_cloud(download / "sequences/09/velodyne/000002.bin")
    assert np.array_equal(validation[0][2](), expected)


def test_stated_layout_and_truncated_bag_are_read(tmp_path, caplog):
    scans = np.random.default_rng(0).uniform(1, 9, (3, 4000, 6))
    directory, layout = tmp_path / "scans", "float64 x y z a b c"
    directory.mkdir()
    for index, scan in enumerate(scans):
        scan.tofile(directory / f"{index}.bin")
    ((load_first, _),), _ = read_places([directory], layout=layout)
    assert np.array_equal(load_first(), scans[0, :, :3])
    write_bag(tmp_path / "bag", open_recording(directory, layout=layout), "points", "sqlite3")
    (file,) = (tmp_path / "bag").glob("*.db3")
    os.truncate(file, file.stat().st_size - 30_000)
    training, validation = read_places([tmp_path / "bag"])
    assert len(training[0]) + len(validation[0]) == 2
    assert "truncated" in caplog.text
