import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commem import ComMem, Config, InputError, ops
from commem.methods.commem import UPDATE_RULES
from tests.support import tiny_models
from tests.support.reference_commem import LiteralComMem
from tests.support.settings import NON_DEFAULT_SETTINGS
from tests.support.towers import run_stream

FAST_ADAPTING_CONFIG = Config(lr_t=2e-3, lr_v=3e-3, lambda_nc=0.05, tau_conf=0.05)


@pytest.mark.parametrize(
    "config",
    [Config(), *(dataclasses.replace(FAST_ADAPTING_CONFIG, hpc_rule=rule, nc_rule=rule, k=2) for rule in UPDATE_RULES)],
    ids=["defaults", *UPDATE_RULES],
)
def test_matches_the_reference_over_300_steps(config):
    text, features = tiny_models.make_features(300, views=4)
    reference = LiteralComMem(text, config)
    torch.testing.assert_close(
        run_stream(ComMem(text, config), features), run_stream(reference, features), rtol=0, atol=1e-8
    )
    assert config.nc_rule == "none" or 0 < reference.consolidations < 300
    assert config.hpc_rule == "none" or sum(reference.replacements.values()) > 10


CONFIG_STRATEGY = st.builds(
    Config,
    k=st.integers(1, 5),
    lambda_hpc=st.floats(0, 1),
    lambda_nc=st.floats(0, 1),
    hpc_rule=st.sampled_from(UPDATE_RULES),
    nc_rule=st.sampled_from(UPDATE_RULES),
    lr_t=st.floats(0, 1e-3),
    lr_v=st.floats(0, 1e-3),
    alpha=st.floats(0, 10),
    beta=st.floats(0, 10),
    lambda_align=st.floats(0, 2),
    lambda_sparse=st.floats(0, 2),
    tau=st.floats(0.01, 0.1),
    tau_e=st.floats(0.05, 1),
    tau_c=st.floats(0.01, 1),
    tau_conf=st.floats(0, 0.7),
)


@given(st.lists(CONFIG_STRATEGY, min_size=1, max_size=4), st.integers(2, 7), st.integers(1, 3), st.integers(0, 99))
def test_each_run_of_a_population_matches_the_reference(population, class_count, view_count, seed):
    text, features = tiny_models.make_features(20, view_count, class_count, seed=seed)
    population_logits = run_stream(ComMem(text, population), features)
    for run_index, config in enumerate(population):
        torch.testing.assert_close(
            population_logits[:, run_index], run_stream(LiteralComMem(text, config), features), rtol=0, atol=1e-8
        )


def test_every_setting_changes_the_logits():
    tested_elsewhere = {"lr_n", "reset_norms", "views", "augment", "crop_area"}  # in test_adapter.py and test_views.py
    assert set(NON_DEFAULT_SETTINGS) | tested_elsewhere == set(Config.get_field_names())
    text, features = tiny_models.make_features(80, views=3)
    population = [
        FAST_ADAPTING_CONFIG,
        *(dataclasses.replace(FAST_ADAPTING_CONFIG, **{name: value}) for name, value in NON_DEFAULT_SETTINGS.items()),
    ]
    logits = run_stream(ComMem(text, population), features)
    for run_index, name in enumerate(NON_DEFAULT_SETTINGS, 1):
        assert (logits[:, run_index] - logits[:, 0]).abs().max() > 1e-4, name


def test_a_non_finite_run_does_not_affect_other_runs():
    text, features = tiny_models.make_features(30, views=2, dtype=torch.float32)
    logits = run_stream(ComMem(text, [Config(), Config(tau=1e-45), FAST_ADAPTING_CONFIG]), features)
    assert not logits[-1, 1].isfinite().any()
    torch.testing.assert_close(logits[:, [0, 2]], run_stream(ComMem(text, [Config(), FAST_ADAPTING_CONFIG]), features))


def test_float32_matches_float64_with_many_classes():
    text, features = tiny_models.make_features(40, classes=96, width=256)
    assert ops.MIN_ONEDNN_MULTIPLY_ADDS < 96 * 256 * 2 * 96
    float32_logits = run_stream(ComMem(text.float(), [Config(), FAST_ADAPTING_CONFIG]), features.float())
    torch.testing.assert_close(
        float32_logits.double(), run_stream(ComMem(text, [Config(), FAST_ADAPTING_CONFIG]), features), rtol=0, atol=1e-2
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_logits_have_the_input_dtype_and_state_is_at_least_float32(dtype):
    text, features = tiny_models.make_features(1, views=2)
    method = ComMem(text.to(dtype), Config(k=3))
    logits = method.step(features[0].to(dtype).requires_grad_())
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((6,), dtype, False)
    assert {value.dtype for value in method.state_dict().values()} == {torch.promote_types(dtype, torch.float32)}


def test_a_subset_of_runs_resumes_exactly_from_a_state_dict():
    text, features = tiny_models.make_features(60)
    population = [Config(k=5), FAST_ADAPTING_CONFIG, Config(k=1)]
    original, resumed = ComMem(text, population), ComMem(text, population[1:])
    run_stream(original, features[:30])
    resumed.load_state_dict({name: value[1:] for name, value in original.state_dict().items()})
    torch.testing.assert_close(
        run_stream(resumed, features[30:]), run_stream(original, features[30:])[:, 1:], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"k": 0}, "k must be at least 1"),
        ({"k": 2.5}, "must be an integer"),
        ({"lr_n": "1,5"}, "finite number"),
        ({"tau": 0}, "above 0"),
        ({"alpha": float("nan")}, "finite number"),
        ({"lambda_nc": 2}, "at most 1"),
        ({"nc_rule": "fast"}, "one of ema"),
        ({"whiten": 1}, "no setting 'whiten'"),
        ({"reset_norms": "maybe"}, "true or false"),
        ({"aplha": 1}, "closest is 'alpha'"),
    ],
)
def test_invalid_settings_are_rejected_with_a_specific_message(values, message):
    with pytest.raises(InputError, match=message):
        Config.create_for_dataset("digits", values)


def test_features_of_the_wrong_width_are_rejected():
    with pytest.raises(InputError, match=r"\[N, 24\]"):
        ComMem(tiny_models.make_features(1)[0]).step(torch.zeros(2, 12))
