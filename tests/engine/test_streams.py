"""IterableDatasets, adopted DataLoaders, mapping batches and `stop_trigger`."""

import itertools
import random
import uuid

import pytest
import torch
from ignite.engine import Events
from support import read_log, run_on_ranks
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    get_worker_info,
)

from extensions import Extension, PreciseBN, UserError


class Recorder(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.batches = {True: [], False: []}

    def forward(self, x):
        self.batches[self.training].append(x.flatten().tolist())
        return super().forward(x.float().view(-1, 1) / 100).square().mean()


class ShuffledStream(IterableDataset):
    """Shuffles anew at each pass, and shards itself by loader process."""

    def __iter__(self):
        worker = get_worker_info()
        values = (random.Random(worker.seed - worker.id) if worker else random).sample(
            range(22), 22
        )
        yield from values[worker.id :: worker.num_workers] if worker else values


class StatefulStream(IterableDataset):
    def __init__(self):
        self.position = self.read_count = 0

    def __iter__(self):
        while self.position < 22:
            self.position, self.read_count = self.position + 1, self.read_count + 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


STREAMS = {
    "shuffled": ShuffledStream,
    "stateful": StatefulStream,
    "sharded": lambda: DataLoader(ShuffledStream(), 4, num_workers=2),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_pass_has_each_sample_once_with_any_loaders_and_stops(train_objects, name):
    def list_batches(run_name, stops):
        batches = []
        for loader_threads, limit in stops:
            model = Recorder()
            settings = {
                "loader_threads": loader_threads,
                "stop_trigger": (limit, "iteration"),
                "run_name": run_name,
            }
            log = train_objects(
                model=model,
                dataset=(STREAMS[name](), STREAMS[name]()),
                batchsize=4,
                epoch=2,
                **settings,
            ).log
            batches += model.batches[True]
        assert sorted(itertools.chain(*model.batches[False][-6:])) == list(range(22))
        assert (log[-1]["epoch"], log[-1]["iteration"]) == (2, 12)
        return batches

    expected = list_batches("unbroken", [(0, 99)])
    assert [sorted(itertools.chain(*expected[start : start + 6])) for start in (0, 6)] == [
        list(range(22))
    ] * 2
    assert (expected[:6] == expected[6:]) == (name == "stateful")
    assert list_batches("resumed", [(3, 3), (0, 6), (1, 11), (2, 99)]) == expected


def test_a_stream_with_a_state_dict_does_not_read_skipped_samples(train_objects):
    for limit in (3, 5):
        stream = StatefulStream()
        train_objects(
            model=Recorder(),
            dataset=(stream, None),
            batchsize=2,
            epoch_length=50,
            stop_trigger=(limit, "iteration"),
            run_name="run",
        )
    assert stream.read_count == 4


def test_epoch_length_continues_across_passes_and_precise_bn_leaves_the_position(train_objects):
    model = Recorder()
    model.norm = nn.BatchNorm1d(1)
    log = train_objects(
        model=model,
        dataset=(StatefulStream(), None),
        batchsize=11,
        epoch_length=3,
        epoch=2,
        extension=[PreciseBN(1)],
    ).log
    assert [entry["iteration"] for entry in log] == [3, 6]
    assert [batch[0] for index, batch in enumerate(model.batches[True]) if index % 4 != 3] == [
        0,
        11,
    ] * 3


RANK_STREAM = """
sharded = True

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        rank = int(os.environ["RANK"]) * sharded
        for index in [range(0, 15), range(15, 21)][rank]:
            yield torch.full((4,), float(index)), index % 2

def forward(x, y):
    return {"loss": model.network(x).square().mean() / 1e4, "index": x.mean()}

dataset, model.forward = (Stream(), Stream()), forward
"""


def test_uneven_shards_count_each_sample_once_and_an_unsharded_stream_is_refused(
    write_experiment, tmp_path
):
    arguments = ["train", write_experiment(RANK_STREAM), "-l", 1]
    entry = read_log(run_on_ranks(2, *arguments, cwd=tmp_path).run)[0]
    assert (entry["iteration"], entry["main/index"], entry["val/main/index"]) == (4, 10, 10)
    refused = run_on_ranks(2, *arguments, "--set", "sharded=false", cwd=tmp_path, status=2)
    assert "same samples" in refused.stderr


def test_a_data_loaders_sampler_collator_and_batch_size_are_adopted(train_objects):
    def build_loaders():
        options = {"batch_size": 4, "collate_fn": lambda samples: 10 * torch.tensor(samples)}
        return [
            DataLoader(range(30), sampler=SubsetRandomSampler(rows), **options)
            for rows in (range(10), range(20, 25))
        ]

    models = [Recorder(), Recorder()]
    for loader_threads, model in enumerate(models):
        train_objects(
            model=model,
            dataset=build_loaders(),
            batchsize=None,
            epoch=2,
            loader_threads=loader_threads,
        )
    training, validation = models[0].batches[True], models[0].batches[False]
    assert models[0].batches == models[1].batches
    assert list(map(len, training)) == [4, 4, 2] * 2
    assert sorted(itertools.chain(*training[:3])) == list(range(0, 100, 10))
    assert training[:3] != training[3:]
    assert sorted(itertools.chain(*validation[:2])) == list(range(200, 250, 10))


class KeywordModel(nn.Linear):
    def forward(self, inputs, target, scale=1):
        output = super().forward(inputs)
        return {"loss": (output - target).square().mean(), "output": output, "name": "ignored"}


class MappingModel(KeywordModel):
    def forward(self, batch):
        return super().forward(**batch)


def test_a_mapping_is_passed_as_keywords_or_as_one_argument(train_objects):
    samples = [
        {"target": torch.ones(1), "inputs": torch.full((2,), index / 16)} for index in range(16)
    ]
    logs = []
    for model_type in (KeywordModel, MappingModel):
        torch.manual_seed(0)
        logs.append(train_objects(model=model_type(2, 1), dataset=(samples, samples)).log[-1])
    assert logs[0]["val/main/loss"] == logs[1]["val/main/loss"]
    assert [key for key in logs[0] if "main/" in key] == ["main/loss", "val/main/loss"]
    with pytest.raises(UserError, match="match only some parameters.*'text'"):
        train_objects(
            model=KeywordModel(2, 1), dataset=([sample | {"text": ""} for sample in samples], None)
        )


@pytest.mark.parametrize(
    ("epoch", "stop_trigger", "expected"),
    [
        (None, (6, "iteration"), [4, 6]),
        (1, (6, "iteration"), [4]),
        (None, (100, "sample"), [4, 7]),
        (None, (1.5, "epoch"), [4, 6]),
        (
            None,
            lambda trainer: trainer.epoch == 2 and "val/main/loss" in trainer.observation,
            [4, 8],
        ),
    ],
)
def test_the_first_stop_condition_ends_the_run(train_objects, epoch, stop_trigger, expected):
    log = train_objects(epoch=epoch, stop_trigger=stop_trigger).log
    assert [entry["iteration"] for entry in log if "val/main/loss" in entry] == expected


def list_values(train_objects, build_dataset, stops, is_training=True, **settings):
    """The values that the model gets in a run that is continued at each of `stops`."""
    values, run_name = [], uuid.uuid4().hex
    for stop in stops:
        model = Recorder()
        train_objects(
            model=model,
            dataset=build_dataset(),
            epoch=None,
            stop_trigger=(stop, "iteration"),
            run_name=run_name,
            **{"batchsize": 1} | settings,
        )
        values += itertools.chain(*model.batches[is_training])
    return values


class Permutations(IterableDataset):
    def __iter__(self):
        while True:
            yield from torch.randperm(10_000)


def test_the_processes_of_a_data_loader_draw_different_samples(train_objects):
    values = list_values(
        train_objects,
        lambda: (DataLoader(Permutations(), num_workers=2), None),
        [8],
        epoch_length=8,
    )
    assert len(set(values)) == 8


class Curriculum(IterableDataset):
    def __init__(self, length):
        self.length, self.level, self.position = length, 0, 0

    def set_epoch(self, index):
        self.position = 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield 100 * self.level + self.position

    def state_dict(self):
        return {"level": self.level, "position": self.position}

    def load_state_dict(self, state):
        self.level, self.position = state["level"], state["position"]


def raise_level(trainer):
    trainer.train_set.level += 1


class RaiseLevelHandler(Extension):
    def initialize(self, trainer):
        trainer.engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: raise_level(trainer))


@pytest.mark.parametrize("extension", [(raise_level, (1, "epoch")), RaiseLevelHandler()])
@pytest.mark.parametrize("stops", [[6], [2, 3, 6]])
@pytest.mark.parametrize(
    ("length", "epoch_length", "expected"),
    [(2, None, [1, 2, 101, 102, 201, 202]), (99, 2, [1, 2, 103, 104, 205, 206])],
)
def test_changes_to_a_stateful_stream_survive_passes_and_resumes(
    train_objects, extension, stops, length, epoch_length, expected
):
    settings = {"epoch_length": epoch_length, "extension": [extension], "loader_threads": 1}
    assert (
        list_values(train_objects, lambda: (Curriculum(length), None), stops, **settings)
        == expected
    )


class NoiseStream(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        yield from (
            self.generator.randrange(1000) + 1000 * bool(get_worker_info()) for _ in range(2)
        )


@pytest.mark.parametrize("loader_threads", [0, 1])
def test_a_validation_stream_gives_the_same_samples_each_time(train_objects, loader_threads):
    values = list_values(
        train_objects, lambda: ([0], NoiseStream()), [2, 3], False, loader_threads=loader_threads
    )
    assert values == list(NoiseStream()) * 3


class CountingSampler:
    def __init__(self):
        self.pass_count = 0

    def __iter__(self):
        self.pass_count += 1
        return iter([[self.pass_count], [10 + self.pass_count]])

    def state_dict(self):
        return {"pass_count": self.pass_count}

    def load_state_dict(self, state):
        self.pass_count = state["pass_count"]


def test_a_samplers_state_advances_as_in_a_plain_loop_across_resumes(train_objects):
    def build_dataset():
        return DataLoader(range(20), batch_sampler=CountingSampler()), None

    values = list_values(train_objects, build_dataset, [2, 3, 6], batchsize=None)
    assert values == [1, 11, 2, 12, 3, 13]


def test_an_endless_sampler_is_refused(train_objects):
    loader = DataLoader(
        range(4), sampler=type("Endless", (), {"__iter__": lambda _: itertools.repeat(0)})()
    )
    with pytest.raises(UserError, match="probably endless"):
        list_values(train_objects, lambda: (loader, None), [2])


@pytest.mark.parametrize(("num_workers", "expected"), [(0, 1), (2, 5)])
@pytest.mark.parametrize("loader_threads", [0, 1])
def test_worker_init_fn_runs_if_the_data_loader_would_call_it(
    train_objects, loader_threads, num_workers, expected
):
    def initialize_worker(index):
        get_worker_info().dataset[0] = 5

    loader = DataLoader([1], num_workers=num_workers, worker_init_fn=initialize_worker)
    values = list_values(train_objects, lambda: (loader, None), [1], loader_threads=loader_threads)
    assert values == [expected]


class DeviceNoise:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(1, generator=self.generator)

    def on_device(self, x):
        return torch.rand(1, generator=self.generator)


@pytest.mark.parametrize("loader_threads", [0, 1])
def test_reading_leaves_a_generator_that_the_update_shares(train_objects, loader_threads):
    values = list_values(
        train_objects, lambda: (DeviceNoise(), None), [3, 5], loader_threads=loader_threads
    )
    assert values == torch.rand(5, generator=torch.Generator().manual_seed(0)).tolist()
