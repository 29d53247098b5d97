"""Tests specific to BoostAdapter, ZERO and MTA. test_baselines.py has those that apply to every baseline."""

import pytest
import torch

from commem import Settings, ops
from commem.methods.boostadapter import BoostAdapterConfig
from commem.methods.mta import MTAConfig
from commem.methods.tda import TDAConfig
from commem.methods.zero import ZeroConfig
from tests.support import tiny_models
from tests.support.baselines import build_method, run_reference


@pytest.mark.parametrize(
    ("labels", "votes", "expected_label"),
    [
        ([3, 3, 0, 0], [0, 0, 0, 2], 3),  # no tie, so the discarded views are ignored
        ([0, 2, 1, 2], [1, 0, 2, 0], 2),  # the first discarded view that predicts a tied class breaks the tie
        ([0, 3, 1, 2], [1, 1, 0, 1], 0),  # none predicts one: the first discarded view's class gets the vote
        ([1, 0, 2, 2], [2, 1, 0, 0], 0),  # that class is masked as C - 1 - c of a tied c, so the next one gets it
    ],
)
def test_zero_counts_votes_and_breaks_ties(labels, votes, expected_label):
    text = torch.eye(4).double()
    views = ops.l2_normalize(1 + torch.tensor([0.08, 0.06, 0.04, 0.02])[:, None] * text[labels])  # most confident first
    config = ZeroConfig(confident=0.5)
    probabilities = (torch.tensor(votes) + text[expected_label] / 2 + 1 / 8) / (sum(votes) + 1)
    torch.testing.assert_close(build_method("zero", text, [config]).adapt(views.flip(0))[0].exp(), probabilities)
    torch.testing.assert_close(run_reference("zero", text, config, views[None])[0].exp(), probabilities)


def test_zero_splits_a_vote_between_identical_classes():
    text = torch.eye(3)[[0, 1, 1]]
    probabilities = build_method("zero", text, [ZeroConfig()]).adapt(text[1:2])[0].exp()
    torch.testing.assert_close(probabilities, (torch.tensor([0, 1, 0.5]) + 1 / 6) / 2)


@pytest.mark.parametrize("view_count", [1, 64])
def test_the_mode_of_identical_views_is_that_view(view_count):
    text, features = tiny_models.make_features(5, dtype=torch.float32)
    logits = build_method("mta", text, [MTAConfig()]).run(features.expand(-1, view_count, -1))
    torch.testing.assert_close(logits, build_method("zeroshot", text, [Settings()]).run(features), rtol=0, atol=1e-4)


def test_with_one_view_boostadapter_differs_from_tda_only_in_its_negative_cache():
    text, features = tiny_models.make_features(80)
    for weight, is_equal in ((0, True), (1, False)):
        boosted = build_method("boostadapter", text, [BoostAdapterConfig(alpha_negative=weight, delta=3)]).run(features)
        unboosted = build_method("tda", text, [TDAConfig(alpha_negative=weight)]).run(features)
        assert torch.allclose(boosted, unboosted) == is_equal
