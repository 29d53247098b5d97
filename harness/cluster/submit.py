"""Runs a sweep on a cluster's head: python -m harness.cluster.submit CLUSTER.yaml lr_ablation --seeds 0,1,2

`evaluate` or `report` in place of the sweep's name runs that command. This uploads the project with `ray rsync-up`,
and then runs this same file on the head with `ray submit`. On its own, `ray submit` copies only this file, and the head
cannot detect that its copy of the project is stale. The file therefore exits there unless it is given --use-head-copy.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

SCRIPT_PATH, HEAD_COPY_OPTION = "harness/cluster/submit.py", "--use-head-copy"
USAGE = "python -m harness.cluster.submit CLUSTER.yaml"


def upload_and_submit(arguments: list[str]) -> int:
    """Runs on the user's machine. `arguments` are the cluster file, then the arguments of the command."""
    from commem.errors import InputError

    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    if not arguments or not Path(arguments[0]).is_file():
        raise InputError(f"the first argument must be an existing cluster file: {USAGE} ARGUMENTS")
    if not Path(SCRIPT_PATH).is_file():
        raise InputError(f"the working directory is uploaded, so it must be the project's root, got {Path.cwd()}.")
    ray_command, cluster_file = [sys.executable, "-m", "ray.scripts.scripts"], arguments[0]
    if exit_status := subprocess.call([*ray_command, "rsync-up", cluster_file]):
        return exit_status
    quoted_arguments = map(shlex.quote, arguments[1:])  # `ray submit` joins them into a shell command
    return subprocess.call(
        [*ray_command, "submit", cluster_file, SCRIPT_PATH, "--", HEAD_COPY_OPTION, *quoted_arguments]
    )


def main(arguments: list[str]) -> None:
    """Runs on the head, and executes the command from the copy of the project that the cluster file mounts."""
    if HEAD_COPY_OPTION not in arguments:
        sys.exit(
            "error: `ray submit` does not upload the project, so the head's copy may be stale. "
            f"Run `{USAGE} {shlex.join(arguments)}`, or add {HEAD_COPY_OPTION} to run that copy."
        )
    arguments.remove(HEAD_COPY_OPTION)
    project_directory = Path(os.environ.get("COMMEM_PROJECT", "~/commem-harness")).expanduser()
    if not (project_directory / "harness" / "sweep.py").is_file():
        sys.exit(
            f"error: the project is not at {project_directory} on the head; run `ray rsync-up` with your cluster file."
        )
    command_name = arguments.pop(0) if arguments and arguments[0] in ("evaluate", "report") else "sweep"
    if command_name != "report":
        arguments = ["--address", "auto", *arguments]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(project_directory), os.environ.get("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, "-m", f"harness.{command_name}", *arguments])


if __name__ == "__main__":
    if Path(__file__).resolve().match(SCRIPT_PATH):
        from harness.cli import command

        command.run_main(lambda: upload_and_submit(sys.argv[1:]))
    else:
        main(sys.argv[1:])
