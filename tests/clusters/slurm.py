"""A real Slurm on this host: a controller, and two nodes whose GPUs are links to /dev/null."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.daemons import eventually
from tests.ranks import LOOPBACK

ROOT = Path(__file__).parents[2]
# The nodes claim what the examples ask for, whatever this host has.
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
NodeName=127.0.0.[1-2] Port=[7001-7002] CPUs=64 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {
            **os.environ,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "SLURM_CONF": str(folder / "slurm.conf"),
            "GLOO_SOCKET_IFNAME": LOOPBACK,
        }

    @contextlib.contextmanager
    def running(self):
        (self.folder / "slurm.conf").write_text(SETTINGS.format(folder=self.folder))
        # Unlike the plugin for version 2, this one leaves the host's cgroups alone until used.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/gpu[0-7]\n")
        for number in range(8):
            (self.folder / f"gpu{number}").symlink_to(os.devnull)
        commands = [["slurmctld"], *(["slurmd", "-N", f"127.0.0.{n}"] for n in (1, 2))]
        with contextlib.ExitStack() as stack:
            for command in commands:
                daemon = subprocess.Popen([*command, "-D"], env=self.variables)
                stack.enter_context(daemon)
                stack.callback(daemon.terminate)
            eventually(lambda: self("sinfo", "-h", "-o", "%D %t") == "2 idle", 60, 0.3)
            yield self

    def __call__(self, *command, **variables):
        words, env = list(map(str, command)), self.variables | variables
        return subprocess.check_output(words, cwd=ROOT, env=env, text=True).strip()

    def submit(self, *arguments, **variables):
        output = f"--output={self.folder}/%j.out"
        return Job(self, self("sbatch", "--parsable", output, *arguments, **variables))


class Job:
    def __init__(self, slurm, number):
        self.slurm, self.number = slurm, number

    def state(self):
        return self.slurm("squeue", "-h", "--states=all", "-j", self.number, "-o", "%T")

    def output(self):
        path = self.slurm.folder / f"{self.number}.out"
        return path.read_text() if path.exists() else ""

    def update(self, *settings):
        self.slurm("scontrol", "update", f"JobId={self.number}", *settings)

    def wait_for(self, condition):
        """Fails with the job's output if the job ends first."""

        def reached():
            ended = self.state() not in ("PENDING", "RUNNING", "COMPLETING")
            result = condition()
            assert result or not ended, self.output()
            return result

        eventually(reached, 300, 0.3)

    def reach(self, state):
        self.wait_for(lambda: self.state() == state)
