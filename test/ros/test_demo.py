import subprocess
import sys

import numpy as np
from matplotlib.image import imread

from usip_core.visualization import palette


def test_demo_draws_published_results(detector, completer, tmp_path):
    image_path = tmp_path / "demo.png"
    command = [sys.executable, "-m", "usip_ros.demo", "--scans", "10", "--picture", str(image_path)]
    command += ["--map-picture", str(tmp_path / "map.png")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("answered", "tracker", "localizer"))
    assert (np.abs(imread(tmp_path / "map.png")[..., :3] - palette.MATCH).max(axis=-1) < 0.1).any()
    assert "Traceback" not in result.stderr
    pixels = imread(image_path)[..., :3]
    for color in (palette.MEASURED, palette.GENERATED):
        assert (np.abs(pixels - color).max(axis=-1) < 0.1).sum() > 1000
