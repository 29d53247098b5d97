import contextlib
import errno
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from commem import Classifier, ComMemPlus, InputError
from commem.adaptation.adapter import Adapter
from commem.classifier import read_metadata
from commem.clip.backbone import Backbone
from harness import data, predict
from harness.cli import predict_state
from tests.support.commands import PROJECT_ROOT, create_image_dataset, split_arguments
from tests.support.saved_classifiers import convert_to_format_1

IMAGE_COUNT = 9
SAVE_COMMAND = "photos --classes names.txt --out p.csv --save saved"
UPDATE_COMMAND = "photos --load saved --out p.csv --save saved"
NO_SAVE_COMMAND = "photos --classes names.txt --out p.csv"


@pytest.fixture(scope="module")
def backbone(tiny_backbones):
    return Backbone(tiny_backbones["vit"], "cpu")


class PredictWorkspace:
    """A working directory in which to run the command, with an optional failure injected at a given step."""

    def __init__(self, backbone):
        self.backbone, self.step_count, self.failures = backbone, 0, {}

    def run_command(self, command, failure_step=None, failure=KeyboardInterrupt):
        """Returns the step count. Calls `failure` at `failure_step`, and raises any exception that it returns."""
        self.step_count, self.failures = 0, {failure_step: failure}
        predict.main(split_arguments("--device cpu --backbone", Path(self.backbone.weights.spec), command))
        return self.step_count

    def run_until_interrupt(self, command, failure_step):
        with pytest.raises(KeyboardInterrupt, match="repeat the command to resume"):
            self.run_command(command, failure_step)

    def prepare_outputs(self, is_interrupted, interrupt_step):
        if is_interrupted:
            self.run_until_interrupt(SAVE_COMMAND, interrupt_step)
        else:
            self.run_command(SAVE_COMMAND)

    def assert_rejected(self, command, message):
        initial_files = read_files()
        with pytest.raises(InputError, match=message):
            self.run_command(command)
        assert (self.step_count, read_files()) == (0, initial_files)

    def run_in_copy(self, command):
        """Runs `command` uninterrupted in a copy of the working directory, and returns the resulting files."""
        with contextlib.chdir(shutil.copytree(".", "../uninterrupted")):
            self.run_command(command)
            return read_files()


def read_files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_table():
    return pd.read_csv("p.csv").sort_values("step", ignore_index=True)


@pytest.fixture
def workspace(backbone, tmp_path, monkeypatch):
    create_image_dataset(tmp_path / "workspace/photos", images_per_class=3)
    monkeypatch.chdir(tmp_path / "workspace")
    monkeypatch.setenv("COMMEM_CACHE", str(tmp_path / "cache"))
    Path("names.txt").write_text("=cat\ndog\nfox\n")
    workspace, descend = PredictWorkspace(backbone), Adapter.descend

    def descend_or_fail(*arguments):
        result = workspace.failures.get(workspace.step_count, lambda: None)()
        if isinstance(result, BaseException):
            raise result
        workspace.step_count += 1
        descend(*arguments)

    monkeypatch.setattr(Adapter, "descend", descend_or_fail)
    tokenizer = backbone.text.tokenizer  # reused, because loading it is slow
    monkeypatch.setattr("commem.clip.backbone.load_tokenizer", lambda weights: tokenizer)
    return workspace


@pytest.mark.parametrize(
    "command",
    [SAVE_COMMAND, UPDATE_COMMAND, f"{NO_SAVE_COMMAND} --order file", f"{SAVE_COMMAND} --out p.parquet --set views=2"],
)
def test_resumed_command_writes_the_same_files_as_an_uninterrupted_one(workspace, command):
    if command == UPDATE_COMMAND:
        workspace.run_command("photos --classes names.txt --out first.csv --save saved")
    expected = workspace.run_in_copy(command)
    workspace.run_until_interrupt(command, 2)
    workspace.run_until_interrupt(command, 3)
    assert len(pd.read_parquet("p.parquet") if "parquet" in command else read_table()) == 5
    assert workspace.run_command(command) == IMAGE_COUNT - 5 and read_files() == expected
    assert workspace.run_command(command) == 0 and read_files() == expected


def test_resumes_from_a_format_1_progress_file(workspace, monkeypatch):
    command, to_bytes = f"{SAVE_COMMAND} --method commem", Classifier.to_bytes
    expected = workspace.run_in_copy(command)
    with monkeypatch.context() as patch:
        patch.setattr(Classifier, "to_bytes", lambda classifier: convert_to_format_1(to_bytes(classifier)))
        workspace.run_until_interrupt(command, 4)
    assert read_metadata("p.csv.progress")["format_version"] == 1
    assert workspace.run_command(command) == IMAGE_COUNT - 4 and read_files() == expected


def test_shuffled_order_reclassifies_and_file_order_predicts_online(workspace):
    workspace.run_command(f"{SAVE_COMMAND} --set lr_n=0.01")
    images = [Image.open(Path("photos", name)) for name in read_table()["image"]]
    reviewed_confidences = [prediction.confidence for prediction in Classifier.load("saved").review(images)]
    online = Classifier(["=cat", "dog", "fox"], workspace.backbone, {"lr_n": 0.01}).predict_all(images)
    online_confidences = [prediction.confidence for prediction in online]
    assert read_table()["confidence"].tolist() == pytest.approx(reviewed_confidences) != online_confidences

    workspace.run_command("photos --classes names.txt --out file.csv --order file")
    file_order_table = pd.read_csv("file.csv")
    images = [Image.open(Path("photos", name)) for name in file_order_table["image"]]
    online = Classifier(["=cat", "dog", "fox"], workspace.backbone).predict_all(images)
    assert file_order_table["confidence"].tolist() == pytest.approx([prediction.confidence for prediction in online])


def test_resumes_during_the_review_pass(workspace, monkeypatch):
    expected, predict_without_update, calls = workspace.run_in_copy(SAVE_COMMAND), ComMemPlus.predict_without_update, []

    def predict_or_interrupt(*arguments):
        calls.append(len(calls))
        if len(calls) in (1, 5):
            raise KeyboardInterrupt
        return predict_without_update(*arguments)

    monkeypatch.setattr(ComMemPlus, "predict_without_update", predict_or_interrupt)
    for _ in range(2):
        workspace.run_until_interrupt(SAVE_COMMAND, None)
        assert len(read_table()) == IMAGE_COUNT
    assert workspace.run_command(SAVE_COMMAND) == 0 and read_files() == expected and len(calls) == IMAGE_COUNT + 2


def test_batched_method_resumes_from_the_last_complete_batch(workspace):
    command = f"{SAVE_COMMAND} --method tent --set batch=4 --set lr_n=0.1"
    expected = workspace.run_in_copy(command)
    workspace.run_until_interrupt(command, 1)
    assert len(read_table()) == 4
    workspace.assert_rejected(command.replace("tent", "sar"), "differs in its method")
    assert workspace.run_command(command) == 2 and read_files() == expected
    assert read_table()["step"].tolist() == list(range(IMAGE_COUNT))
    assert workspace.run_command("photos --load saved --out more.csv") == 3


def test_saved_custom_method_requires_the_method_option(workspace):
    workspace.run_command(f"{SAVE_COMMAND} --method tests.support.plugins:ValidMethod --set rate=0.1")
    workspace.assert_rejected("photos --load saved --out more.csv", "pass that method")
    workspace.run_command("photos --load saved --out more.csv --method tests.support.plugins:ValidMethod")
    assert pd.read_csv("more.csv")["step"].min() == IMAGE_COUNT


@pytest.mark.parametrize("seed", range(4))
def test_kill_between_writes_neither_loses_nor_duplicates_predictions(workspace, monkeypatch, seed):
    command = (SAVE_COMMAND, UPDATE_COMMAND)[seed % 2]
    rng = random.Random(seed)
    write_atomically = predict_state.write_atomically
    if command == UPDATE_COMMAND:
        workspace.run_command("photos --classes names.txt --out first.csv --save saved")
    expected, allowed_writes = workspace.run_in_copy(command), []

    def write_or_exit(path):
        if not allowed_writes:
            raise SystemExit
        allowed_writes.pop()
        return write_atomically(path)

    monkeypatch.setattr(predict, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(predict_state, "write_atomically", write_or_exit)
    for _ in range(40):
        allowed_writes[:] = range(rng.randint(1, 3))
        with contextlib.suppress(SystemExit):
            workspace.run_command(command)
            break
    assert read_files() == expected


def test_sigint_saves_progress_and_exits_with_130(workspace):
    code = f"""
import signal, sys
sys.path[0] = {str(PROJECT_ROOT)!r}
from commem.adaptation.adapter import Adapter
from harness.cli import command
from harness import predict
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
descend = Adapter.descend
Adapter.descend = lambda self, g: signal.raise_signal(signal.SIGINT) if self.optimizer.steps == 4 else descend(self, g)
command.run_main(predict.main)
"""
    expected = workspace.run_in_copy(SAVE_COMMAND)
    arguments = split_arguments(SAVE_COMMAND, "--device cpu --backbone", Path(workspace.backbone.weights.spec))
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert process.returncode == 130 and "4 of 9 predictions are in p.csv" in process.stderr
    assert workspace.run_command(SAVE_COMMAND) == IMAGE_COUNT - 4 and read_files() == expected


@pytest.mark.parametrize("break_file", [Path.unlink, lambda path: path.write_text("corrupt")])
def test_resumes_after_an_unreadable_image_is_restored(workspace, break_file):
    command, image = f"{SAVE_COMMAND} --order file", Path("photos/fox/1.png")
    expected, content = workspace.run_in_copy(command), image.read_bytes()
    with pytest.raises(OSError, match=r"fox/1\.png can no longer be read.* 7 of 9 predictions are in p\.csv"):
        workspace.run_command(command, 0, lambda: break_file(image))
    image.write_bytes(content)
    assert workspace.run_command(command) == 2 and read_files() == expected


@pytest.mark.parametrize("source", ["photos", "list.txt"])
def test_deleted_images_are_skipped_on_resume(workspace, source, capsys):
    names = sorted(map(str, Path("photos").rglob("*.png")))
    Path("list.txt").write_text("\n".join(names))
    command = NO_SAVE_COMMAND.replace("photos", source)
    workspace.run_command(f"{command} --out complete.csv")
    order = pd.read_csv("complete.csv").sort_values("step")["image"].tolist()
    workspace.run_until_interrupt(command, 4)
    for name in (order[1], order.pop(6)):
        Path("photos", name.removeprefix("photos/")).unlink()
    assert workspace.run_command(command) == 4 and "skipping missing images" in capsys.readouterr().err
    assert read_table()["image"].tolist() == order and read_table()["step"].tolist() == list(range(8))
    assert workspace.run_command(command) == 0


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_new_images_are_rejected(workspace, is_interrupted):
    workspace.prepare_outputs(is_interrupted, 4)
    create_image_dataset(Path("photos/added"), images_per_class=1)
    workspace.assert_rejected(SAVE_COMMAND, r"written before added/.*\.png changed or appeared")
    shutil.rmtree("photos/added")
    assert workspace.run_command(SAVE_COMMAND) == (IMAGE_COUNT - 4) * is_interrupted


def test_table_is_written_if_the_disk_is_too_full_for_the_state(workspace, monkeypatch):
    expected, write_bytes = workspace.run_in_copy(SAVE_COMMAND), Path.write_bytes

    def write_if_small(path, content):
        if len(content) > 2000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.* 5 of 9 predictions"):
        patch.setattr(Path, "write_bytes", write_if_small)
        workspace.run_command(SAVE_COMMAND, 5)
    assert len(read_table()) == 5
    workspace.run_command(SAVE_COMMAND)
    assert read_files() == expected


def test_table_is_written_after_divergence(workspace):
    with pytest.raises(OSError, match=r"diverged at image 1.* 1 of 9 predictions"):
        workspace.run_command(f"{SAVE_COMMAND} --set lr_n=1e38")
    assert len(read_table()) == 1 and not Path("saved").exists()


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_changed_options_or_images_are_rejected(workspace, tiny_backbones, is_interrupted):
    workspace.prepare_outputs(is_interrupted, 4)
    Path("other.txt").write_text("cat\ndog\nwolf\n")
    Path("prompts.txt").write_text("a sketch of a {}.\n")
    create_image_dataset(Path("others"), images_per_class=2, seed=1)
    for change, name in {
        "--classes other.txt": "classes",
        "--prompts prompts.txt": "prompts",
        "--set k=5": "settings",
        "--precision strict": "precision",
        f"--backbone {tiny_backbones['pooled']}": "backbone",
        "--seed 1": "seed",
        "--order file": "order",
    }.items():
        workspace.assert_rejected(
            f"{SAVE_COMMAND} {change}", rf"differs in its {name}.*another --out, or delete p\.csv"
        )
    workspace.assert_rejected(SAVE_COMMAND.replace("photos", "others"), "for different images")
    Classifier(["a", "b"], workspace.backbone).save("another")
    workspace.assert_rejected("photos --load another --out p.csv", "loaded a different classifier")
    shutil.copy("others/cat/0.png", Path("photos", read_table()["image"][0]))
    workspace.assert_rejected(SAVE_COMMAND, r"written before .*\.png changed")


def test_image_list_allows_duplicates_but_not_reordering(workspace):
    names = ["photos/cat/0.png", "photos/dog/0.png", "photos/cat/0.png"]
    command = NO_SAVE_COMMAND.replace("photos", "list.txt")
    Path("list.txt").write_text("\n".join(names))
    workspace.run_until_interrupt(command, 2)
    assert workspace.run_command(command) == 1 and pd.read_csv("p.csv")["image"].tolist() == names
    Path("list.txt").write_text("\n".join(sorted(names)))
    workspace.assert_rejected(command, "different order")


def test_foreign_files_are_not_overwritten(workspace):
    shutil.copy(workspace.backbone.weights.path, "weights.safetensors")
    Path("notes.csv").write_text("my notes\n")
    Path("foreign.csv").write_bytes(b"image,class_name,prediction,confidence,step\r\na.png,cat,0,0.5,0\r\n")
    Path("a.csv.progress").write_text("my notes\n")
    pd.DataFrame({"image": ["a.png"]}).to_parquet("notes.parquet")
    Classifier(["a", "b"], workspace.backbone).save("another")
    for name in ("notes.csv", "foreign.csv", "notes.parquet"):
        workspace.assert_rejected(f"{SAVE_COMMAND} --out {name}", "hoose another --out")
    workspace.assert_rejected(f"{SAVE_COMMAND} --out a.csv", r"a\.csv\.progress .* move it and rerun")
    for name in ("weights.safetensors", "notes.csv"):
        workspace.assert_rejected(f"{SAVE_COMMAND} --save {name}", "not a saved classifier")
    workspace.assert_rejected(f"{SAVE_COMMAND} --save another", "did not save; choose another --save")
    for name in ("p.csv", "p.csv.progress", "names.txt", "photos"):
        workspace.assert_rejected(f"{SAVE_COMMAND} --save {name}", "choose a different path")


@pytest.mark.parametrize("is_interrupted", [True, False])
def test_edited_table_is_rejected(workspace, is_interrupted):
    workspace.prepare_outputs(is_interrupted, 5)
    header, *lines = Path("p.csv").read_bytes().splitlines(keepends=True)
    name, _, other_fields = lines[0].split(b",", 2)
    for edited_lines in (
        [header, b",".join([name, b"wolf", other_fields]), *lines[1:]],
        [header, *lines[::-1]],
        [header, *(line for line in lines if not line.endswith(b",2\r\n"))],
        [line.replace(b"\r\n", b",note\r\n") for line in (header, *lines)],
        [header, *lines, b"checked\r\n"],
    ):
        Path("p.csv").write_bytes(b"".join(edited_lines))
        workspace.assert_rejected(SAVE_COMMAND, "hoose another --out")


def test_file_written_during_the_run_is_not_overwritten(workspace):
    expected = workspace.run_in_copy(SAVE_COMMAND)
    with pytest.raises(InputError, match=r"p\.csv was modified outside this command"):
        workspace.run_command(SAVE_COMMAND, 3, lambda: Path("p.csv").write_text("my notes"))
    assert Path("p.csv").read_text() == "my notes"
    Path("p.csv").unlink()
    assert workspace.run_command(SAVE_COMMAND) == 0 and read_files() == expected


def test_record_is_relocatable_and_is_required_to_accept_the_table(workspace, tmp_path):
    workspace.run_command(SAVE_COMMAND)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert workspace.run_in_copy(SAVE_COMMAND) == read_files() and workspace.step_count == 0
    workspace.assert_rejected(UPDATE_COMMAND.replace("--save saved", ""), "loaded a different classifier")
    Path(".p.csv.record").write_text("my notes")
    workspace.assert_rejected(SAVE_COMMAND, r"\.p\.csv\.record is corrupt")
    Path(".p.csv.record").unlink()
    workspace.assert_rejected(SAVE_COMMAND, "not written by this command")


def test_progress_file_newer_than_the_record_is_rejected(workspace):
    workspace.run_until_interrupt(SAVE_COMMAND, 5)
    Path("p.csv.progress").rename("backup")
    workspace.run_until_interrupt(SAVE_COMMAND, 2)
    Path("backup").replace("p.csv.progress")
    workspace.assert_rejected(SAVE_COMMAND, r"p\.csv\.progress is corrupt")


def test_rebuilding_the_classifier_requires_all_images(workspace):
    workspace.run_command(NO_SAVE_COMMAND)
    Path("photos/fox/1.png").unlink()
    assert workspace.run_command(NO_SAVE_COMMAND) == 0
    workspace.assert_rejected(SAVE_COMMAND, r"cannot be resumed without the missing fox/1\.png")


@pytest.mark.parametrize("name", ["p.csv", "saved"])
def test_deleted_output_is_regenerated(workspace, name):
    workspace.run_command(SAVE_COMMAND)
    expected = read_files()
    Path(name).unlink()
    assert workspace.run_command(SAVE_COMMAND) == IMAGE_COUNT and read_files() == expected


def test_classifier_is_updated_in_place_once_per_directory(workspace):
    workspace.run_command(SAVE_COMMAND)
    create_image_dataset(Path("more"), images_per_class=1, seed=1)
    for _ in range(2):
        workspace.run_command("more --load saved --save saved --out more.csv")
    assert read_metadata("saved")["seen"] == IMAGE_COUNT + 3
    workspace.assert_rejected(SAVE_COMMAND, "did not save")


def test_save_then_load_matches_one_continuous_stream(tiny_backbones, tmp_path):
    first_directory = create_image_dataset(tmp_path / "a", images_per_class=2)
    second_directory = create_image_dataset(tmp_path / "b", images_per_class=2, seed=1)
    (classes_path := tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbf=cat\r\n\r\n@dog\r\n+fox\r\n")
    model_options = "--classes", classes_path, "--backbone", tiny_backbones["vit"]
    saved_path, csv_path, parquet_path = tmp_path / "saved", tmp_path / "a.csv", tmp_path / "b.parquet"
    for _ in range(2):
        predict.main(
            split_arguments(first_directory, *model_options, "--order file --save", saved_path, "--out", csv_path)
        )
        predict.main(split_arguments(second_directory, "--load", saved_path, "--order file --out", parquet_path))

    images = [*data.load_unlabeled_images(first_directory), *data.load_unlabeled_images(second_directory)]
    classifier = Classifier(["=cat", "@dog", "+fox"], tiny_backbones["vit"])
    expected = list(classifier.predict_all(image.open_image() for image in images))
    predictions = pd.concat([pd.read_csv(csv_path), pd.read_parquet(parquet_path)])
    assert predictions["image"].tolist() == [image.name for image in images] and predictions["step"].tolist() == list(
        range(12)
    )
    assert predictions["confidence"].tolist() == pytest.approx([prediction.confidence for prediction in expected])
    expected_names = ["'" * (step < 6) + prediction.label for step, prediction in enumerate(expected)]
    assert predictions["class_name"].tolist() == expected_names


def test_output_path_must_differ_from_input_paths(tmp_path):
    (list_path := tmp_path / "list.csv").write_text("path\n")
    with pytest.raises(InputError, match="choose a different path"):
        predict.main(split_arguments(list_path, "--classes c.txt --out", list_path))


def test_possible_heading_in_class_file_logs_warning(workspace, caplog):
    Path("fruit.txt").write_text("Fruit list\napple\npear\n")
    workspace.run_command("photos --classes fruit.txt --out p.csv --method zeroshot")
    assert "fruit.txt: 'Fruit list' is taken as a class. If it is a heading, remove it." in caplog.text


def test_classifier_accepts_image_with_invalid_exif(backbone, tmp_path):
    image = Image.radial_gradient("L").convert("RGB")
    image.save(tmp_path / "invalid.png", exif=b"Exif\0\0invalid header")
    with Image.open(tmp_path / "invalid.png") as invalid_image:
        actual, expected = (Classifier(["cat", "dog"], backbone).predict(source) for source in (invalid_image, image))
    assert (actual.label, actual.confidence) == (expected.label, expected.confidence)
