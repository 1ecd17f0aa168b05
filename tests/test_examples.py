"""Each file in examples/ equals its plain loop, and resumes exactly."""

import copy

import pytest
import torch
from plain_loop import (
    get_epoch_seed,
    list_batch_indices,
    run_experiment_file,
    seed_update,
    split_rows,
)
from sklearn.metrics import f1_score
from support import (
    ROOT,
    assert_same_run,
    read_checkpoint,
    read_json,
    read_log,
    run_command,
    run_on_ranks,
)
from torch.nn.functional import softplus

EXAMPLES = ROOT / "examples"
STOP_LINES = """
import os, signal

def request_stop(trainer):
    if str(trainer.iteration) == os.environ.get("STOP_ITERATION"):
        signal.raise_signal(signal.SIGTERM)

request_stop.read_only = True
extension.append(request_stop)
"""
# The commands use half precision on a CPU only where it is fast.
HALF_PRECISION_LINES = """
from ignite_tasks.inference import backend, runner
runner.select_precision = lambda name, device: backend.Precision(device, torch.{})
"""
SETTINGS = {
    "gan": {"epoch": 2},
    "text_classifier": {"epoch": 3, "lr": 1e-3},
    "endless_stream": {"update_count": 25, "epoch_length": 10},
    "ema_classifier": {"epoch": 2},
}


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    import transformers

    directory = tmp_path_factory.mktemp("distilbert")
    text = (EXAMPLES / "text_classifier.py").read_text()
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(filter(str.isalpha, text.replace('"', " ").split()))),
    ]
    transformers.DistilBertTokenizer(
        {token: index for index, token in enumerate(tokens)}
    ).save_pretrained(directory)
    config = transformers.DistilBertConfig(
        vocab_size=len(tokens), dim=16, hidden_dim=16, n_layers=1, n_heads=2
    )
    torch.manual_seed(0)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def get_settings(request):
    def get_example_settings(name):
        is_text = name == "text_classifier"
        return SETTINGS[name] | (
            {"checkpoint": request.getfixturevalue("tiny_checkpoint")} if is_text else {}
        )

    return get_example_settings


def train_with_and_without_stop(name, settings, directory, world_size=1, added="", options=()):
    """Returns the unbroken run, after checking that a run stopped at update 5 equals it."""
    path = directory / f"{name}.py"
    path.write_text((EXAMPLES / f"{name}.py").read_text() + STOP_LINES + added)
    arguments = [
        "train",
        path,
        *(f"--set={key}={value}" for key, value in settings.items()),
        *options,
    ]

    def run_example(run_name, loader_count, **keywords):
        command = [*arguments, "--name", run_name, "-l", loader_count]
        if options:
            return run_command(*command, cwd=directory, **keywords)
        return run_on_ranks(world_size, *command, cwd=directory, **keywords)

    unbroken = run_example("unbroken", 0)
    run_example("resumed", 1, status=143, env={"STOP_ITERATION": "5"})
    assert_same_run(run_example("resumed", 1).run, unbroken.run)
    assert "cuda_graph is off" not in unbroken.stderr or name == "text_classifier"
    return unbroken.run


def train_gan(names, world_size):
    model, optimizers, iteration = names.model, names.optimizer, 0
    for epoch in range(names.epoch):
        for rows in list_batch_indices(1024, 64, epoch):
            optimizers["g"].param_groups[0]["lr"] = 1e-3 * (1 - iteration / 16 / names.epoch)
            noise = []
            for rank in range(world_size):
                seed_update(iteration, rank)
                noise.append(torch.randn(64 // world_size, 8))
            real, fake = names.dataset[0].tensors[0][rows], model.g(torch.cat(noise))
            optimizers["d"].zero_grad()
            (softplus(-model.d(real)).mean() + softplus(model.d(fake.detach())).mean()).backward()
            optimizers["d"].step()
            optimizers["g"].zero_grad()
            softplus(-model.d(fake)).mean().backward()
            optimizers["g"].step()
            iteration += 1
    return model


def train_text_classifier(names, world_size):
    model, iteration = names.model.train(), 0
    for epoch in range(names.epoch):
        torch.manual_seed(get_epoch_seed(epoch))
        for rows in list(names.dataset[0].batch_sampler):
            names.optimizer.zero_grad()
            for rank, shard in enumerate(split_rows(rows, world_size)):
                seed_update(iteration, rank)
                loss = model(**names.collator([names.train_set[row] for row in shard])).loss
                (loss * len(shard) / len(rows)).backward()
            names.optimizer.step()
            iteration += 1
    return model


def train_endless_stream(names, world_size):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(names.optimizer, names.update_count)
    for start in range(0, 32 * names.update_count, 32):
        batch = torch.utils.data.default_collate(
            [names.build_sample(i) for i in range(start, start + 32)]
        )
        names.optimizer.zero_grad()
        names.model(*batch)["loss"].backward()
        names.optimizer.step()
        scheduler.step()
    return names.model


def train_ema_classifier(names, world_size):
    model, average = names.model, copy.deepcopy(names.model)
    for epoch in range(names.epoch):
        for rows in list_batch_indices(1408, 64, epoch):
            names.optimizer.zero_grad()
            for rank, shard in enumerate(split_rows(rows, world_size)):
                buffers = [buffer.clone() for buffer in model.buffers()]
                (model(names.images[shard], names.labels[shard])["loss"] / world_size).backward()
                for buffer, value in zip(model.buffers(), buffers if rank else ()):
                    buffer.copy_(value)
            names.optimizer.step()
            for mean, value in zip(average.state_dict().values(), model.state_dict().values()):
                mean.copy_(0.9 * mean + 0.1 * value if mean.is_floating_point() else value)
    return average


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SETTINGS)
def test_an_example_equals_its_plain_loop_and_resumes_exactly(
    name, world_size, get_settings, tmp_path
):
    run = train_with_and_without_stop(name, get_settings(name), tmp_path, world_size)
    names = run_experiment_file(EXAMPLES / f"{name}.py", **get_settings(name))
    expected = globals()[f"train_{name}"](names, world_size).eval()
    actual = {key: value for key, value in read_checkpoint(run).items() if "k_lin.bias" not in key}
    # The gradient of an attention key's bias is rounding noise, which Adam amplifies.
    torch.testing.assert_close(
        actual, {key: expected.state_dict()[key] for key in actual}, rtol=1e-3, atol=1e-4
    )
    last_entry = read_log(run)[-1]
    if name == "endless_stream":
        assert [entry["iteration"] for entry in read_log(run)] == [10, 20, 25]
        assert last_entry["val/main/loss"] == pytest.approx(
            expected(*names.dataset[1].tensors)["loss"].item(), rel=1e-3
        )
    if name == "ema_classifier":
        images, labels = names.dataset[1].tensors
        macro_f1 = f1_score(labels, expected.network(images).argmax(1), average="macro")
        assert last_entry["val/macro_f1"] == pytest.approx(macro_f1)
        scores = read_json(run_on_ranks(world_size, "evaluate", run, "-l", 0, cwd=tmp_path).run)
        assert scores["val/macro_f1"] == pytest.approx(
            max(e["val/macro_f1"] for e in read_log(run))
        )


def assert_similar_losses(run, reference):
    key = next(key for key in read_log(run)[-1] if key.startswith("main/") and key.endswith("loss"))
    assert read_log(run)[-1][key] == pytest.approx(read_log(reference)[-1][key], rel=0.25)


def train_reference(name, settings, directory, *options):
    overrides = [f"--set={key}={value}" for key, value in settings.items()]
    return run_command(
        "train", EXAMPLES / f"{name}.py", *overrides, "-l", 0, *options, cwd=directory
    ).run


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SETTINGS)
def test_an_example_trains_in_half_precision_on_two_ranks(name, dtype, get_settings, tmp_path):
    run = train_with_and_without_stop(
        name, get_settings(name), tmp_path, 2, HALF_PRECISION_LINES.format(dtype)
    )
    assert_similar_losses(run, train_reference(name, get_settings(name), tmp_path, "-g", -1))


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_compiled_example_equals_the_eager_one(name, get_settings, tmp_path):
    run = train_with_and_without_stop(name, get_settings(name) | {"compile": "always"}, tmp_path)
    reference = train_reference(name, get_settings(name), tmp_path, "-g", -1)
    assert read_log(run) == [pytest.approx(entry, rel=1e-2) for entry in read_log(reference)]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["gan", "endless_stream", "ema_classifier"])
def test_an_example_resumes_exactly_when_captured(name, precision, get_settings, tmp_path):
    fast_settings = {
        "precision": precision,
        "cuda_graph": True,
        "deterministic": True,
        "compile": precision == "bf16",
    }
    run = train_with_and_without_stop(
        name, get_settings(name) | fast_settings, tmp_path, options=["-g", 0]
    )
    assert_similar_losses(run, train_reference(name, get_settings(name), tmp_path, "-g", -1))
