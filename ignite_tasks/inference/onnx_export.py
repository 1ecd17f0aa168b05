"""Writes an ONNX file and a script for it, after checking both against `predict`."""

import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ignite_tasks.core.atomic_io import write_atomically
from ignite_tasks.core.batches import apply_device_transform
from ignite_tasks.core.errors import DataError, RunError, UserError, import_extra, print_note
from ignite_tasks.core.predictions import expand_binary_logits
from ignite_tasks.core.tensors import get_network
from ignite_tasks.data.adapter import DatasetAdapter
from ignite_tasks.data.reading import collate_samples
from ignite_tasks.inference.backend import select_precision
from ignite_tasks.inference.run_classes import get_run_classes
from ignite_tasks.inference.runner import InferenceRunner

SCRIPT_TEMPLATE = Path(__file__).with_name("standalone_script.py")
SCORE_TOLERANCE = 2e-3
MAX_PIXEL_DIFFERENCE = 1  # PyTorch's resize rounds differently on some CPUs
PROBE_SHAPES = ((101, 150, 212), (7, 94, 64))  # frames, height and width of the generated files
RULE_KEYS = {"crop", "max_aspect", "antialias", "crop_rounding"}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "class": lambda logits: expand_binary_logits(logits).softmax(1),
    "multilabel": torch.sigmoid,
    "regression": lambda outputs: outputs,
}


class ExportRunner(InferenceRunner):
    """Keeps the pixels that a dataset's `predict` has read."""

    last_input: Tensor | None = None

    def read_input(self, read: Callable[[Path], Tensor], path: Path) -> Tensor:
        self.last_input = super().read_input(read, path)
        return self.last_input


class ScoringNetwork(nn.Module):
    """The dataset's `on_device`, the network and the output's activation, as one graph."""

    def __init__(self, network: nn.Module, on_device: Any, label_type: str) -> None:
        super().__init__()
        self.network, self.on_device, self.label_type = network, on_device, label_type

    def forward(self, inputs: Tensor) -> Tensor:
        labels = torch.zeros(inputs.shape[0], dtype=torch.int64)
        inputs, *_ = apply_device_transform(self.on_device, (inputs, labels))
        return ACTIVATIONS[self.label_type](self.network(inputs))


def export_onnx(run: ExportRunner, target: Path) -> None:
    """Write `target`, and `<stem>_predict.py` if that script can read the dataset's files."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    if (network := get_network(run.model)) is run.model:
        raise UserError(
            "An ONNX export needs the network that gives logits: wrap it as Classifier(network). "
            "To export the weights, use the suffix .pt or .safetensors."
        )
    script = target.with_name(f"{target.stem}_predict.py")
    script_text = SCRIPT_TEMPLATE.read_bytes()
    if script.exists() and not script.read_bytes().startswith(script_text.splitlines()[0]):
        raise UserError(f"{script} exists, and is not an exported script. Move it first.")
    run.precision = select_precision("fp32", run.device)
    adapter, classes = run.list_adapters()[0], get_run_classes(run)
    rule = dict(adapter.preprocessing or {})
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        probes = _predict_probe_files(run, adapter, rule, Path(directory))
        inputs, label_type = _get_example(adapter, probes)
        scoring = ScoringNetwork(network, adapter.on_device, label_type).eval()
        name = "pixels" if inputs.dtype == torch.uint8 else "inputs"
        program = _trace_network(scoring, inputs, name)
        rule["layout"] = _describe_input(inputs, bool(probes))
        metadata = {"classes": classes, "label_type": label_type, "preprocessing": rule}
        program.model.metadata_props.clear()
        program.model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with paths of the exporting machine
        with write_atomically(target) as partial:
            partial.write_bytes(program.model_proto.SerializeToString())
            session = onnxruntime.InferenceSession(str(partial))
            actual, expected = session.run(None, {name: inputs.numpy()})[0], scoring(inputs).numpy()
            if not np.allclose(actual, expected, SCORE_TOLERANCE, SCORE_TOLERANCE):
                difference = abs(actual - expected).max()
                raise RunError(f"The ONNX model's scores differ from PyTorch's by {difference:g}.")
        problem = _find_script_problem(session, rule, probes)
    print(f"Input `{name}`: {rule['layout']}. Output `scores`, for label_type={label_type!r}.")
    if problem:
        script.unlink(missing_ok=True)  # it belonged to the replaced model
        print_note(f"No standalone script was written, because {problem}.")
        return
    with write_atomically(script) as partial:
        partial.write_bytes(script_text)
    print(f"Script: {script.name}")


type Probes = dict[Path, tuple[Tensor, dict[str, Any]]]  # each file's pixels and prediction


def _predict_probe_files(
    run: ExportRunner, adapter: DatasetAdapter, rule: dict[str, Any], directory: Path
) -> Probes:
    """Generate files, so that the export needs no data, and pass them through `predict`."""
    probes: Probes = {}
    if adapter.predict is None or run.experiment.predict or not rule.keys() >= RULE_KEYS:
        return probes
    for index, (frame_count, height, width) in enumerate(PROBE_SHAPES):
        blocks = np.random.default_rng(index).integers(
            0, 256, (height // 4, width // 4, 3), np.uint8
        )
        image = Image.fromarray(blocks).resize((width, height))
        path = directory / f"{index}.{'mp4' if 'frames' in rule else 'png'}"
        if "frames" in rule:
            _write_moving_image(path, np.asarray(image), frame_count)
        else:
            image.save(path)
        prediction = adapter.predict(run, path)
        if (pixels := run.last_input) is not None:  # one view may lack the batch dimension
            sample_shape = pixels.shape[-4:] if "frames" in rule else pixels.shape[-3:]
            probes[path] = pixels.reshape(-1, *sample_shape), prediction
    return probes


def _write_moving_image(path: Path, image: np.ndarray, frame_count: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25, height=len(image), width=image.shape[1])
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(image, index, 1))))
        container.mux(stream.encode())


def _get_example(adapter: DatasetAdapter, probes: Probes) -> tuple[Tensor, str]:
    """Return a batch of one input, and the label type."""
    if probes:
        inputs, prediction = next(iter(probes.values()))
        is_regression, is_multilabel = "value" in prediction, "labels" in prediction
    else:
        if not adapter.is_stream and not len(adapter.dataset):
            raise DataError(
                "An ONNX export of this run needs one sample, but its dataset is empty."
            )
        sample = next(iter(adapter.dataset)) if adapter.is_stream else adapter.dataset[0]
        (batch,), _ = collate_samples(adapter, [sample], 1)
        if len(batch) != 2 or not all(map(torch.is_tensor, batch)):
            raise UserError("An ONNX export needs samples of one input tensor and a label.")
        inputs, labels = batch
        is_regression = labels.is_floating_point() and labels.shape[1:] == (1,)
        is_multilabel = labels.dtype == torch.bool and labels.ndim == 2
    return inputs[:1], "regression" if is_regression else "multilabel" if is_multilabel else "class"


def _describe_input(inputs: Tensor, is_rgb: bool) -> str:
    shape = " x ".join(["B", *map(str, inputs.shape[1:])])
    description = f"{str(inputs.dtype).removeprefix('torch.')} {shape}"
    return description + (
        ", RGB; the graph normalises it" if is_rgb else ", as the dataset gives it"
    )


def _trace_network(scoring: nn.Module, inputs: Tensor, name: str) -> Any:
    try:
        with _hide_exporter_messages():
            return torch.onnx.export(
                scoring,
                (torch.cat([inputs, inputs]),),  # a dimension of size 1 would be taken as constant
                input_names=[name],
                output_names=["scores"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot convert this network to ONNX: {reason}") from None


@contextmanager
def _hide_exporter_messages() -> Iterator[None]:
    """They concern PyTorch's internals, and the result is checked afterwards."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _find_script_problem(session: Any, rule: dict[str, Any], probes: Probes) -> str | None:
    from ignite_tasks.inference import standalone_script

    if not probes:
        return "the run does not read its files with a bundled video or image dataset's `predict`"
    for path, (pixels, expected) in probes.items():
        actual_pixels = standalone_script.read_input(str(path), rule)[None].astype(int)
        if actual_pixels.shape != pixels.shape:
            return f"`predict` averages {len(pixels)} views, and the script takes one"
        if abs(actual_pixels - pixels.numpy()).max() > MAX_PIXEL_DIFFERENCE:
            return "the dataset samples or crops frames otherwise than its `preprocessing` states"
        actual = standalone_script.predict_file(session, str(path))
        pairs = [
            (actual["scores"].get(k, np.nan), v) for k, v in expected.get("scores", {}).items()
        ]
        pairs += [(actual["value"], expected["value"])] if "value" in expected else []
        is_exact = np.array_equal(actual_pixels, pixels.numpy())
        tolerances: dict[str, Any] = {"rtol": SCORE_TOLERANCE, "atol": SCORE_TOLERANCE}
        if is_exact and not np.allclose(*np.array(pairs).T, **tolerances):
            return "the dataset's `predict` gives other scores than the network's"
    return None
