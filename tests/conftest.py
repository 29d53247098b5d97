import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # the value that the commands set
if "PYTEST_XDIST_WORKER" in os.environ:  # parallel workers already occupy the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMMEM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_backbones(tmp_path_factory):
    """The directories of tiny random CLIP models, by type of image tower."""
    from tests.support import tiny_models

    directory = tmp_path_factory.mktemp("models")
    return {
        tower_type: str(tiny_models.write_tiny_clip(directory / f"tiny_{tower_type}", tower_type))
        for tower_type in tiny_models.VISION_CONFIGS
    }


def _require_directory_variable(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def data_root():
    return _require_directory_variable("COMMEM_DATA")


@pytest.fixture(scope="session")
def reference_directory():
    return _require_directory_variable("COMMEM_REFERENCE")


@pytest.fixture(scope="session")
def rn50():
    """The pretrained RN50. Tests that use it skip if its weights are unavailable."""
    from commem import InputError
    from commem.clip.backbone import Backbone

    try:
        return Backbone("RN50", "cpu")
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def disable_report(monkeypatch):
    """Skips the report, which takes longer than the runs of tests that only read the Parquet files."""
    monkeypatch.setattr("harness.report.build", lambda store: [])


@pytest.fixture
def run_in_process(tiny_backbones, tmp_path):
    """Runs `sweep` or `evaluate` in this process, on a tiny backbone, and returns its --out."""
    from harness import evaluate, sweep
    from tests.support.commands import split_arguments

    def run_command(command, *arguments, out="out", status=0):
        defaults = "--no-ray --device cpu --cpus 1 --backbones", Path(tiny_backbones["vit"]), "--out", tmp_path / out
        assert {"sweep": sweep, "evaluate": evaluate}[command].main(split_arguments(*defaults, *arguments)) == status
        return tmp_path / out

    return run_command


@pytest.fixture
def probe_space(tmp_path):
    """The path of a search space that sweeps `tests.support.probe_methods:Probe`."""
    (tmp_path / "probe.yaml").write_text(
        "method: tests.support.probe_methods:Probe\nlimit: 64\n"
        f"fixed: {{log_directory: '{tmp_path}', lr_n: 0, pause: 0.02}}\n"
        "grid:\n  k: [1, 2, 3, 4, 5, 6]\n"
    )
    return tmp_path / "probe.yaml"


@pytest.fixture
def disable_rendering(monkeypatch):
    """Replaces the rendered files of every figure with a placeholder."""
    monkeypatch.setattr("harness.report.figures.canvas.ReportFigure.render_files", lambda self: {"png": b"png"})


@pytest.fixture
def run_harness(tiny_backbones, tmp_path, disable_report):
    """Calls `harness.run` in this process, on a tiny backbone and without a report."""
    import harness

    def run_space(space=None, out="out", **options):
        defaults = {"no_ray": True, "cpus": 1, "device": "cpu", "backbones": tiny_backbones["vit"], "limit": 40}
        return harness.run(space, **defaults | options, out=tmp_path / out)

    return run_space
