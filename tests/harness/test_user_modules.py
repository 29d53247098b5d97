"""The user's modules that a plug-in imports are part of its version."""

import hashlib
import importlib
import os
import subprocess
import sys
import types

import pytest

from commem import InputError
from harness import methods
from tests.support.commands import read_runs
from tests.support.ray_cluster import RayCluster, requires_loopback_only

METHOD_TEMPLATE = """
from commem import Method
{top_import}
class Mine(Method):
    state = ()
    def adapt(self, views):
        {inner_import}
        return {call}(self.prototypes @ views[0])[None]
"""
HELPER_SOURCE = "SCALE = 10\ndef score(logits, offset=0):\n    return SCALE * logits + 1 + offset\n"
FROM_IMPORT_SOURCE = METHOD_TEMPLATE.format(top_import="from helper import score", inner_import="", call="score")
PACKAGE_FILES = {"toolkit/__init__.py": "", "toolkit/helper.py": HELPER_SOURCE}
IMPORT_FORMS = {  # the import at the top, the import inside `adapt`, the callable, and the files
    "from": ("from helper import score", "", "score", {"helper.py": HELPER_SOURCE}),
    "module": ("import helper", "", "helper.score", {"helper.py": HELPER_SOURCE}),
    "constant": ("from helper import SCALE", "", "SCALE * ", {"helper.py": HELPER_SOURCE}),
    "star": ("from helper import *", "", "score", {"helper.py": HELPER_SOURCE}),
    "function": ("", "import helper", "helper.score", {"helper.py": HELPER_SOURCE}),
    "literal": (
        "import importlib",
        "module = importlib.import_module('helper')",
        "module.score",
        {"helper.py": HELPER_SOURCE},
    ),
    "computed": ("module = __import__('help'.lower() + 'er')", "", "module.score", {"helper.py": HELPER_SOURCE}),
    "transitive": (
        "from outer import score",
        "",
        "score",
        {"outer.py": "from helper import *", "helper.py": HELPER_SOURCE},
    ),
    "cycle": (
        "import outer",
        "",
        "outer.helper.score",
        {"outer.py": "import helper", "helper.py": "import outer\n" + HELPER_SOURCE},
    ),
    "submodule": ("import toolkit.helper", "", "toolkit.helper.score", PACKAGE_FILES),
    "lazy_submodule": ("", "from toolkit import helper", "helper.score", PACKAGE_FILES),
    "relative": (
        "import toolkit",
        "",
        "toolkit.score",
        PACKAGE_FILES | {"toolkit/__init__.py": "from .helper import score"},
    ),
    "namespace": ("", "from toolkit.a.helper import score", "score", {"toolkit/a/helper.py": HELPER_SOURCE}),
    "shadowed_stdlib": ("import colorsys", "", "colorsys.score", {"colorsys.py": HELPER_SOURCE}),
}


@pytest.fixture
def start_session(tmp_path, monkeypatch):
    """Returns a function that writes `files` to a new directory, and unloads the modules of the previous one."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)

    def unload_modules():
        names = ("mine", "helper", "outer", "toolkit", "colorsys", "unrelated")
        for name in [name for name in sys.modules if name.partition(".")[0] in names]:
            del sys.modules[name]

    def create_session(files):
        unload_modules()
        directory = tmp_path / f"session{len(list(tmp_path.glob('session*')))}"
        directory.mkdir()
        for name, source in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(source)
        sys.path[0] = str(directory)
        return directory

    yield create_session
    unload_modules()


def define_in_notebook(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace["Mine"]


def edit_helper(files):
    return {name: source.replace("SCALE = 10", "SCALE = -10") for name, source in files.items()}


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.parametrize("form", IMPORT_FORMS)
def test_version_depends_only_on_imported_modules(start_session, form, in_notebook):
    top_import, inner_import, call, files = IMPORT_FORMS[form]
    source = METHOD_TEMPLATE.format(top_import=top_import, inner_import=inner_import, call=call)
    files = files | {"mine.py": source, "unrelated.py": ""}

    def register_method():
        return methods.register_method(define_in_notebook(source) if in_notebook else "mine:Mine")

    start_session(files)
    original_spec = register_method()
    directory = start_session(files | {"unrelated.py": "VALUE = 1"})
    for name in files:
        importlib.import_module(name.removesuffix(".py").replace("/", ".").removesuffix(".__init__"))
    assert register_method().version == original_spec.version
    original_spec.check_source()  # as a worker does, with its copy in another directory
    if not (in_notebook and form in ("constant", "transitive")):  # the class is pickled with the values that it uses
        expected = {name.partition("/")[0] for name in files} - {"unrelated.py", "mine.py" * in_notebook}
        assert register_method().list_package_paths() == {directory / name for name in expected}
    start_session(edit_helper(files))
    assert register_method().version != original_spec.version


def test_version_includes_relative_imports_of_defining_module(start_session):
    files = PACKAGE_FILES | {
        "toolkit/sub/mine.py": METHOD_TEMPLATE.format(
            top_import="from ..helper import score", inner_import="", call="score"
        )
    }
    versions = set()
    for contents in (files, edit_helper(files)):
        directory = start_session(contents)
        versions.add((method_spec := methods.register_method("toolkit.sub.mine:Mine")).version)
        assert method_spec.list_package_paths() == {directory / "toolkit"}
    assert len(versions) == 2


def test_without_user_imports_the_version_is_the_hash_of_the_file(start_session):
    top_import = "import json, os.path, torch, numpy, harness.api, helper\nfrom commem.ops import l2_normalize"
    source = METHOD_TEMPLATE.format(top_import=top_import, inner_import="import absent_module", call="")
    start_session({"mine.py": source, "helper.py": HELPER_SOURCE, "helper-1.dist-info/RECORD": "helper.py,,\n"})
    assert methods.register_method("mine:Mine").version == hashlib.sha256(source.encode()).hexdigest()


def test_edited_helper_invalidates_stored_runs(start_session, run_harness):
    files = {"mine.py": FROM_IMPORT_SOURCE, "helper.py": HELPER_SOURCE}
    for contents in (files, files, edit_helper(files)):
        start_session(contents)
        table = run_harness(methods="mine:Mine", limit=8).runs
    assert len(table) == table["method_version"].nunique() == table["ece"].nunique() == 2


@pytest.mark.parametrize(
    ("old_text", "new_text", "state"),
    [
        ("= 10", "= int('20')", "registered"),
        ("= 10", "= int('20')", "bytecode cached"),
        ("= 10", "= 20", "bytecode cached"),
        ("= 10", "= 20", "imported"),
        ("+ 1", "+ 2", "imported"),
        ("offset=0", "offset=1", "imported"),
    ],
)
def test_an_edit_in_a_live_session_requires_a_reload(start_session, monkeypatch, old_text, new_text, state):
    monkeypatch.setattr(sys, "dont_write_bytecode", state != "bytecode cached")
    directory = start_session({"mine.py": FROM_IMPORT_SOURCE, "helper.py": HELPER_SOURCE})
    module = importlib.import_module("mine")
    old_class = module.Mine
    if state == "registered":
        methods.register_method(old_class)
    (directory / "helper.py").write_text(HELPER_SOURCE.replace(old_text, new_text))
    with pytest.raises(InputError, match=r"reload on helper, then mine,"):
        methods.register_method("mine:Mine")
    importlib.reload(sys.modules["helper"])
    with pytest.raises(InputError, match=r"reload on mine,"):
        methods.register_method("mine:Mine")
    importlib.reload(module)
    with pytest.raises(InputError, match="Mine was imported before mine was reloaded"):
        methods.register_method(old_class)
    version = methods.register_method(module.Mine).version
    assert module.score(1) != 11
    start_session({"mine.py": FROM_IMPORT_SOURCE, "helper.py": HELPER_SOURCE.replace(old_text, new_text)})
    assert methods.register_method("mine:Mine").version == version


@pytest.mark.parametrize("is_bytecode_cached", [False, True])
def test_values_mutated_after_definition_are_not_detected_as_edits(start_session, monkeypatch, is_bytecode_cached):
    monkeypatch.setattr(sys, "dont_write_bytecode", not is_bytecode_cached)
    helper = """
import enum, functools, torch
TABLE = {"none": None}
LIMIT = 1
def register(function):
    global LIMIT
    LIMIT, TABLE[function.__name__] = 2, function
    return function
@register
@torch.no_grad()
def score(logits, cache=[], *, scale=1.0): ...
@functools.cache
def cached(): ...
class Kind(enum.Enum):
    FIRST = 1
class Options:
    rate = 1
    def __private(self): ...
    @property
    def size(self): ...
    @classmethod
    def build(cls): ...
Options.rate = 2
"""
    start_session({"mine.py": FROM_IMPORT_SOURCE, "helper.py": helper})
    method_spec = methods.register_method(importlib.import_module("mine").Mine)
    assert [module.name for module in method_spec.modules] == ["helper", "mine"]


def test_a_notebook_must_import_a_reloaded_function_again(start_session):
    directory = start_session({"helper.py": HELPER_SOURCE})
    version = methods.register_method(method := define_in_notebook(FROM_IMPORT_SOURCE)).version
    (directory / "helper.py").write_text(HELPER_SOURCE.replace("+ 1", "+ 2"))
    with pytest.raises(InputError, match="reload on helper,"):
        methods.register_method(method)
    importlib.reload(sys.modules["helper"])
    with pytest.raises(InputError, match="score was imported before helper was reloaded"):
        methods.register_method(method)
    assert methods.register_method(define_in_notebook(FROM_IMPORT_SOURCE)).version != version


def test_a_worker_rejects_only_code_that_it_loaded_after_an_edit(start_session):
    files = {
        "mine.py": METHOD_TEMPLATE.format(top_import="", inner_import="import helper", call="helper.score"),
        "helper.py": HELPER_SOURCE,
    }
    directory = start_session(files)
    method_spec = methods.register_method("mine:Mine")
    for name, source in files.items():
        (directory / name).write_text(source + "EDITED = True\n")
    method_spec.check_source()
    assert isinstance(importlib.import_module("helper"), types.ModuleType)
    with pytest.raises(InputError, match=r"helper\.py has changed"):
        method_spec.check_source()


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the version hashes bytecode")
def test_a_notebook_method_without_user_imports_retains_its_released_version():
    method = define_in_notebook(METHOD_TEMPLATE.format(top_import="import json", inner_import="import math", call=""))
    assert methods.register_method(method).version.startswith("f006dbf8bab6a7b58248")


@pytest.mark.slow
@requires_loopback_only
def test_cluster_workers_receive_the_imported_modules(start_session, tiny_backbones, tmp_path):
    source = METHOD_TEMPLATE.format(top_import="import toolkit.helper", inner_import="import outer", call="outer.score")
    script = f"""{source}
import harness
harness.run(methods=[Mine, "mine:Mine"], backbones={tiny_backbones["vit"]!r}, limit=8, address=sys.argv[1], out="out")
"""
    directory = start_session(PACKAGE_FILES | {"mine.py": source, "outer.py": "from toolkit.helper import score"})
    (tmp_path / "script.py").write_text(f"import sys\nsys.path.append({str(directory)!r})\n{script}")
    with RayCluster() as cluster:
        cluster.add_node("--num-cpus=1")
        command = [sys.executable, "script.py", cluster.address]
        subprocess.run(command, env=os.environ | cluster.env, cwd=tmp_path, check=True, timeout=500)
    assert read_runs(tmp_path / "out")["status"].tolist() == ["ok", "ok"]
