"""The training loop that all models share."""

import copy
import math
import os
import re
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from usip_core.config import Config
from usip_core.errors import InputError, format_error, logger
from usip_core.io.atomic import open_atomic_output
from usip_core.runtime.cuda_graphs import capture_graph
from usip_core.runtime.device import check_device, has_fast_bfloat16
from usip_core.runtime.weights import TensorFile, get_inherited_terms, read_weights, save_weights
from usip_core.training.muon import StackedMuon
from usip_core.training.recipes import Schedule

_IGNORED_WARNINGS = "many workers|is not empty|before the epoch ended|logging interval|LeafSpec"
_MIN_MUON_SIDE = 24  # smaller matrices use AdamW

BatchFactory = Callable[[np.random.Generator], Any]
Metrics = dict[str, Tensor | float]  # the keys are stored in the metadata of weights files


@dataclass(frozen=True)
class TrainingRun:
    output_directory: Path
    device: str = "auto"
    resume: bool = False

    def __post_init__(self) -> None:
        # Lightning parses "::" as a chain of URLs, and TensorBoard accepts only UTF-8.
        if re.search("::|[\udc80-\udcff]", path := str(self.output_directory.resolve())):
            raise InputError(f"the --output path {path!r} must be UTF-8 and must not contain '::'")
        if self.resume and not self.checkpoint_path.is_file():
            raise InputError(f"nothing to resume: {self.checkpoint_path} does not exist")
        if not self.resume and self.checkpoint_path.exists():
            raise InputError(f"{self.checkpoint_path} exists; pass --resume or another --output")
        if not self.resume and self.weights_path.exists():
            raise InputError(f"{self.weights_path} exists; remove it or pass another --output")
        check_device(self.device)

    @property
    def accelerator(self) -> torch.device:
        """This process's device."""
        if self.device == "cpu" or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

    @property
    def checkpoint_path(self) -> Path:
        return self.output_directory / "last.ckpt"

    @property
    def weights_path(self) -> Path:
        return self.output_directory / "weights.safetensors"


class TrainingTask(lightning.LightningModule):
    """A network with its losses. Subclasses implement `compute_metrics`."""

    kind: str  # of the weights file
    selection_metric: str  # the weights with its highest validation value are saved
    best: Tensor  # that value; checkpoints store it under this name
    saved_step: int | None = None  # of the weights that this process saved last
    learning_rate: Tensor  # on the device, so that a replayed CUDA graph follows the schedule

    def __init__(
        self, network: nn.Module, config: Config, recipe: Schedule, run: TrainingRun
    ) -> None:
        super().__init__()
        self._inherited_terms = "unknown"
        if (start := recipe.start_from) != "none":
            self._inherited_terms = get_inherited_terms(start, self.kind)
            try:
                self.load_initial_weights(network, read_weights(start, self.kind))
            except RuntimeError as error:
                message = f"weights '{start}' do not match the model config; pass --start-from none"
                raise InputError(message) from error
        # Weights files store the recipe and get shared, so the user's directories are removed.
        self.schedule = recipe.replace_fields({"start_from": Path(start).name})
        self.network, self.model_config, self.run = network, config, run
        self.automatic_optimization = False
        self.register_buffer("best", torch.tensor(-math.inf))
        self.register_buffer("learning_rate", torch.tensor(0.0), persistent=False)
        self._graphs: dict[Hashable, tuple[Any, Callable[[], None], Metrics]] = {}

    def load_initial_weights(self, network: nn.Module, file: TensorFile) -> None:
        """Copy the tensors of `file` into `network`. Raise RuntimeError if they do not fit."""
        network.load_state_dict(file.tensors)

    def compute_metrics(self, batch: Any) -> Metrics:
        """Return named scalars for `batch`, including "loss"."""
        raise NotImplementedError

    def get_graph_key(self, batch: Any) -> Hashable:
        """Return a key that batches share if one CUDA graph can replay them; None disables that."""
        return None

    @property
    def progress(self) -> float:
        """The completed fraction of the schedule's steps."""
        return self.global_step / self.schedule.steps

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return AdamW for each child module, network first, then Muon for its larger matrices."""
        decay, is_muon = self.schedule.weight_decay, self.schedule.optimiser == "muon"
        matrices = [weight for weight in self.network.parameters() if is_muon and weight.ndim == 2]
        matrices = [weight for weight in matrices if min(weight.shape) >= _MIN_MUON_SIDE]
        optimizers: list[torch.optim.Optimizer] = []
        for child in self.children():
            weights = [weight for weight in child.parameters() if weight not in set(matrices)]
            optimizers.append(torch.optim.AdamW(weights, weight_decay=decay, fused=True))
        return [*optimizers, StackedMuon(matrices, decay)] if matrices else optimizers

    def step_optimizers(self, loss: Tensor, child: nn.Module) -> None:
        """Backpropagate `loss` and update the parameters of the module `child`."""
        parameters = set(child.parameters())
        child.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            self.manual_backward(loss)
            nn.utils.clip_grad_norm_(child.parameters(), self.schedule.max_gradient, foreach=True)
            for optimizer in self.trainer.optimizers:
                group = optimizer.param_groups[0]
                if group["params"][0] in parameters:
                    group |= {"lr": self.learning_rate, "capturable": self.learning_rate.is_cuda}
                    optimizer.step()
        # Autocast caches casts of the weights, which have just changed.
        torch.clear_autocast_cache()

    def train_batch(self, batch: Any) -> Metrics:
        """Take one optimizer step on `batch` and return its detached metrics."""
        metrics = self.compute_metrics(batch)
        self.step_optimizers(torch.as_tensor(metrics["loss"]), self.network)
        self.zero_grad()
        return {name: torch.as_tensor(value).detach() for name, value in metrics.items()}

    def training_step(self, batch: Any) -> None:
        self.learning_rate.fill_(self.schedule.compute_learning_rate(self.global_step))
        is_single_gpu = self.learning_rate.is_cuda and self.trainer.world_size == 1
        key = self.get_graph_key(batch) if is_single_gpu else None
        metrics = self.train_batch(batch) if key is None else self._replay_graph(batch, key)
        # Lightning counts the steps of its wrapper. With no gradients, this step only counts.
        wrappers: Any = self.optimizers()
        (wrappers[0] if isinstance(wrappers, list) else wrappers).step()
        if self.global_step % self.trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self.log_dict({f"train/{name}": value for name, value in metrics.items()}, batch_size=1)

    def _replay_graph(self, batch: Any, key: Hashable) -> Metrics:
        """A step has thousands of small kernels, whose launch overhead exceeds their run time."""
        if key not in self._graphs:
            self._graphs[key] = batch, *capture_graph(lambda: self.train_batch(batch))
        static_batch, replay, metrics = self._graphs[key]
        for buffer, value in zip(static_batch, batch, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(value)
        replay()
        return metrics

    def validation_step(self, batch: Any) -> None:
        for name, value in self.compute_metrics(batch).items():
            is_shown = name in ("loss", self.selection_metric)
            self.log(f"val/{name}", value, prog_bar=is_shown, batch_size=1, sync_dist=True)

    def on_validation_epoch_end(self) -> None:
        logged = self.trainer.callback_metrics.items()
        metrics = {name: round(float(value), 4) for name, value in logged if name[:4] == "val/"}
        score, step = metrics[f"val/{self.selection_metric}"], self.global_step
        if is_best := bool(score > self.best):
            self.best.fill_(score)
        if not self.trainer.is_global_zero:
            return
        when = f"at step {step}" if step else "before training"
        suffix = "" if is_best else f"; the weights with {self.best:.4g} are kept"
        tqdm.write(f"validation {when}: {self.selection_metric} {score:.4g}{suffix}")
        if is_best:
            self.saved_step = step
            recipe = self.schedule.to_dict() | {"step": step, **metrics}
            recipe["inherited_terms"] = self._inherited_terms
            save_weights(self.run.weights_path, self.kind, self.network, self.model_config, recipe)


class _BatchDataModule(lightning.LightningDataModule):
    """Generates each batch from a seed of its own, so that a resumed run sees the same data."""

    def __init__(
        self, training: BatchFactory, validation: BatchFactory, schedule: Schedule
    ) -> None:
        super().__init__()
        self.training, self.validation, self.schedule = training, validation, schedule

    def train_dataloader(self) -> DataLoader[Any]:
        assert self.trainer is not None
        # One Lightning epoch is the interval between two validations.
        steps = range(self.trainer.global_step, self.schedule.steps)[: self.schedule.validate_every]
        seed = [self.schedule.seed, 1 + self.trainer.global_rank]
        return self._make_loader(self.training, seed, steps)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._make_loader(self.validation, [0, 0], range(self.schedule.validation_batches))

    def _make_loader(self, factory: BatchFactory, seed: list[int], indices: Any) -> DataLoader[Any]:
        def generate_batch(index: Any) -> Any:
            batch = factory(np.random.default_rng([*seed, index]))
            # A worker's feeder thread moves a batch's tensors to shared memory and frees their
            # storage. It must get copies, or the next batch could read a scene that is being freed.
            return copy.deepcopy(batch) if self.schedule.workers else batch

        return DataLoader(
            indices,
            None,
            num_workers=self.schedule.workers,
            collate_fn=generate_batch,
            # Forked workers share the gigabytes of scenes, which forkserver would copy to each.
            multiprocessing_context="fork" if self.schedule.workers else None,
        )


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages checkpoints in the system's temporary directory, which is not atomic."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with open_atomic_output(Path(path), overwrite=True) as temporary_path:
            torch.save(checkpoint, temporary_path)

    def load_checkpoint(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().load_checkpoint(path, *arguments, **keywords)
        except Exception as error:  # torch raises a different type for each form of corruption
            raise InputError(f"{path} is damaged: {format_error(error, 120)}") from error


def run_training(task: TrainingTask, training: BatchFactory, validation: BatchFactory) -> Path:
    """Train `task` and return the path of the weights with the best validation score."""
    run, schedule, directory = task.run, task.schedule, task.run.output_directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    is_mixed = schedule.mixed_precision and has_fast_bfloat16(run.accelerator)
    # torchrun sets these variables.
    world_size, local_size = (int(os.getenv(key, 1)) for key in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    trainer = lightning.Trainer(
        accelerator=run.accelerator.type,
        devices=local_size,
        num_nodes=world_size // local_size,
        # A step may skip the discriminator, or the heads for other point counts.
        strategy="ddp_find_unused_parameters_true" if world_size > 1 else "auto",
        use_distributed_sampler=False,  # each process has its own seeds
        precision="bf16-mixed" if is_mixed else "32-true",
        max_epochs=-1,
        max_steps=schedule.steps,
        reload_dataloaders_every_n_epochs=1,
        # The initial weights are validated too, so that worse ones never replace them.
        num_sanity_val_steps=0 if run.resume or schedule.start_from == "none" else -1,
        log_every_n_steps=min(50, schedule.steps, schedule.validate_every),
        enable_model_summary=False,
        logger=TensorBoardLogger(directory, name="", version="tensorboard"),
        plugins=[_AtomicCheckpointIO()],
        callbacks=[
            ModelCheckpoint(directory, run.checkpoint_path.stem, enable_version_counter=False),
            TQDMProgressBar(refresh_rate=25, leave=True),
        ],
    )
    batches = _BatchDataModule(training, validation, schedule)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*({_IGNORED_WARNINGS})")
        checkpoint = directory / run.checkpoint_path.name if run.resume else None
        trainer.fit(task, batches, ckpt_path=checkpoint, weights_only=True)
    if task.saved_step == 0:
        logger.warning(
            f"training did not improve the validation score, so {run.weights_path} holds the "
            "initial weights; add data, or try more --steps or a lower --learning-rate"
        )
    return run.weights_path
