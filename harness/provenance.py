"""The commit, code hash and library versions that produced a result."""

import functools
import hashlib
import json
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import commem
from commem.errors import InputError

PROJECT_ROOT = Path(__file__).resolve().parent.parent
# On a cluster's worker, the two packages have different parent directories.
PACKAGE_DIRECTORIES = (Path(commem.__file__).resolve().parent, PROJECT_ROOT / "harness")
LIBRARIES = (
    "torch",
    "torchvision",
    "open_clip_torch",
    "pillow",
    "numpy",
    "ray",
    "optuna",
    "pyarrow",
    "imagecorruptions-imaug",
)


@functools.cache
def compute_code_hash() -> str:
    hasher = hashlib.sha256()
    for package in PACKAGE_DIRECTORIES:
        for path in sorted(package.rglob("*.py")):
            hasher.update(path.relative_to(package).as_posix().encode() + path.read_bytes())
    return hasher.hexdigest()[:12]


@functools.cache
def get_library_versions() -> dict[str, str | None]:
    def get_version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    return {name: get_version(name) for name in LIBRARIES}


@functools.cache
def get_provenance_columns() -> dict[str, Any]:
    commit, is_dirty = _read_git_commit()
    return {
        "commit": commit,
        "dirty": is_dirty,
        "code": compute_code_hash(),
        "versions": json.dumps(get_library_versions()),
    }


class CodeVersion(NamedTuple):
    """The code hash and library versions that must be equal on a worker and on the driver."""

    hash: str
    versions: dict[str, str]

    @classmethod
    def from_current_process(cls) -> "CodeVersion":
        return cls(
            compute_code_hash(),
            {name: str(get_library_versions()[name]).partition("+")[0] for name in ("torch", "open_clip_torch")},
        )

    def check_matches(self) -> None:
        """Raises InputError if the current process has a different code hash or library version."""
        local_version = CodeVersion.from_current_process()
        if local_version.hash != self.hash:
            raise InputError(
                f"the code in {PROJECT_ROOT} has hash {local_version.hash}, but the driver's has {self.hash}; "
                "remove or update that copy."
            )
        for name, version in self.versions.items():
            if local_version.versions[name] != version:
                raise InputError(
                    f"{name} {local_version.versions[name]} is installed; install the driver's version, {version}."
                )


def _read_git_commit() -> tuple[str | None, bool | None]:
    """Returns (commit, is_dirty) from the git checkout or pip's direct_url.json, or (None, None) if unknown."""

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=PROJECT_ROOT, stderr=subprocess.PIPE, text=True).strip()

    try:
        if (PROJECT_ROOT / ".git").exists():
            changes = run_git("--no-optional-locks", "status", "--porcelain", "--", "commem", "harness")
            return run_git("rev-parse", "HEAD"), bool(changes)
        origin = metadata.distribution("commem-harness").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"], False
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError):
        return None, None
