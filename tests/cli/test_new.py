import shutil
import subprocess
import sys

from support import EXPERIMENTS, ROOT, run_command, start_command, wait_for_exit


def test_new_copies_the_base_files_and_never_overwrites(tmp_path):
    assert "kinetics_r101" in run_command("new", cwd=tmp_path).stdout
    run_command("new", "kinetics_r101", cwd=tmp_path)
    assert (tmp_path / "kinetics_r50.py").read_text() == (
        EXPERIMENTS / "kinetics_r50.py"
    ).read_text()
    (tmp_path / "kinetics_r101.py").write_text("user_edit")
    assert "already exists" in run_command("new", "kinetics_r101", cwd=tmp_path, status=2).stderr
    assert (tmp_path / "kinetics_r101.py").read_text() == "user_edit"


def test_an_installed_copy_works_outside_the_checkout(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in ("ignite_tasks", "extensions", "experiments"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    work.mkdir()
    installed = {"cwd": work, "env": {"PYTHONPATH": str(site)}, "stdin": subprocess.DEVNULL}
    with (site / "ignite_tasks/experiments/demo.py").open("a") as bundled:
        bundled.write("# from the wheel\n")
    wait_for_exit(start_command("new", "demo", **installed))
    assert "from the wheel" in (work / "demo.py").read_text()
    assert (
        "Check passed"
        in wait_for_exit(start_command("train", "demo.py", "--check", **installed)).stdout
    )
