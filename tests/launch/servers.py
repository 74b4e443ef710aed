"""Debian's sshd and Slurm, on a test's own hosts.

Their packages are unpacked and not installed, so that no machine is left with servers that start at boot.
"""

import contextlib
import os
import shutil
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
from jobs import BUILD, own_package_lists, words_of
from watching import eventually


def unpacked(*packages):
    if shutil.which("apt-get") is None:
        pytest.skip("the servers come from Debian's packages")
    folder = BUILD / "servers" / packages[0]
    if not (folder / "usr").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", *own_package_lists(folder), "download", "-qq", *packages], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "-x", package, folder / "draft"], check=True)
        (folder / "draft" / "usr").rename(folder / "usr")
    return folder / "usr" / "sbin"


@contextlib.contextmanager
def server(*words, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(words_of(*words), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


SSHD_CONFIG = """
ListenAddress {address}
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM no
SetEnv CUDA_VISIBLE_DEVICES=
"""


@contextlib.contextmanager
def ssh_hosts(hosts, folder):
    """Gives the client's command, and each server. Each host sees a list of users of its own, with another home."""
    sshd = unpacked("openssh-server") / "sshd"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "known").write_text(f"* {(folder / 'key.pub').read_text()}")
    with contextlib.ExitStack() as started:
        servers = []
        for host in hosts:
            home = folder / f"home{host.number}"
            home.mkdir()
            (home / ".bashrc").write_text("echo a greeting from the login script\n")
            own = folder / f"etc{host.number}"
            own.mkdir()
            (own / "passwd").write_text(f"root:*:0:0::{home}:/bin/bash\nsshd:*:65534:65534::/run/sshd:/bin/false\n")
            (own / "config").write_text(SSHD_CONFIG.format(address=host.address, folder=folder))
            # `ip netns exec` has made these mounts private.
            text = 'mount --bind "$1/passwd" /etc/passwd && mount -t tmpfs run /run && mkdir /run/sshd && '
            text += 'exec "$0" -D -e -f "$1/config"'
            log = own / "log"
            servers.append(started.enter_context(server(*host.prefix, "sh", "-c", text, sshd, own, log=log)))
            eventually(lambda log=log: "listening" in log.read_text() or servers[-1].poll() is not None)
            assert servers[-1].poll() is None, log.read_text()
        options = f"-i {folder}/key -o UserKnownHostsFile={folder}/known -o IdentitiesOnly=yes"
        yield f"ssh -F /dev/null {options}", servers


SLURM_NODE = "Sockets=1 CoresPerSocket=96 Gres=gpu:8"
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=localhost({controller})
AuthType=auth/none
CredType=cred/none
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
KillWait=60
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def slurm_cluster(network, folder):
    """Gives a function that runs a client's command. Each node, n1 and so on, claims 96 cores and 8 GPUs."""
    # Under Debian's names the daemons take themselves for clients, and overlook the GPUs.
    for name in "slurmctld", "slurmd", "slurmstepd":
        (folder / name).symlink_to(unpacked("slurmd", "slurmctld") / f"{name}-wlm")
    nodes = [f"NodeName=n{h.number} NodeAddr={h.address} NodeHostname=n{h.number} {SLURM_NODE}" for h in network.hosts]
    config = folder / "slurm.conf"
    config.write_text(SLURM_CONFIG.format(controller=network.outside.address, folder=folder, nodes="\n".join(nodes)))
    for number in range(8):
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR, os.makedev(60, number))  # For local use: no driver has it.
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7] Flags=nvidia_gpu_env\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = os.environ | {"SLURM_CONF": str(config)}

    def client(*words):
        command = words_of(*network.outside.prefix, *words)
        return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=120)

    with contextlib.ExitStack() as started:
        controller = *network.outside.prefix, folder / "slurmctld", "-D", "-i"
        servers = [started.enter_context(server(*controller, log=folder / "controller.log", env=environment))]
        for host in network.hosts:
            words = (
                *host.prefix,
                folder / "slurmd",
                "-D",
                "-N",
                f"n{host.number}",
                "-d",
                folder / "slurmstepd",
            )
            servers.append(started.enter_context(server(*words, log=folder / f"n{host.number}.log", env=environment)))

        def is_up():
            assert all(each.poll() is None for each in servers), "".join(map(Path.read_text, folder.glob("*.log")))
            return client("sinfo", "-h", "-o", "%D %T").stdout.split() == [str(len(nodes)), "idle"]

        eventually(is_up)
        try:
            yield client
        finally:
            client("scancel", "--signal=KILL", "--full", "--partition=all")
            eventually(lambda: not client("squeue", "-h").stdout)
