"""Debian's Slurm on two hosts, inside namespaces of its own: it sees no other network, and leaves no process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import until

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={root}/munge,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
GresTypes=gpu
NodeName=alpha,beta CPUs=64 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=cheap Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
# Each host has a name, a network, a temporary folder and a /dev/shm of its own. The rest of the disk is shared.
START = """
set -e
hostname login
mount --bind "$ROOT/hosts" /etc/hosts
ip link set lo up
ip link add switch type bridge
ip addr add 10.77.0.1/24 dev switch
ip link set switch up
munged --force --key-file="$ROOT/key" --socket="$ROOT/munge" --pid-file="$ROOT/munge.pid" \\
    --log-file="$ROOT/munge.log" --seed-file="$ROOT/seed"
slurmctld -D &
number=1
for name in alpha beta; do
    number=$((number + 1))
    unshare --net --uts --mount sh -ec "
        hostname $name
        mount -t tmpfs none /dev/shm
        mount -t tmpfs none \\$TMPDIR
        ip link add eth0 type veth peer name $name netns 1
        ip addr add 10.77.0.$number/24 dev eth0
        ip link set eth0 up
        ip link set lo up
        nsenter --target 1 --net ip link set $name master switch up
        exec slurmd -D -N $name" &
done
wait
"""


def skip_reason():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{', '.join(missing)} not found: apt-get install slurmctld slurmd slurm-client munge iproute2"
    return "Slurm's daemons need root, also inside a namespace" if os.geteuid() else None


class Cluster:
    def __init__(self, root: Path):
        self.root = root
        (root / "slurm.conf").write_text(CONFIGURATION.format(root=root))
        (root / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 login\n10.77.0.2 alpha\n10.77.0.3 beta\n")
        (root / "tmp").mkdir()
        # Slurm hands these out as it would GPUs, and a test may put the stub NVML behind them.
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-3] Flags=nvidia_gpu_env\n")
        for number in range(4):
            (root / f"gpu{number}").symlink_to("/dev/null")
        (root / "key").write_bytes(os.urandom(128))
        (root / "key").chmod(0o600)
        private = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with (root / "daemons.log").open("w") as log:
            self._holder = subprocess.Popen(
                ["unshare", *private, "sh", "-c", START], env=self._environment(), stdout=log, stderr=log
            )
        self._first = until(psutil.Process(self._holder.pid).children)[0]

    def _environment(self):
        ours = {
            "PATH": PATH,
            "ROOT": str(self.root),
            "SLURM_CONF": str(self.root / "slurm.conf"),
            "TMPDIR": str(self.root / "tmp"),
        }
        return {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))} | ours

    def wait_until_idle(self):
        until((self.root / "slurmctld.log").exists, 20)
        until(lambda: self.call("sinfo", "-hN", "-p", "main", "-o", "%t").split() == ["idle", "idle"], 60)

    def start(self, *arguments):
        """On the login host."""
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--uts", "--mount", "--pid"]
        line = [*enter, "env", f"--chdir={os.getcwd()}", *map(str, arguments)]
        return subprocess.Popen(
            line, env=self._environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def call(self, *arguments):
        return self.start(*arguments).communicate(timeout=300)[0]

    def submit(self, *arguments, platform=("--platform", "cpu")):
        return self.start(sys.executable, "-m", "factorbench", "run", "--launcher", "slurm", *platform, *arguments)

    def processes(self, word, host=None):
        """Those whose command line holds `word`."""
        found = []
        for process in self._first.children(recursive=True):
            try:
                if word in " ".join(process.cmdline()) and host in (None, process.environ().get("SLURMD_NODENAME")):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def files_left(self):
        daemons = [each for each in self._first.children() if each.name() == "slurmd"]
        assert len(daemons) == 2
        places = "dev/shm/*", f"{self.root.relative_to('/')}/tmp/factorbench*"
        return [path for each in daemons for place in places for path in Path(f"/proc/{each.pid}/root").glob(place)]

    def stop(self):
        self._first.kill()
        self._holder.wait()
