"""`usip train`, end to end on small models."""

import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open

from usip_core import Completer, Detector, ShapeCompleter
from usip_core.cli import main
from usip_core.datasets.shapes import read_shapes
from usip_core.evaluation.repeatability import compute_repeatability
from usip_core.io.recordings.bag_writer import write_bag
from usip_core.io.recordings.discovery import open_recording
from usip_core.pipeline import stages
from usip_core.runtime import weights
from usip_core.simulation.drives import steady_drive
from usip_core.simulation.export import write_sequence
from usip_core.simulation.sensors import Sensor, fan
from usip_core.training.loop import _BatchDataModule
from usip_core.training.recipes import Schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

SMALL_SHAPE_MODEL = {
    "points": 128,
    "decoder_widths": [32] * 3,
    "fine_row_widths": [8, 32],
    "middle_row_widths": [8],
}


class Trainer:
    """Runs `usip train` with its output in one directory."""

    def __init__(self, directory):
        self.directory, self.weights = directory, directory / "run/weights.safetensors"

    def __call__(self, command, *arguments, status=0, **settings):
        """Return the recipe that the weights file stores, or None if `status` is a failure."""
        config = self.directory / "recipe.yaml"
        config.write_text(json.dumps({"validation_batches": 2, **settings}))
        flags = "--output", self.directory / "run", "--config", config, "--device", "cpu"
        assert main(["train", command, *map(str, (*arguments, *flags))]) == status
        return None if status else self.read_recipe()

    def read_recipe(self):
        with safe_open(self.weights, "np") as file:
            return json.loads(file.metadata()["recipe"])

    def read_checkpoint_step(self):
        return torch.load(self.directory / "run/last.ckpt", weights_only=True)["global_step"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    # Training must not need Open3D.
    monkeypatch.setitem(sys.modules, "open3d", None)
    return Trainer(tmp_path)


@pytest.fixture
def loaded_weights(monkeypatch):
    """The stems of the weights files that have been read."""
    stems, read_file = set(), weights.read_tensor_file
    monkeypatch.setattr(weights, "read_tensor_file", lambda p: stems.add(p.stem) or read_file(p))
    stages._load_detector.cache_clear()
    return stems


@pytest.fixture
def blocks(tmp_path):
    """A directory of cuboids with various proportions, as clouds in millimeters."""
    rng = np.random.default_rng(0)
    (tmp_path / "blocks").mkdir()
    for index in range(12):
        points = rng.uniform(-1, 1, (1000, 3))
        points /= np.abs(points).max(axis=1, keepdims=True)
        np.save(tmp_path / f"blocks/{index}.npy", 900 + points * rng.uniform(50, 150, 3))
    return tmp_path / "blocks"


def run_torchrun(directory, command):
    # The loopback address is explicit, since --standalone would resolve the host name.
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    flags = "--output run --device cpu --steps 3 --validation-batches 1"
    result = subprocess.run(
        [sys.executable, *f"-m {launcher} -m usip_core.cli train {command} {flags}".split()],
        cwd=directory,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    assert "Starting with 2 processes" in result.stdout + result.stderr


def test_detector_training_learns_resumes_and_protects_its_run(train, sequence, drive, capsys):
    settings = {"streets": 1, "start_from": "none", "model": {"points": 2048, "nodes": 256}}
    early = train("detector", sequence, steps=2, **settings)
    train("detector", sequence, steps=2, status=1, **settings)
    assert "--resume" in capsys.readouterr().err
    late = train("detector", sequence, "--resume", steps=32, validate_every=15, **settings)
    assert train.read_checkpoint_step() == 32
    assert late["val/loss"] < early["val/loss"]
    assert len(Detector(weights=train.weights)(drive[0].points)) > 50
    os.truncate(train.directory / "run/last.ckpt", 5000)
    train("detector", sequence, "--resume", steps=34, status=1, **settings | {"streets": 0})
    assert "last.ckpt is damaged" in capsys.readouterr().err


def test_paper_recipe_runs_with_plane_loss(train, download):
    settings = {"steps": 1, "batch_size": 1, "surface_loss": "plane", "model": {"nodes": 64}}
    assert 0 < train("detector", download, "--preset", "paper", **settings)["val/surface"] < 2


def test_fine_tuning_on_bag_with_worker_stores_terms_but_no_directory(train, sequence, drive):
    shipped = weights.SHIPPED_WEIGHTS_DIRECTORY / "detector_simulated.safetensors"
    start = shutil.copy(shipped, train.directory / "mine.safetensors")
    write_bag(train.directory / "bag", open_recording(sequence), "points", "mcap")
    settings = {"steps": 2, "streets": 0, "learning_rate": 1e-5, "workers": 1}
    recipe = train("detector", train.directory / "bag", start_from=str(start), **settings)
    assert (recipe["start_from"], recipe["model"]["nodes"]) == ("mine.safetensors", 1024)
    assert recipe["inherited_terms"] == weights.get_license_terms("simulated", "detector")
    assert train.read_checkpoint_step() == 2
    tuned, initial = (Detector(weights=path)(drive[0].points) for path in (train.weights, start))
    assert compute_repeatability(tuned.xyz, initial.xyz, 128) > 50


def test_harmful_fine_tuning_keeps_initial_weights(train, sequence, capsys):
    train("detector", sequence, steps=2, streets=0, learning_rate=0.5)
    output = capsys.readouterr().err
    assert "validation before training: repeatability" in output
    assert "validation at step 2" in output
    assert "are kept" in output
    saved, initial = (weights.read_weights(name, "detector") for name in (train.weights, "default"))
    assert weights.compute_content_digest(saved) == weights.compute_content_digest(initial)


def test_mismatched_initial_weights_are_reported(train, capsys):
    train("detector", model={"head_widths": [9]}, status=1)
    assert "--start-from none" in capsys.readouterr().err


def test_descriptor_training_learns(train, sequence, drive, loaded_weights):
    settings = {"streets": 0, "batch_size": 1}
    early = train("descriptor", sequence, steps=1, **settings)
    assert (early["detector"], loaded_weights) == ("default", {"detector_default"})
    late = train("descriptor", sequence, "--resume", steps=31, **settings)
    assert late["val/matched"] > early["val/matched"] + 5
    detector = Detector(descriptors=True, descriptor_weights=train.weights)
    assert detector(drive[0].points).descriptors.shape[1] == 64


@pytest.mark.parametrize("start_from", ["simulated", "none"])
def test_simulated_descriptor_training_loads_only_simulated_weights(
    train, loaded_weights, start_from
):
    settings = {"steps": 1, "streets": 1, "batch_size": 1, "validation_batches": 1, "workers": 1}
    assert train("descriptor", start_from=start_from, **settings)["detector"] == "simulated"
    assert loaded_weights - {"descriptor_simulated"} == {"detector_simulated"}


def test_local_training_learns_from_simulation_and_real_scans(train, sequence, drive):
    model = {"points": 1024, "nodes": 256, "width": 32, "rounds": [0, 1]}
    settings = {"start_from": "none", "scenes": 1, "rescans": 2, "learning_rate": 0.005}
    early = train("local", sequence, steps=1, model=model, **settings)
    late = train("local", sequence, "--resume", steps=41, model=model, **settings)
    assert late["val/loss"] < early["val/loss"]
    assert len(Detector(model="local", local_weights=train.weights)(drive[0].points)) > 20


def test_vehicle_training_from_scratch_resumes(train, loaded_weights):
    settings = {"streets": 1, "scenes": 2, "collages": 4, "actors": 4, "batch_size": 16}
    settings |= {"adversarial_weight": 0.05, "judged_points": 32, "new_scenes": 0.1}
    settings["model"] = {"generated": [128], "points": 64}
    assert "val/AP" in train("vehicles", steps=2, **settings)
    train("vehicles", "--resume", steps=6, **settings)
    assert train.read_checkpoint_step() == 6
    assert not loaded_weights
    assert Completer(weights=train.weights).config.points == 64


def test_vehicle_training_from_simulated_loads_only_simulated_weights(train, loaded_weights):
    # Ten consecutive scans make the pseudo-labeling run odometry, which uses keypoint weights.
    scans = steady_drive(0, Sensor(fan(5, -20, 16), 600), 10, step=1.0)
    write_sequence(train.directory / "drive", scans, period=0.1)
    rows = [f"drive/velodyne/{index:06d}.bin,train,drive" for index in range(10)]
    (train.directory / "kitti_scans.tsv").write_text("\n".join(["file,split,place", *rows]))
    settings = {"streets": 1, "scenes": 2, "collages": 4, "actors": 2, "batch_size": 8}
    settings |= {"start_from": "simulated", "steps": 2, "validation_batches": 1, "workers": 1}
    assert train("vehicles", "--scans", train.directory, **settings)["teacher"] == "simulated"
    assert train.read_checkpoint_step() == 2
    # The local model is trained on simulation alone.
    expected = {"vehicles_simulated", "detector_simulated", "descriptor_simulated"}
    assert loaded_weights - {"local_default"} == expected


@pytest.mark.parametrize(
    ("preset", "model"),
    [
        ("default", {}),
        pytest.param(
            "paper", {"widths": [8, 16, 16, 32, 32], "code_width": 32}, marks=pytest.mark.slow
        ),
        ("pfnet", {"widths": [8, 8, 8, 8, 16, 32], "code_width": 64}),
    ],
)
def test_every_shape_preset_learns(train, blocks, preset, model):
    settings = {"batch_size": 4, "judged_points": 32, "learning_rate": 5e-3, "framing_share": 0.1}
    settings["model"] = SMALL_SHAPE_MODEL | model
    early = train("completion", blocks, "--preset", preset, steps=1, **settings)
    late = train("completion", blocks, "--preset", preset, "--resume", steps=41, **settings)
    assert late["val/fit"] > 0.8 * early["val/fit"]
    shape = read_shapes(blocks, "test", 1536)["blocks"][0]
    assert ShapeCompleter(weights=train.weights)(shape).shape == (512, 3)


def test_view_training_learns_from_procedural_shapes(train, blocks):
    model = SMALL_SHAPE_MODEL | {"generated": [256], "refining_layers": 1, "view_layers": 1}
    settings = {"model": model, "batch_size": 6, "procedural_shapes": 8, "shape_weights": "none"}
    early = train("views", steps=1, **settings)
    late = train("views", "--resume", steps=8, **settings)
    assert late["val/loss"] < 0.9 * early["val/loss"]
    shape = read_shapes(blocks, "test", 1536)["blocks"][0]
    generated = ShapeCompleter(view_weights=train.weights)(shape, viewpoint=(4, 1, 0))
    assert generated.shape[1] == 3
    assert len(generated) <= 512


def test_run_resumes_with_worker_in_directory_with_special_characters(tmp_path, blocks):
    train = Trainer(tmp_path / "a:b #1? [é]*")
    train.directory.mkdir()
    settings = {"model": SMALL_SHAPE_MODEL, "batch_size": 4, "validation_batches": 1}
    train("completion", blocks, steps=1, **settings)
    train("completion", blocks, "--resume", steps=2, workers=1, **settings)
    assert train.read_checkpoint_step() == 2
    assert list((train.directory / "run/tensorboard").glob("events.*"))


@pytest.mark.parametrize("name", ["a::b", "a\udcff"], ids=["colons", "not UTF-8"])
def test_unsupported_output_path_is_rejected(usip, tmp_path, name):
    error = usip("train", "detector", "--output", tmp_path / name, status=1)
    assert "must be UTF-8 and must not contain '::'" in error
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_shapes_and_discriminator_train_under_torchrun(train, blocks):
    (train.directory / "small.yaml").write_text(json.dumps({"model": SMALL_SHAPE_MODEL}))
    flags = "--config small.yaml --batch-size 4 --adversarial-weight 0.05 --larger-holes 0.5"
    run_torchrun(train.directory, f"completion blocks {flags}")
    assert train.read_recipe()["step"] == train.read_checkpoint_step() == 3
    assert list((train.directory / "run/tensorboard").glob("events.*"))


@pytest.mark.slow
def test_detector_fine_tunes_under_torchrun(train, sequence, drive, detector):
    run_torchrun(train.directory, f"detector {sequence} --streets 0 --learning-rate 1e-5")
    tuned = Detector(weights=train.weights)(drive[0].points)
    assert compute_repeatability(tuned.xyz, detector(drive[0].points).xyz, 128) > 50
    assert train.read_checkpoint_step() == 3


def test_worker_does_not_move_tensors_that_it_still_reads():
    scene = torch.arange(9)

    def make_batch(_):
        return scene, scene.data_ptr()

    schedule = Schedule(workers=1, validation_batches=6)
    batches = list(_BatchDataModule(make_batch, make_batch, schedule).val_dataloader())
    assert len(batches) == 6
    for tensor, address in batches:
        assert torch.equal(tensor, scene)
        assert address == scene.data_ptr()
