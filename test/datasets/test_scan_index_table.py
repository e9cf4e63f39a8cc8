"""The table of training scans."""

import pytest

from usip_core.datasets.tables import read_training_index


@pytest.mark.parametrize("separator", "\t,;")
def test_scan_index_yields_training_rows_with_any_separator(tmp_path, separator):
    text = "\ufeffMy scans\r\n\r\nFile|Split|Place\r\na.bin|TRAIN|x\r\n||\r\nb.bin|eval|y\r\n"
    (tmp_path / "kitti_scans.tsv").write_bytes(text.replace("|", separator).encode())
    (scans,) = read_training_index(tmp_path).values()
    assert [(scan.file.name, scan.labels) for scan in scans] == [("a.bin", None)]
