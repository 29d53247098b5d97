import json
import pathlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from commem import InputError, Task, ops
from commem.clip.backbone import Backbone
from commem.methods import coop_checkpoint
from commem.methods.coop import CoOp, CoOpConfig, build_placeholder_prompts
from harness import coop
from harness.bench.reference_baselines import REFERENCE_FACTORIES
from harness.data import hash_images, load_dataset

COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "deep blue": (30, 30, 220)}


@pytest.fixture(scope="module")
def task(tiny_backbones):
    backbone = Backbone(tiny_backbones["vit"], "cpu")
    return Task(backbone.text.features(list(COLORS)), list(COLORS), backbone)


def write_color_images(directory, image_count, seed):
    rng = np.random.default_rng(seed)
    for name, color in COLORS.items():
        (directory / name).mkdir(parents=True)
        for index in range(image_count):
            pixel = tuple((color + rng.integers(-30, 30, 3)).tolist())
            Image.new("RGB", (32, 32), pixel).save(directory / name / f"{index}.png")


@pytest.fixture
def color_dataset(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_color_images(tmp_path / "colors" / split, 5, seed)
    return str(tmp_path / "colors")


def write_official_checkpoint(path, vectors, **extra_tensors):
    """Writes a checkpoint in CoOp's official layout: a float16 context, with pickled optimizer and scheduler."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(vectors)], 0.002, 0.9)
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50), "warmup_epoch": 1}
    state = {"ctx": vectors.half(), **extra_tensors}
    torch.save({"state_dict": state, "epoch": 50, "optimizer": optimizer.state_dict(), "scheduler": scheduler}, path)
    return str(path)


def test_official_checkpoint_matches_reference(task, tmp_path):
    start_embedding = build_placeholder_prompts(task.backbone.text, task.classes, 1).start_embedding
    torch.manual_seed(0)
    path = write_official_checkpoint(
        tmp_path / "model.pth.tar-50", torch.randn(16, 16) / 50, token_prefix=start_embedding.half().repeat(9, 1, 1)
    )
    config, features = CoOpConfig(context=path), ops.l2_normalize(torch.randn(4, 1, 24))
    method, reference = CoOp.build(task, [config]), REFERENCE_FACTORIES["coop"](task, config)
    expected = torch.stack([reference.step(views) for views in features])
    torch.testing.assert_close(method.run(features)[:, 0], expected, rtol=0, atol=1e-3)
    assert method.learnable_parameters() == 256
    coop_checkpoint.check_no_overlap(path, ["0" * 64])


def test_a_checkpoint_cannot_run_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    torch.save({"state_dict": {"ctx": torch.ones(4, 16)}, "scheduler": FileCreator()}, tmp_path / "context.pt")
    assert torch.equal(coop_checkpoint.read_context(str(tmp_path / "context.pt")).vectors, torch.ones(4, 16))
    assert not (tmp_path / "touched").exists()


def test_unusable_checkpoints_are_rejected(task, tmp_path):
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    for path, message in [
        ("", r"python -m harness\.coop.*--set context=FILE"),
        (str(tmp_path / "notes.txt"), "not a CoOp checkpoint"),
        (str(tmp_path / "absent.pt"), "not a CoOp checkpoint"),
        (write_official_checkpoint(tmp_path / "by_class.pt", torch.ones(3, 4, 16)), "for all classes"),
        (write_official_checkpoint(tmp_path / "nan.pt", torch.full((4, 16), torch.nan)), "finite"),
    ]:
        with pytest.raises(InputError, match=message):
            coop_checkpoint.check_no_overlap(path, [])
    for path in (
        write_official_checkpoint(tmp_path / "wide.pt", torch.ones(4, 32)),
        write_official_checkpoint(tmp_path / "other.pt", torch.ones(4, 16), token_prefix=torch.ones(3, 1, 16)),
    ):
        with pytest.raises(InputError, match="another backbone"):
            CoOp.build(task, [CoOpConfig(context=path)])


def test_training_matches_reference_loop_and_records_image_hashes(task, tiny_backbones, color_dataset, tmp_path):
    output_path, backbone = str(tmp_path / "context.safetensors"), task.backbone
    options = ["--dataset", color_dataset, "--backbone", tiny_backbones["vit"], "--device", "cpu"]
    options += ["--shots", "3", "--lr", "1e-4"]
    assert coop.main([*options, "--epochs", "8", "--out", output_path]) == 0
    context = coop_checkpoint.read_context(output_path)
    dataset = coop.sample_few_shot_dataset(color_dataset, None, None, None, 3, 0)
    assert np.bincount(dataset.labels).tolist() == [3, 3, 3]
    assert context.image_hashes == hash_images(dataset.images)
    coop_checkpoint.check_no_overlap(output_path, hash_images(load_dataset(color_dataset, "test").images))
    with pytest.raises(InputError, match="trained on 9 of the images"):
        coop_checkpoint.check_no_overlap(output_path, hash_images(load_dataset(color_dataset, "train").images))

    config, labels = CoOpConfig(context=output_path), torch.from_numpy(dataset.labels)
    prepared = [backbone.preprocess.prepare_image(image.open_image(), config) for image in dataset.images]
    # The images are uniform, so the center view has the same features as any random crop.
    features = backbone.encode_images(backbone.preprocess.make_views(prepared, config, 0, backbone.device)[:, 0])
    ordered_task = Task(task.text, dataset.classes, backbone)
    reference, losses = REFERENCE_FACTORIES["coop"](ordered_task, config), []
    vectors = torch.from_numpy(np.random.default_rng(0).normal(0, 0.02, (4, 16))).float().requires_grad_()
    optimizer = torch.optim.SGD([vectors], momentum=0.9, weight_decay=5e-4)
    for epoch in range(8):
        optimizer.param_groups[0]["lr"] = 1e-4 * (1 + np.cos(np.pi * epoch / 8)) / 2 if epoch else 1e-5
        optimizer.zero_grad()
        losses.append(cross_entropy(reference.compute_logits(features, vectors), labels))
        losses[-1].backward()
        optimizer.step()
    torch.testing.assert_close(context.vectors, vectors, rtol=0, atol=1e-5)
    assert cross_entropy(CoOp.build(ordered_task, [config]).run(features[:, None])[:, 0], labels) < losses[0] / 2


def test_seed_determines_the_context(task, color_dataset):
    dataset = coop.sample_few_shot_dataset(color_dataset, None, None, None, 2, 0)
    prompts = build_placeholder_prompts(task.backbone.text, dataset.classes, 2)
    first, repeated, other_seed = (
        list(coop.train_context(task.backbone, prompts, dataset, 2, 1e-3, seed))[-1][0] for seed in (0, 0, 1)
    )
    assert torch.equal(first, repeated) and not torch.equal(first, other_seed)


def test_duplicates_of_test_images_are_excluded(color_dataset):
    directory = pathlib.Path(color_dataset)
    (directory / "train/red/0.png").write_bytes((directory / "test/red/3.png").read_bytes())
    for seed in range(5):
        dataset = coop.sample_few_shot_dataset(color_dataset, None, None, None, 4, seed)
        assert len(dataset) == 12
        assert not set(hash_images(dataset.images)) & set(hash_images(load_dataset(color_dataset, "test").images))


def test_val_split_is_used_when_train_images_are_missing(tmp_path):
    write_color_images(tmp_path / "eurosat/2750", 2, 0)
    stems = {"train": "absent", "val": 0, "test": 1}
    split_file = {
        split: [[f"{name}/{stem}.png", i, name] for i, name in enumerate(COLORS)] for split, stem in stems.items()
    }
    (tmp_path / "eurosat/split_zhou_EuroSAT.json").write_text(json.dumps(split_file))
    assert coop.sample_few_shot_dataset("eurosat", None, tmp_path, None, 16, 0).split == "val"
    assert coop.sample_few_shot_dataset("digits", None, None, None, 1, 0).split == "val"


def test_invalid_options_are_rejected(tmp_path):
    write_color_images(tmp_path / "flat", 1, 0)
    for options, message in [
        (["--dataset", "digits", "--shots", "0"], "--shots must be finite and greater than 0"),
        (["--dataset", "digits", "--out", str(tmp_path)], "is a directory"),
        (["--dataset", str(tmp_path / "flat")], "no train or val images"),
    ]:
        with pytest.raises(InputError, match=message):
            coop.main(["--out", str(tmp_path / "context.safetensors"), *options])


def test_out_overwrites_only_a_context_written_by_the_command(task, tiny_backbones, color_dataset, tmp_path, capsys):
    output_path = tmp_path / "context.safetensors"
    options = ["--dataset", color_dataset, "--backbone", tiny_backbones["vit"], "--device", "cpu"]
    options += ["--epochs", "1", "--out", str(output_path)]
    for length in (2, 3):
        coop.main([*options, "--length", str(length)])
        assert len(coop_checkpoint.read_context(str(output_path)).vectors) == length
    capsys.readouterr()
    official_path = pathlib.Path(write_official_checkpoint(tmp_path / "model.pth.tar-50", torch.ones(4, 16)))
    for content in (b"notes", task.backbone.weights.path.read_bytes(), official_path.read_bytes()):
        output_path.write_bytes(content)
        with pytest.raises(InputError, match="choose another --out"):
            coop.main(options)
        assert output_path.read_bytes() == content and not capsys.readouterr().out
