"""The test protocol: certify every image, then run attacks to check the certificates."""

import math
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from ignite_tasks.core.atomic_io import write_atomically, write_json
from ignite_tasks.core.errors import UserError, format_suggestion, print_note
from ignite_tasks.core.protocols import Run
from ignite_tasks.lipschitz.attacks import Attack, CarliniWagner, DeepFool, Network
from ignite_tasks.lipschitz.certificate import Certifier
from ignite_tasks.lipschitz.inequality import estimate_radii, sample_gradient_norms
from ignite_tasks.lipschitz.input_range import UNIT_RANGE, InputRange, check_input_range
from ignite_tasks.lipschitz.operators import check_method
from ignite_tasks.lipschitz.radius_plot import plot_accuracy

ATTACKS: dict[str, Callable[..., Attack]] = {"deepfool": DeepFool, "cw_100_1": CarliniWagner}
BATCH_SIZES = {"cpu": 100, "cuda": 1000}


class RobustnessEvaluation:
    """An experiment's `evaluate`, which reports certified accuracy and accuracy under attack.

    Args:
        dataset: The test images and their labels.
        radii: The L2 radii at which accuracy is reported.
        attacks: Names of built-in attacks and paths of attack files, or a mapping from names to
            attacks. Built-in attacks use the model's `input_range`. None only certifies.
        attacked: The number of images to attack, from the first. None attacks all.
        nograd: Whether to skip the radii from sampled gradients on the attacked images.
        method: How convolutions are bounded: "fourier", "exact" or "power".
    """

    def __init__(
        self,
        dataset: Any,
        radii: Sequence[float] = (0.1, 0.2, 0.5, 1.0),
        attacks: Sequence[str] | Mapping[str, Attack] | None = tuple(ATTACKS),
        attacked: int | None = 1000,
        nograd: bool = False,
        method: str = "fourier",
    ) -> None:
        if attacked is not None and attacked < 1:
            raise UserError(f"attacked must be >= 1, or None for all images, got {attacked=}.")
        if not radii or not all(isinstance(r, int | float) and 0 <= r < math.inf for r in radii):
            raise UserError(f"radii must be a list of finite numbers >= 0, got {radii=}.")
        self.dataset, self.radii, self.attacked = dataset, radii, attacked
        self.nograd, self.method = nograd, check_method(method)
        self.attacks = attacks if isinstance(attacks, Mapping) else _load_attacks(attacks or ())

    def __call__(self, run: Run) -> dict[str, float]:
        model: Any = run.model
        certifier = Certifier(model.network, model.input_shape, self.method)

        def certify_batch(_: Network, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
            logits = certifier.logits(images)
            return logits, labels, certifier.radius(logits, labels)

        logits, labels, certified = _map_network(run, self.dataset, certify_batch)
        scores = {
            "images": len(labels),
            "accuracy": _compute_fraction(logits.argmax(1) == labels),
            "median_radius": _compute_median(certified),
            "lipschitz_bound": certifier.bound,
            **self._compute_accuracies("certified_accuracy", certified),
        }
        distances = {name: self._run_attack(run, attack) for name, attack in self.attacks.items()}
        if distances:
            scores |= self._score_attacks(run, logits, labels, certified, distances)
        if run.rank == 0:
            record = {"method": self.method, "bound": certifier.bound, "layers": certifier.factors}
            write_json(run.output("certificate.json"), record)
            plot_accuracy(run, certified, distances)
        return scores

    def _compute_accuracies(self, key: str, distances: Tensor) -> dict[str, float]:
        return {f"{key}@{radius:g}": _compute_fraction(distances > radius) for radius in self.radii}

    def _get_attacked_subset(self) -> Subset:
        return Subset(self.dataset, range(len(self.dataset))[: self.attacked])

    def _run_attack(self, run: Run, attack: Any) -> Tensor:
        """Return the distances. A built-in attack is still a class, and needs the input range."""
        input_range: InputRange = getattr(run.model, "input_range", UNIT_RANGE)
        is_built_in = attack in ATTACKS.values()
        attack = attack(input_range=input_range) if is_built_in else attack

        def attack_batch(network: Network, images: Tensor, labels: Tensor) -> Tensor:
            if is_built_in:
                check_input_range(images, input_range, "LipschitzClassifier")
            return attack(network, images, labels)[1]

        return _map_network(run, self._get_attacked_subset(), attack_batch).double()

    def _score_attacks(
        self,
        run: Run,
        logits: Tensor,
        labels: Tensor,
        certified: Tensor,
        distances: dict[str, Tensor],
    ) -> dict[str, float]:
        """Compare each attack's `distances` with the certificates, and save its table."""
        closest = torch.stack(list(distances.values())).amin(0)
        image_count = len(closest)
        scores: dict[str, float] = {"attacked_images": image_count}
        scores |= self._compute_accuracies("attacked_accuracy", closest)
        columns = [certified := certified[:image_count]]
        if not self.nograd:
            gradient_norms = _map_network(
                run,
                self._get_attacked_subset(),
                lambda network, images, _: sample_gradient_norms(network, images),
            )
            columns += estimate_radii(logits[:image_count], labels[:image_count], gradient_norms)
            scores["median_global_radius"] = _compute_median(columns[1])
            scores["median_local_radius"] = _compute_median(columns[2])
        for name, attack_distances in distances.items():
            ratios = (attack_distances / certified)[certified > 0]
            scores[f"{name}/median_distance"] = _compute_median(attack_distances)
            scores[f"{name}/median_ratio"] = _compute_median(ratios)
            scores |= self._compute_accuracies(f"{name}/accuracy", attack_distances)
            scores[f"{name}/failures"] = int(attack_distances.isinf().sum())
            scores[f"{name}/violations"] = int((attack_distances < certified).sum())
            if run.rank == 0:
                with (
                    write_atomically(run.output(f"inequality_{name}.npy")) as path,
                    path.open("wb") as file,
                ):
                    np.save(file, torch.stack([*columns, attack_distances], 1).numpy())
        scores["violations"] = int((closest < certified).sum())
        if scores["violations"] and run.rank == 0:
            print_note(
                f"An attack succeeded INSIDE the certified radius of {scores['violations']} images."
            )
        return scores


def _map_network(run: Run, dataset: Any, fn: Callable[..., Any]) -> Any:
    """Map `fn(network, images, labels)` in float32, as rounding could fake a successful attack."""

    def apply_to_batch(model: Any, images: Tensor, labels: Tensor) -> Any:
        no_tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with torch.autocast(run.device.type, enabled=False), no_tf32:
            return fn(model.network, images, labels)

    return run.map(dataset, apply_to_batch, BATCH_SIZES[run.device.type])[0]


def _load_attacks(names: Sequence[str]) -> dict[str, Any]:
    attacks: dict[str, Any] = {}
    for name in names:
        if name in ATTACKS:
            attacks[name] = ATTACKS[name]
        elif name.endswith(".py") and Path(name).is_file():
            attacks[Path(name).stem] = _load_attack_file(name)
        else:
            raise UserError(
                f"Each entry of attacks must be {', '.join(ATTACKS)} or an existing .py file, "
                f"got {name!r}.{format_suggestion(name, ATTACKS)}"
            )
    return attacks


def _load_attack_file(path: str) -> Attack:
    namespace = runpy.run_path(path)
    if "attacker" not in namespace:
        raise UserError(f"{path} must define `attacker`, a class such as CarliniWagner.")
    arguments, options = namespace.get("attacker_args", ()), namespace.get("attacker_kwargs", {})
    return namespace["attacker"](*arguments, **options)


def _compute_fraction(mask: Tensor) -> float:
    return float(mask.double().mean())


def _compute_median(values: Tensor) -> float:
    return float(np.median(values.numpy())) if len(values) else math.nan
