"""Device-dependent defaults, and the handling of GPUs that are out of memory or failing, on fake GPUs."""

import dataclasses

import pandas as pd
import pytest
import torch
import yaml

import harness
from commem import Classifier, InputError
from commem.clip import backbone, devices
from harness import predict
from harness.execution.loop import StreamLoop
from harness.report.experiments import group_experiments
from harness.report.tables.details import build_efficiency_table
from tests.support import fake_gpus
from tests.support.commands import assert_same_results, create_image_dataset, read_probe_log, read_runs, split_arguments


@pytest.fixture
def install_gpus(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *arguments: fake_gpus.install_fake_gpus(monkeypatch, tmp_path, *arguments)


@pytest.fixture
def run_on_default_device(tiny_backbones, tmp_path, disable_report):
    """Calls `harness.run` in this process, with automatic device selection."""

    def run_space(space=None, out="out", **options):
        options = {"limit": 4, "backbones": tiny_backbones["vit"], "no_ray": True, "cpus": 1} | options
        return harness.run(space, out=tmp_path / out, **options)

    return run_space


@pytest.fixture
def gpu_probe_space(probe_space):
    probe_space.write_text(probe_space.read_text().replace("probe_methods:Probe", "fake_gpus:FakeGpuProbe"))
    return probe_space


def test_float16_is_the_default_on_a_gpu_and_precision_is_part_of_the_run_id(
    run_on_default_device, install_gpus, tmp_path, capsys
):
    def run_and_get_ids(**options):
        table = run_on_default_device(methods="zeroshot", **options).runs
        return dict(zip(table["precision"], table["run_id"], strict=True))

    cpu_ids = run_and_get_ids(device="cpu", out="cpu")
    install_gpus()
    gpu_ids = run_and_get_ids(out="gpu")
    assert (list(cpu_ids), list(gpu_ids)) == (["float32"], ["float16"]) and cpu_ids["float32"] != gpu_ids["float16"]
    assert "precision  float16" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "gpu/resolved_space.yaml").read_text())["precision"] == "float16"
    assert (
        run_and_get_ids(device="cuda", out="gpu")
        == gpu_ids
        == run_and_get_ids(device="cpu", precision="float16", out="gpu")
    )
    assert run_and_get_ids(device="cpu", out="cpu") == cpu_ids == run_and_get_ids(precision="float32", out="cpu")
    assert set(run_on_default_device(tmp_path / "cpu/resolved_space.yaml", out="cpu").runs["precision"]) == {"float32"}


def test_a_classifier_defaults_to_the_precision_of_its_device(tiny_backbones, monkeypatch):
    assert Classifier(["cat", "dog"], tiny_backbones["vit"], device="cpu").backbone.precision == "float32"
    monkeypatch.setattr(backbone, "choose_device", lambda device: torch.device("cuda"))
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, device: module)
    assert backbone.Backbone(tiny_backbones["vit"]).image_encoder.compute_dtypes[0] == torch.float16
    float32_backbone = backbone.Backbone(tiny_backbones["vit"], precision="float32")
    assert float32_backbone.image_encoder.compute_dtypes[0] == torch.float32


def test_predict_defaults_to_the_device_precision_but_resumes_in_the_stored_one(tiny_backbones, tmp_path, monkeypatch):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    images = create_image_dataset(tmp_path / "images", images_per_class=1)
    arguments = split_arguments(
        images, "--classes", tmp_path / "classes.txt", "--backbone", tiny_backbones["vit"], "--out"
    )

    def get_precision(out):
        load_classifier = predict.prepare_prediction(predict.parse_arguments([*arguments, str(tmp_path / out)]))[1]
        return load_classifier().backbone.precision

    assert predict.main([*arguments, str(tmp_path / "resumed.csv"), "--device", "cpu"]) == 0
    monkeypatch.setattr(devices, "choose_device", lambda device: torch.device("cuda"))
    assert (get_precision("new.csv"), get_precision("resumed.csv")) == ("float16", "float32")


@pytest.mark.parametrize("flag_name", ["full", "sticky"])
def test_a_failing_gpu_is_marked_unusable_with_one_message(
    run_on_default_device, install_gpus, gpu_probe_space, tmp_path, capsys, flag_name
):
    install_gpus(2)
    (tmp_path / f"{flag_name}0").touch()
    assert not run_on_default_device(gpu_probe_space, population=2).failed and len(read_runs(tmp_path / "out")) == 6
    out = capsys.readouterr().out
    assert (
        out.count("is marked unusable") == 1
        and "GPU 0 of" in out
        and ("0.2 of its 24.0 GB" in out) == (flag_name == "full")
    )


def test_a_gpu_that_torch_cannot_use_is_marked_unusable(run_on_default_device, install_gpus, monkeypatch, capsys):
    install_gpus(2)
    load_backbone = fake_gpus.worker.Backbone

    def load_or_reject_gpu(weights, device, precision):
        if device == "cuda:0":
            raise devices._make_unusable_gpu_error("Tesla K80", "it has no code for compute capability 3.7")
        return load_backbone(weights, device, precision)

    monkeypatch.setattr(fake_gpus.worker, "Backbone", load_or_reject_gpu)
    assert not run_on_default_device().failed and capsys.readouterr().out.count("cannot use Tesla K80") == 1


@pytest.mark.parametrize("flag_name", ["full", "sticky"])
def test_checkpoints_survive_the_failure_of_the_last_gpu(
    run_on_default_device, install_gpus, tmp_path, monkeypatch, flag_name
):
    install_gpus()
    options = {"methods": "commem", "limit": 64, "set": {"lr_n": 0}, "checkpoint_seconds": 0.001}
    run_on_default_device(out="clean", **options)
    process_window, start_positions = StreamLoop.process_window, []

    def fail_on_third_window(loop):
        start_positions.append(loop.position)
        if len(start_positions) == 3:
            (tmp_path / f"{flag_name}0").touch()
            raise RuntimeError(
                fake_gpus.STICKY_CUDA_ERROR if flag_name == "sticky" else "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"
            )
        process_window(loop)

    monkeypatch.setattr(StreamLoop, "process_window", fail_on_third_window)
    with pytest.raises(OSError, match=r"no usable GPU remains \(unusable: GPU 0 of"):
        run_on_default_device(**options)
    assert not (tmp_path / "out/runs.parquet").exists() or read_runs(tmp_path / "out").empty
    (tmp_path / f"{flag_name}0").unlink()
    run_on_default_device(**options)
    assert start_positions[3] == start_positions[2] > 0
    assert_same_results(tmp_path / "out", tmp_path / "clean")


@pytest.mark.parametrize("flag_name", ["k2_too_large", "k2_raises"])
def test_an_error_caused_by_a_run_does_not_mark_the_gpu_unusable(
    run_on_default_device, install_gpus, gpu_probe_space, tmp_path, capsys, flag_name
):
    install_gpus()
    (tmp_path / flag_name).touch()
    assert run_on_default_device(gpu_probe_space).runs.query("status != 'ok'")["k"].tolist() == [2]
    assert "unusable" not in capsys.readouterr().out and read_probe_log(tmp_path)


def test_a_device_assert_in_a_custom_method_does_not_mark_the_gpu_unusable(
    run_on_default_device, install_gpus, gpu_probe_space, tmp_path, capsys
):
    install_gpus(2)
    (tmp_path / "k2_asserts").touch()
    with pytest.raises(OSError, match=r"CUDA context failed during a run of .*FakeGpuProbe.*device-side assert"):
        run_on_default_device(gpu_probe_space)
    assert "unusable" not in capsys.readouterr().out


def test_no_ray_selects_and_plans_for_the_gpu_with_the_most_free_memory(
    run_on_default_device, install_gpus, monkeypatch, capsys
):
    install_gpus(3)
    monkeypatch.setattr(devices, "_query_nvidia_smi", lambda fields: "GPU-u0, 0\nGPU-u2, 9000\nGPU-u1, 300\n")
    run_on_default_device(device="cuda")
    assert "this process, on cuda:2" in capsys.readouterr().out
    monkeypatch.setattr(devices, "_query_nvidia_smi", lambda fields: "GPU-u0, 0\nGPU-u2, 1024\nGPU-u1, 300\n")
    with pytest.raises(InputError, match=r"a worker has 0.9 GB.*a GPU that has 2 GB free"):
        run_on_default_device(device="cuda", seeds=1)


def test_timed_runs_have_separate_ids_per_device_model(
    run_on_default_device, install_gpus, monkeypatch, tmp_path, capsys
):
    build_outcome = StreamLoop.build_outcome

    def run_timed(name, **options):
        monkeypatch.setattr(
            StreamLoop, "build_outcome", lambda loop: dataclasses.replace(build_outcome(loop), device=name)
        )
        return run_on_default_device("efficiency", methods="zeroshot,tda", precision="float32", **options).runs

    def count_runs_by_device(table):
        return table["device"].value_counts().to_dict()

    # The first release gave a GPU's timed runs the ids of a CPU's.
    legacy_runs = run_timed("V100", device="cpu")
    assert count_runs_by_device(run_timed("cpu", device="cpu")) == {"V100": 2, "cpu": 2}
    for name in ("RTX 3090", "A100", "RTX 3090"):
        install_gpus(1, name)
        table = run_timed(name)
    assert count_runs_by_device(table) == count_runs_by_device(run_timed("cpu", device="cpu"))
    assert count_runs_by_device(table) == dict.fromkeys(["V100", "cpu", "RTX 3090", "A100"], 2)
    pd.testing.assert_series_equal(
        table.query("device == 'V100'")["seconds"], legacy_runs["seconds"], check_index=False
    )

    rows = [{key: value for key, value in row.items() if not pd.isna(value)} for row in table.to_dict("records")]
    row_groups = build_efficiency_table(group_experiments(rows)[0].timed_comparisons).row_groups
    assert {
        row_group.title.rpartition(", ")[2]: len(row_group.rows) for row_group in row_groups
    } == count_runs_by_device(table)
