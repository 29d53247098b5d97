"""Invalid input produces one error message and exit status 2; YAML formatting does not affect the parsed space."""

import pytest

from commem import InputError
from harness.experiment import space
from tests.support.commands import create_image_dataset, start_command, wait_for_exit

CANONICAL_YAML = "seeds: [0, 1]\nlimit: 1000\nfixed:\n  nc_rule: none\ngrid:\n  lr_t=lr_v: [0.0001, 0.001]\n"


def load_normalized_values(path):
    loaded_space = space.load_space(str(path))
    grid = {axis: list(map(float, values)) for axis, values in loaded_space.grid.items()}
    return loaded_space.seeds, loaded_space.limit, loaded_space.fixed, grid


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_YAML.replace("0.0001, 0.001", "1e-4, 1E-3"),
        CANONICAL_YAML.replace(" ", "\xa0"),
        "\ufeff" + CANONICAL_YAML.replace("\n", "\r\n\r\n"),
        CANONICAL_YAML.replace("[0, 1]", "0, 1").replace("lr_t=lr_v", "lr_t = LR_V").replace("1000", "1_000"),
        "---\n# notes\n" + CANONICAL_YAML.replace("seeds: [0, 1]", "Seeds:\n- 0\n- '1'").replace("fixed", "set"),
    ],
)
def test_formatting_variations_parse_to_the_same_space(tmp_path, text):
    (tmp_path / "canonical.yaml").write_text(CANONICAL_YAML)
    (tmp_path / "variant.yaml").write_bytes(text.encode())
    assert load_normalized_values(tmp_path / "variant.yaml") == load_normalized_values(tmp_path / "canonical.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid:\n  aplha: [1]", r"bad.yaml: no setting 'aplha'; closest is 'alpha'"),
        ("gird:\n  k: [1]", "closest is 'grid'"),
        ("grid:\n  k: [1]\n  k: [2]", "line 3: .*'k' is given twice"),
        ("grid:\n\tk: [1]", "indent with spaces"),
        ("grid:\n  k: []", "at least one value"),
        ("grid:\n  k: [0]", "k must be at least 1"),
        ("grid:\n  k: [1]\nfixed:\n  k: 2", "k is given twice"),
        ("grid:\n  k: [1]\n  K: [2]", "'k' and 'K' are one key"),
        ("method: tda\nmethods: [dpe]", "'method' and 'methods' are one key"),
        ("trials: 5\ngrid: {k: [1]}", "`trials` has no effect, as there is no `search`"),
        ("figure: bars\nsearch: {k: {int: [1, 3]}}", "does not apply to a search"),
        ("figure: search", "does not apply without search"),
        ("method: tda\nvariants: [{method: dpe}]", "`methods` has no effect"),
        ("prompts: photo\nvariants: [{prompts: templates}]", "`prompts` has no effect"),
        ("method: zeroshot\nsnapshots: 2", "none of the methods has a visual memory"),
        ("without_cupl: photo", "without_cupl has no effect"),
        ("fixed: {k: 2}\nvariants: [{set: {k: 3}}]", "the fixed k has no effect"),
        ("grid: {k: [1, 2]}\nvariants: [{set: {k: 3}}]", "k is given twice"),
        ("fixed: {dpe.k: 2}", "no setting 'dpe.k'"),
        ("grid: [1, 2]", "key: value"),
        ("", "key: value"),
        ("limit: 1,000", "be an integer"),
        ("search:\n  k: [1, 5]", "needs one range"),
        ("search:\n  k: {normal: [1, 5]}", "one of uniform"),
        ("search:\n  lr_t: {log: [0, 1]}", "above 0"),
        ("search:\n  k: {int: [5, 1]}", "from low to high"),
        ("search:\n  nc_rule: {uniform: [ema, full]}", "`choice`"),
        ("search:\n  tau_e: {log: [0.1, 1]}", "no axis that affects"),
        (
            "grid:\n" + "".join(f"  {axis}: {list(range(1, 21))}\n" for axis in ("k", "alpha", "beta", "tau")),
            "160,000 runs",
        ),
    ],
)
def test_an_invalid_search_space_is_rejected(run_in_process, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        run_in_process("sweep", tmp_path / "bad.yaml", "--limit 2")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("datasets: [digits+digits]\nlimit: {digits: 2}", "", "only a part of digits\\+digits"),
        ("limit: {digits: 2}", "--datasets digits+digits", "only a part of"),
        ("limit: {digits: 2, eurosat: 2}", "", "eurosat is not among the datasets"),
    ],
)
def test_a_limit_that_matches_no_dataset_is_rejected(run_in_process, tmp_path, text, options, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        run_in_process("sweep", tmp_path / "bad.yaml", options)


def test_a_limit_for_a_group_applies_to_each_of_its_datasets(tmp_path):
    (tmp_path / "group.yaml").write_text("datasets: ood\nlimit: {ood: 7}")
    assert space.load_space(str(tmp_path / "group.yaml")).get_limit("imagenet_r") == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--datasets eurosta", "closest is 'eurosat'"),
        ("--methods tdaa", "closest is 'tda'"),
        ("--methods nowhere:Method", "cannot import"),
        ("--methods os:getcwd", "subclass of commem.Method"),
        ("--methods coop", "harness.coop"),
        ("--methods difftpt", "harness.generate"),
        ("--backbones RN51", "no backbone 'RN51'"),
        ("--backbones lost.pt", "no checkpoint at"),
        ("--set lambda_hpc=2", "at most 1"),
        ("--set k", "KEY=VALUE"),
        ("--seeds a", "be an integer"),
        ("--limit 0", "1 or more"),
        ("--order random", "no order"),
        ("--prompts missing.txt", "no prompt set"),
        ("--config missing.yaml", "cannot read"),
        ("--datasets dtd --data-root /nowhere", "/nowhere/dtd"),
        ("--out /dev/null/out", "cannot write"),
        ("--out nothing://here", "cannot open"),
    ],
)
def test_an_invalid_option_is_rejected(run_in_process, arguments, message):
    with pytest.raises(InputError, match=message):
        run_in_process("evaluate", "--limit 2", arguments)


def test_an_oversized_prompt_or_population_is_rejected(run_in_process, tmp_path):
    (tmp_path / "long.txt").write_text("a photo of {} " + "and more " * 50)
    with pytest.raises(InputError, match="longer than the backbone's 77 tokens"):
        run_in_process("evaluate", "--limit 2 --prompts", tmp_path / "long.txt")
    (tmp_path / "big.yaml").write_text(f"fixed: {{k: 1024, lr_n: 0}}\ngrid:\n  alpha: {list(range(4000))}\n")
    with pytest.raises(InputError, match=r"--population 4000 does not fit .* the maximum population is \d+"):
        run_in_process("sweep", tmp_path / "big.yaml", "--limit 2 --population 4000 --backbones RN50:random")


def test_an_unreadable_image_is_reported_before_any_run(run_in_process, tmp_path):
    (create_image_dataset(tmp_path / "dataset") / "dog/3.png").write_text("not an image")
    with pytest.raises(InputError, match=r"dog/3\.png"):
        run_in_process("evaluate", "--datasets", tmp_path / "dataset")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lr_ablatoin", "closest is 'lr_ablation'"),
        ("lr_ablation --backbones RN51", "no backbone"),
        ("lr_ablation", "could not fetch the weights of RN50"),
    ],
)
def test_an_input_error_prints_one_line_and_imports_neither_ray_nor_torch(tmp_path, arguments, message):
    offline_environment = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    stdout, stderr = wait_for_exit(
        start_command("sweep", arguments, env=offline_environment | {"PYTHONPROFILEIMPORTTIME": "1"}), expected_status=2
    )
    imports = {line.rpartition("|")[2].strip() for line in stderr.splitlines() if line.startswith("import time:")}
    (error_line,) = [line for line in stderr.splitlines() if not line.startswith("import time:")]
    assert message in error_line and not stdout and not imports & {"ray", "torch"}
