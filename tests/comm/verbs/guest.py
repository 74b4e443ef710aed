"""Runs commands on real verbs: Soft-RoCE, in an emulated machine that has no network card.

The guest boots Debian's kernel and sees this machine's files, read-only. It has three devices:

    rxe0 on `wide` (MTU 9000) ---- a virtual cable ---- rxe1 on `narrow` (MTU 1500)        rxe2 on `island`, cut off
"""

import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from jobs import BUILD, own_package_lists, words_of

PROGRAMS = ("qemu-system-x86_64", "busybox", "rdma", "apt-get", "dpkg-deb")
LIMIT_S = 900

# Each comes after those that it needs.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay", "dummy", "veth"),
    *("crc32_generic", "udp_tunnel", "ip6_udp_tunnel", "ib_core", "ib_uverbs", "rdma_rxe"),
)

INIT = """#!/busybox sh
/busybox --install -s /bin
export PATH=/bin:/usr/bin:/sbin:/usr/sbin
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro host /host
# GoogleTest's death tests write to /tmp, whatever TMPDIR says.
mkdir /scratch
mount -t tmpfs scratch /scratch
mkdir -m 1777 /scratch/upper /scratch/work
mount -t overlay -o lowerdir=/host/tmp,upperdir=/scratch/upper,workdir=/scratch/work tmp /host/tmp
mount -t 9p -o trans=virtio,msize=512000 results /host{folder}
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
TMPDIR=/dev/shm chroot /host /bin/sh -e {folder}/commands.sh
poweroff -f
"""

# Packets for an address of the same machine would skip the cable, so only those that have passed it count as local.
LINKS = """
ip link set lo up
ip link add wide mtu 9000 type veth peer name narrow mtu 1500
ip link add island type dummy
ip rule add priority 1 iif wide lookup local
ip rule add priority 2 iif narrow lookup local
ip rule add priority 3 oif wide to 192.0.2.2 lookup main
ip rule add priority 4 oif narrow to 192.0.2.1 lookup main
ip rule add priority 5 lookup local
ip rule delete priority 0
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
number=0
for link in wide narrow island; do
  ip address add 192.0.2.$((number + 1))/24 dev $link
  ip link set $link up
  rdma link add rxe$number type rxe netdev $link
  number=$((number + 1))
done
"""


def lack():
    """Why this machine cannot start the guest, if it cannot."""
    if platform.machine() != "x86_64" or platform.freedesktop_os_release()["ID"] != "debian":
        return "the guest boots Debian's kernel for x86-64, and runs this machine's programs"
    missing = [name for name in PROGRAMS if shutil.which(name) is None]
    return f"the guest needs {', '.join(missing)}" if missing else None


def output_of(*command, **options):
    done = subprocess.run(words_of(*command), capture_output=True, timeout=LIMIT_S, **options)
    assert done.returncode == 0, f"{command[0]} failed: {done.stderr.decode()}"
    return done.stdout


def fetch_kernel():
    """Unpacks it into the build folder, once. Installing it would change how this machine boots."""
    kept = BUILD / "guest-kernel"
    if kept.exists():
        return kept
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        work = Path(name)
        own = own_package_lists(work)
        needs = output_of("apt-cache", *own, "depends", "linux-image-amd64").decode()
        output_of("apt-get", *own, "download", re.search(r"Depends: (linux-image-\S+)", needs)[1], cwd=work)
        (work / "kernel").mkdir()
        with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", *work.glob("*.deb")], stdout=subprocess.PIPE) as package:
            # Newer kernels have some of the modules built in, so tar may miss a name.
            wanted = ["*/vmlinuz-*", *(f"*/{module}.ko*" for module in MODULES)]
            unpack = ["tar", "-x", "--wildcards", "--transform=s|.*/||", *wanted]
            subprocess.run(unpack, stdin=package.stdout, cwd=work / "kernel", capture_output=True)
        assert package.returncode == 0 and any((work / "kernel").glob("rdma_rxe.ko*")), "the kernel has no Soft-RoCE"
        return (work / "kernel").rename(kept)


def pack_initramfs(kernel, folder):
    root = folder / "initramfs"
    for name in ("bin", "host", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root)
    for place, module in enumerate(MODULES):
        for file in kernel.glob(f"{module}.ko*"):
            shutil.copy(file, root / "modules" / f"{place:02}-{file.name}")
    (root / "init").write_text(INIT.format(folder=shlex.quote(str(folder))))
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = folder / "initramfs.cpio"
    archive.write_bytes(output_of("busybox", "cpio", "-o", "-H", "newc", input=names.encode(), cwd=root))
    return archive


def run_in_guest(commands, folder):
    """Boots once, runs each command in turn, and gives their results under the same names."""
    lines = [LINKS, "set +e", f"cd {shlex.quote(str(folder))}"]
    for name, words in commands.items():
        lines.append(f"timeout {LIMIT_S // 3} {shlex.join(words_of(*words))} >{name}.out 2>&1; echo $? >{name}.code")
    (folder / "commands.sh").write_text("\n".join(lines) + "\n")
    kernel = fetch_kernel()
    console = output_of(
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "2G", "-nodefaults", "-nic", "none"),
        *("-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", *kernel.glob("vmlinuz-*"), "-initrd", pack_initramfs(kernel, folder)),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on"),
        *("-virtfs", f"local,path={folder},mount_tag=results,security_model=none"),
        stdin=subprocess.DEVNULL,
    ).decode(errors="replace")
    (folder / "console.log").write_text(console)
    results = {}
    for name in commands:
        assert (folder / f"{name}.code").exists(), f"the guest did not finish {name}:\n{console[-6000:]}"
        code, output = ((folder / f"{name}.{part}").read_text() for part in ("code", "out"))
        results[name] = subprocess.CompletedProcess(commands[name], int(code), output, "")
    return results
