"""A real two-node Slurm cluster on this machine, in network namespaces that are connected only to each other.

Each node has its own address, hostname, PID namespace and /tmp. Its two GPUs are dummy device files.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.commands import PROJECT_ROOT, split_arguments, wait_until

UNSHARE = "unshare --net --uts --pid --fork --mount-proc --kill-child"

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=control
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmdPidFile=/run/spool/pid
MailProg=/bin/true
AuthInfo=cred_expire=10
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=15
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
CONTROLLER_SCRIPT = f"""
hostname control
mount --bind hosts /etc/hosts
mount --bind /dev/null /etc/resolv.conf
for directory in /run /dev/shm /sys/fs/cgroup; do mount -t tmpfs -o mode=755 none $directory; done
mkdir /run/munge /run/state
mknod /dev/shm/gpu0 c 1 3
mknod /dev/shm/gpu1 c 1 5
ip link set lo up
ip link add name switch up type bridge
ip address add 10.0.0.10/24 dev switch
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
for n in 1 2; do
    ip netns add node$n
    ip link add name to$n up master switch type veth peer name eth0 netns node$n
    nsenter --net=/run/netns/node$n {UNSHARE.replace("--net ", "")} bash -e node.sh $n "$@" &
done
slurmctld -D &
wait
"""
NODE_SCRIPT = """
n=$1; shift
hostname node$n
sed "s/.* node$n$/127.0.1.1 node$n/" hosts > hosts$n  # as on Debian
mount --bind hosts$n /etc/hosts
ip link set lo up
ip link set eth0 up
ip address add 10.0.0.$n/24 dev eth0
mkdir -p node$n /run/spool
mount -t tmpfs none /run/spool
for shared in "$@"; do mkdir -p "node$n/$shared"; mount --bind "/tmp/$shared" "node$n/$shared"; done
mount --rbind node$n /tmp
slurmd -D &
wait
"""
# `ray symmetric-run` ends with `ray stop`, which no test may run. Slurm ends Ray's processes instead.
RAY_WRAPPER_SCRIPT = f"""#!/bin/bash
[ "$1" = stop ] && exit
[ "$1" = start ] && [ -n "$RAY_MUST_FAIL" ] && exit 1
[ "$1" = symmetric-run ] && [ -n "$TRACE" ] && trace="strace -D -f --seccomp-bpf -e connect -o $SLURMD_NODENAME.trace"
exec $trace {shlex.quote(str(Path(sys.executable).with_name("ray")))} "$@"
"""


class SlurmCluster:
    """A cluster whose jobs start in `work_directory`, which every node mounts, with HOME set to `self.home`."""

    def __init__(self, work_directory, shared_directory):
        programs = ("slurmctld", "slurmd", "munged", "ip", "nsenter", "strace")
        if missing_programs := [name for name in programs if not shutil.which(name)]:
            pytest.skip(f"needs {', '.join(missing_programs)} (Debian: slurm-wlm, munge, iproute2 and strace)")
        veth_command = split_arguments(UNSHARE, "ip link add type veth")
        if os.geteuid() or subprocess.run(veth_command, capture_output=True).returncode:
            pytest.skip("needs root, namespaces and veth")
        self.work_directory = work_directory
        self.config_directory, self.home = work_directory / "slurm", work_directory / "home"
        files = {
            "slurm.conf": SLURM_CONFIG,
            "gres.conf": "Name=gpu File=/dev/shm/gpu[0-1]\n",
            "bin/ray": RAY_WRAPPER_SCRIPT,
        }
        files |= {"control.sh": CONTROLLER_SCRIPT, "node.sh": NODE_SCRIPT, "cgroup.conf": "CgroupPlugin=cgroup/v1\n"}
        files["hosts"] = "127.0.0.1 localhost\n10.0.0.1 node1\n10.0.0.2 node2\n10.0.0.10 control\n"
        (self.config_directory / "bin").mkdir(parents=True)
        self.home.mkdir()
        for name, text in files.items():
            (self.config_directory / name).write_text(text)
        (self.config_directory / "bin/ray").chmod(0o755)
        self.env = {
            "PATH": os.pathsep.join(
                [str(self.config_directory / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
            ),
            "SLURM_CONF": str(self.config_directory / "slurm.conf"),
            "HOME": str(self.home),
            "PYTHONPATH": str(PROJECT_ROOT),
            "COMMEM_CACHE": str(work_directory / "cache"),
            "MPLCONFIGDIR": str(work_directory / "cache"),
            "HF_HUB_OFFLINE": "1",
            "RAY_worker_niceness": "0",
        }
        shared_names = {
            path.parts[2]
            for path in (work_directory, shared_directory, PROJECT_ROOT, Path(sys.prefix))
            if path.is_relative_to("/tmp")
        }
        with (self.config_directory / "log").open("w") as log_file:
            command = [*split_arguments(UNSHARE, "bash -e control.sh"), *shared_names]
            self.process = subprocess.Popen(
                command, cwd=self.config_directory, env=self.env, stdout=log_file, stderr=log_file
            )

    def __enter__(self):
        try:
            wait_until(lambda: "slurmctld version" in (self.config_directory / "log").read_text(), 30)
            wait_until(lambda: self.run_command("sinfo --noheader --partition normal --format %t") == "idle", 60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info):
        """Kills the init process of the PID namespace, which terminates all of its other processes."""
        for init_process in psutil.Process(self.process.pid).children():
            init_process.kill()
        self.process.wait()

    def run_command(self, *arguments, env=None, expected_status=0):
        (init_process,) = psutil.Process(self.process.pid).children()
        command = split_arguments(
            f"nsenter --target {init_process.pid} --net --uts --pid --mount", Path(f"--wd={self.work_directory}")
        )
        result = subprocess.run(
            [*command, *split_arguments(*arguments)], env=self.env | (env or {}), capture_output=True, text=True
        )
        assert result.returncode == expected_status, result.stderr
        return result.stdout.strip()

    def submit_job(self, options, script, *arguments, env=None):
        return self.run_command(
            "sbatch --parsable", options, PROJECT_ROOT / "harness/cluster" / script, *arguments, env=env
        )

    def get_job_field(self, job_id, field):
        """Returns the values of `field`: one for a job, or one per task for a job array."""
        return re.findall(rf"\b{field}=(\S+)", self.run_command("scontrol show job", job_id))

    def wait_for_job(self, job_id):
        """Waits until the job has ended, and returns the exit status of each task."""
        wait_until(
            lambda: set(self.get_job_field(job_id, "JobState")) <= {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"}, 900
        )
        return [int(code.split(":")[0]) for code in self.get_job_field(job_id, "ExitCode")]

    def read_output(self):
        return "".join(path.read_text() for path in sorted(self.work_directory.glob("slurm-*.out")))

    def list_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def list_temporary_files(self):
        return [*self.config_directory.glob("node?/commem*"), *self.config_directory.glob("node?/ray*")]
