"""With `--weights simulated`, no command reads non-commercial weights."""

import shutil

import numpy as np

from usip_core.runtime import weights


def test_commands_run_with_only_the_apache_licensed_weights(usip, drive, tmp_path, monkeypatch):
    directory = shutil.copytree(weights.SHIPPED_WEIGHTS_DIRECTORY, tmp_path / "weights")
    for path in directory.glob("*.safetensors"):
        if not path.stem.endswith("_simulated") and path.stem != "local_default":
            path.unlink()
    monkeypatch.setattr(weights, "SHIPPED_WEIGHTS_DIRECTORY", directory)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    for index in range(3):
        np.save(f"scans/{index}.npy", drive[index].points[::2])
    assert "default" in usip("detect", "scans/0.npy", status=1)
    for arguments in (
        ["detect", "scans/0.npy", "keypoints.npz", "--descriptors"],
        ["complete", "scans/0.npy", "objects.npz"],
        ["register", "scans/0.npy", "scans/1.npy"],
        ["track", "scans"],
        ["view", "scans", "scan.png"],
        ["view", "scans", "tracks.png", "--tracks"],
        ["map", "scans", "site.map"],
    ):
        assert usip(*arguments, "--weights", "simulated")
    assert usip("locate", "scans", "site.map")
    error = usip("complete", "--shape", "scans/0.npy", "--weights", "simulated", status=1)
    assert "simulated" in error
