"""Stress orders: the generated streams, and how their extra images are scored."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from commem import InputError
from harness import data
from harness.data.stress_streams import BLANK_IMAGE, STRESS_ORDERS
from harness.experiment.builder import build_experiment
from tests.support.commands import read_runs, read_samples


@pytest.fixture(scope="module")
def streams(tiny_backbones):
    """Maps each stress order to its streams for seeds 0 and 1."""
    runs = build_experiment(
        "awkward_streams", methods="zeroshot", backbones=tiny_backbones["vit"], seeds="0,1", limit=101
    ).runs
    return {order: [run.stream for run in runs if run.stream.order == order] for order in STRESS_ORDERS}


@pytest.mark.parametrize("order", STRESS_ORDERS)
def test_sample_count_is_seed_independent_and_labels_are_preserved(streams, order):
    digits = data.load_dataset("digits", "test")
    class_by_image = {
        image.name: digits.classes[label] for image, label in zip(digits.images, digits.labels, strict=True)
    }
    stream, other_stream = streams[order]
    assert len(stream.dataset) == len(other_stream.dataset) == (50 if order == "brief" else 101)
    assert stream.key != other_stream.key
    assert [stream.unlabeled.images.refs[index] for index in stream.scored_indices] == list(stream.dataset.images)
    assert [stream.unlabeled.classes[label] for label in stream.dataset.labels] == [
        class_by_image[name] for name in stream.image_names
    ]


def test_each_stress_order_has_its_documented_structure(streams):
    def get_extra_images(order):
        stream = streams[order][0]
        return [image for index, image in enumerate(stream.unlabeled.images.refs) if index not in stream.scored_indices]

    def get_class_sizes(order):
        return sorted(Counter(streams[order][0].dataset.labels).values())

    assert len(get_extra_images("stuck")) == streams["stuck"][0].scored_indices[0] == 101
    assert len(set(get_extra_images("stuck"))) == 1
    assert get_extra_images("blank") == [BLANK_IMAGE] * 50 and not np.asarray(BLANK_IMAGE.open_image()).any()
    digits = data.load_dataset("digits", "test")
    assert {digits.labels[digits.images.index(image)] for image in get_extra_images("unlisted")} == {2, 5, 8}
    assert "".join(streams["unlisted"][0].unlabeled.classes) == "0134679"
    assert len(get_class_sizes("few_classes")) == 2 and 60 < get_class_sizes("dominant")[-1] < 75
    images = streams["inverted"][0].dataset.images
    assert images[49].original is images[49]
    assert (np.asarray(images[50].open_image()) + images[50].original.open_image() == 255).all()


def test_extra_images_reach_the_method_and_are_never_scored(run_in_process, disable_rendering):
    output_directory = run_in_process(
        "sweep", "awkward_streams --methods zeroshot,tda --limit 20 --order shuffled,stuck,blank,unlisted"
    )
    runs = read_runs(output_directory).set_index(["method", "order"])
    all_samples = read_samples(output_directory).merge(runs.reset_index(), on="run_id")
    samples_by_run = dict(list(all_samples.groupby(["method", "order"])))
    assert set(runs["n_samples"]) == {20}
    for key, samples in samples_by_run.items():
        assert runs["top1"][key] == pytest.approx(100 * (samples["label"] == samples["prediction"]).mean())
        assert runs["zero_shot_top1"][key] == pytest.approx(100 * (samples["label"] == samples["zero_shot"]).mean())
    for order in ("stuck", "blank"):
        for method in ("zeroshot", "tda"):
            shuffled_confidences, stress_confidences = (
                samples_by_run[method, name]["confidence"].tolist() for name in ("shuffled", order)
            )
            assert (shuffled_confidences == pytest.approx(stress_confidences, abs=1e-5)) == (method == "zeroshot")
    table = pd.read_csv(output_directory / "tables/awkward_streams.csv")
    assert table["Method"].tolist() == ["CLIP (zero-shot)", "TDA"] * 4


@pytest.mark.parametrize("order", ["stuck", "shuffled,file"])
def test_search_rejects_stress_orders_and_multiple_orders(order):
    with pytest.raises(InputError, match="a search takes one order"):
        build_experiment("full_search", order=order)
