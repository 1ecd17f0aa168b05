"""Compiled and captured training gives what eager training does."""

import pytest
import torch
from support import EXPERIMENTS, read_checkpoint, read_log, run_command, run_training

SCHEDULED = "extension = [Schedule(Cosine(3, 'epoch')), PreciseBN(2)]"
UNFREEZING = """
model.network[0].requires_grad_(False)
def unfreeze(trainer):
    model.network[0].requires_grad_(True)
extension = [(unfreeze, (1, "epoch")), EMA(0.5)]
"""


def assert_fast_path_matches(experiment, gpu, cwd, fast_settings, tolerance):
    plain = run_training(experiment, "-g", gpu, "-l", 1, cwd=cwd, noise=True).run
    first = run_training(
        experiment, "-g", gpu, "-l", 1, cwd=cwd, noise=True, epoch=1, **fast_settings
    )
    resumed = run_command(
        "train", "--resume", first.run, "-g", gpu, "-l", 1, "--set", "epoch=3", cwd=cwd
    )
    assert "cuda_graph" not in first.stderr + resumed.stderr
    assert "Addmm" in (first.run / "cg.dot").read_text()
    torch.testing.assert_close(
        read_checkpoint(first.run), read_checkpoint(plain), rtol=tolerance, atol=tolerance
    )
    return first.run


def test_the_compiled_update_matches_across_a_resume(write_experiment, tmp_path):
    assert_fast_path_matches(write_experiment(SCHEDULED), -1, tmp_path, {"compile": "always"}, 1e-4)


@pytest.mark.gpu
def test_the_captured_update_matches_and_its_snapshot_moves_between_devices(
    write_experiment, tmp_path
):
    fast_settings = {"compile": True, "cuda_graph": True}
    run = assert_fast_path_matches(write_experiment(SCHEDULED), 0, tmp_path, fast_settings, 1e-3)
    for gpu, epoch in ((-1, 4), (0, 5)):
        run_command(
            "train", "--resume", run, "-g", gpu, "-l", 1, "--set", f"epoch={epoch}", cwd=tmp_path
        )
    assert len(read_log(run)) == 5


@pytest.mark.gpu
def test_a_layer_that_is_unfrozen_is_captured_again(write_experiment, tmp_path):
    assert_fast_path_matches(write_experiment(UNFREEZING), 0, tmp_path, {"cuda_graph": True}, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_demo_learns_on_the_fast_path(tmp_path, precision):
    settings = {"compile": True, "cuda_graph": True, "precision": precision}
    result = run_training(EXPERIMENTS / "demo.py", "-g", 0, "-l", 2, cwd=tmp_path, **settings)
    assert "cuda_graph" not in result.stderr
    assert read_log(result.run)[-1]["val/main/accuracy"] >= 0.9


@pytest.mark.gpu
def test_running_out_of_memory_names_micro_batchsize(write_experiment, tmp_path):
    extra = "model.register_forward_pre_hook(lambda *_: torch.empty(2**40, device='cuda'))"
    result = run_training(write_experiment(extra), "-g", 0, "-l", 0, cwd=tmp_path, status=1)
    assert "--set micro_batchsize=4" in result.stderr
    assert "Traceback" not in result.stderr
