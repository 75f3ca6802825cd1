"""Writes the files from which hwloc discovers a Linux machine: sysfs.py ROOT.

Each of two sockets has a PCIe switch with two GPUs and a NIC. The process is in a container whose
cpuset holds only the first socket. HWLOC_FSROOT=ROOT makes hwloc read it.
"""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(sys.argv[1])


def write(directory, **files):
    (ROOT / directory).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        data = content if isinstance(content, bytes) else f"{content}\n".encode()
        (ROOT / directory / name).write_bytes(data)


def link(directory, target):
    write(directory)
    (ROOT / directory / Path(target).name).symlink_to(os.path.relpath(target, directory))


def function(parent, bus_id, socket, kind, vendor, buses=None):
    config = bytearray(64)
    if buses:
        config[0x0E] = 1  # a bridge's header
        config[0x18:0x1B] = bytes([int(bus_id[5:7], 16), *buses])
    path = f"{parent}/{bus_id}"
    write(path, config=bytes(config), vendor=vendor, device="0x1234", local_cpus=1 << socket)
    write(path, **{"class": kind}, current_link_speed="16.0 GT/s PCIe", current_link_width=16)
    link("sys/bus/pci/devices", path)
    return path


def add_socket(socket):
    mask, bus = 1 << socket, 0x10 + 0x80 * socket
    siblings = dict.fromkeys(
        ("core_cpus", "package_cpus", "core_siblings", "thread_siblings"), mask
    )
    cpu = f"sys/devices/system/cpu/cpu{socket}"
    write(f"{cpu}/topology", **siblings, core_id=0, physical_package_id=socket)
    link("sys/bus/cpu/devices", cpu)
    node = f"sys/devices/system/node/node{socket}"
    write(node, cpumap=mask, meminfo=f"Node {socket} MemTotal: 1024 kB")
    link("sys/bus/node/devices", node)

    def bridge(parent, on, slot, first, last):
        bus_id = f"0000:{on:02x}:{slot:02x}.0"
        return function(parent, bus_id, socket, "0x060400", "0x10b5", (first, last))

    root_port = bridge(f"sys/devices/pci0000:{bus:02x}", bus, 0, bus + 1, bus + 5)
    switch = bridge(root_port, bus + 1, 0, bus + 2, bus + 5)
    gpu, nic = ("0x030200", "0x10de"), ("0x020700", "0x15b3")
    for slot, identity in enumerate((gpu, gpu, nic)):
        below = bus + 3 + slot
        port = bridge(switch, bus + 2, slot, below, below)
        device = function(port, f"0000:{below:02x}:00.0", socket, *identity)
    rdma = f"{device}/infiniband/mlx5_{socket}"
    write(f"{rdma}/ports/1", state="4: ACTIVE")
    link("sys/class/infiniband", rdma)


shutil.rmtree(ROOT, ignore_errors=True)
add_socket(0)
add_socket(1)
write("sys/devices/system/cpu", online="0-1", possible="0-1")
write("sys/devices/system/node", online="0-1")
write("proc", cpuinfo="", mounts="cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0")
write("proc/self", cpuset="/job")
write("sys/fs/cgroup/cpuset/job", **{"cpuset.cpus": 0, "cpuset.mems": 0})
