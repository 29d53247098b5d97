"""The minimum versions in pyproject.toml agree with the pinned versions and with the README."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.commands import PROJECT_ROOT

PROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]


def parse_version_bounds(lines, operator):
    return {
        requirement.name: Version(specifier.version)
        for requirement in map(Requirement, lines)
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def test_oldest_txt_pins_the_minimum_versions_of_torch_and_ray():
    minimum_versions = parse_version_bounds(PROJECT["dependencies"], ">=")
    lines = (PROJECT_ROOT / ".ci/oldest.txt").read_text().splitlines()
    pins = parse_version_bounds([line for line in lines if not line.startswith("#")], "==")
    assert pins == {name: minimum_versions[name] for name in ("ray", "torch", "torchvision")}


def test_the_readme_installs_with_the_python_that_is_tested():
    version = (PROJECT_ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"] == f">={version}"
    assert set(re.findall(r"python(\S*) -m venv", (PROJECT_ROOT / "README.md").read_text())) == {version}
