"""Stream orders, the holdout split and the label check."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commem.errors import InputError
from harness import data

DIGITS = data.load_dataset("digits", "test", None)
property_settings = settings(derandomize=True, max_examples=30, deadline=None, database=None)
ORDER_STRATEGY = st.sampled_from(["shuffled", "file", "by_class", "dirichlet:0.1", "dirichlet:1e-9", "dirichlet:100"])


def get_image_names(dataset):
    return [image.name for image in dataset.images]


@property_settings
@given(ORDER_STRATEGY, st.integers(0, 2**40), st.integers(1, 60), st.integers(1, 80))
def test_stream_is_a_permutation_and_limit_selects_a_prefix(order, seed, sample_count, limit):
    dataset = DIGITS.select_samples(range(sample_count))
    stream = data.order_stream(dataset, order, seed, None)
    assert sorted(zip(get_image_names(stream), stream.labels, strict=True)) == list(
        zip(get_image_names(dataset), dataset.labels, strict=True)
    )
    assert get_image_names(data.order_stream(dataset, order, seed, limit)) == get_image_names(stream)[:limit]


@property_settings
@given(st.sampled_from(["shuffled", "file"]), st.integers(0, 100))
def test_shuffled_order_file_order_and_holdout_ignore_labels(order, seed):
    zero_labeled = replace(DIGITS, labels=np.zeros_like(DIGITS.labels))
    assert get_image_names(data.order_stream(zero_labeled, order, seed, 50)) == get_image_names(
        data.order_stream(DIGITS, order, seed, 50)
    )
    assert get_image_names(data.split_holdout(zero_labeled)[0]) == get_image_names(data.split_holdout(DIGITS)[0])


def test_orders_differ_in_class_transition_count():
    def count_transitions(order):
        return np.count_nonzero(np.diff(data.order_stream(DIGITS, order, 0, None).labels))

    assert count_transitions("by_class") == 9
    assert count_transitions("dirichlet:0.01") < count_transitions("dirichlet:0.1") < count_transitions("dirichlet:100")
    assert count_transitions("dirichlet:100") == pytest.approx(count_transitions("shuffled"), rel=0.05)
    assert get_image_names(data.order_stream(DIGITS, "shuffled", 0, 9)) != get_image_names(
        data.order_stream(DIGITS, "shuffled", 1, 9)
    )


def test_continual_parts_stay_in_sequence_and_share_holdout_images():
    dataset = data.load_dataset("digits+digits", "test", None)
    stream = data.order_stream(dataset, "shuffled", 0, None)
    assert stream.part_indices.tolist() == [0] * len(DIGITS) + [1] * len(DIGITS)
    assert get_image_names(stream)[: len(DIGITS)] == get_image_names(data.order_stream(DIGITS, "shuffled", 0, None))
    assert get_image_names(stream)[: len(DIGITS)] != get_image_names(stream)[len(DIGITS) :]
    holdout, remainder = data.split_holdout(dataset)
    assert (holdout.split, remainder.split, len(holdout), len(remainder)) == ("holdout", "test_rest", 480, 1916)
    assert not set(get_image_names(holdout)) & set(get_image_names(remainder))


def test_parse_order_normalizes_and_validates():
    inputs = ["By-Class", " file", "Dirichlet: .10", "dirichlet:1e0"]
    assert [data.parse_order(text) for text in inputs] == ["by_class", "file", "dirichlet:0.1", "dirichlet:1"]
    for text in ["shuffle", "file:1", "dirichlet", "dirichlet:0", "dirichlet:nan"]:
        with pytest.raises(InputError, match="order"):
            data.parse_order(text)


def test_check_labels_rejects_chance_accuracy_on_a_benchmark():
    stream = data.order_stream(replace(DIGITS, part_names=("eurosat",)), "shuffled", 0, None)
    random_predictions = np.random.default_rng(0).integers(0, 10, len(stream))
    with pytest.raises(InputError, match="eurosat: the labels look wrong"):
        data.check_labels(stream, random_predictions)
    data.check_labels(stream, np.where(stream.labels < 2, stream.labels, random_predictions)[:500])
    data.check_labels(stream, random_predictions[:499])
    data.check_labels(data.order_stream(stream, "by_class", 0, None), random_predictions[:600])
    data.check_labels(DIGITS, random_predictions)
