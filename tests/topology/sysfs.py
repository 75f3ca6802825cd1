"""Writes the files from which hwloc discovers some Linux machines: sysfs.py DIRECTORY.

HWLOC_FSROOT=DIRECTORY/NAME makes hwloc read one. Each has two sockets, and the process is in a
container whose cpuset holds only the first.
"""

import os
import shutil
import sys
from pathlib import Path

MANAGER_DATA = b"\x82\x04\x00mezz\x90\x30\x00VA\x1cMLX:MN=MLNX:SMDL=SW_MNG:PCI=V0\x78"


def gpu(model="0x1234"):
    return {"class": "0x030200", "vendor": "0x10de", "device": model}


def nic(name, layer="InfiniBand", gigabits=400, **files):
    port = {"state": "4: ACTIVE", "link_layer": layer, "rate": f"{gigabits} Gb/sec (4X)"}
    kind = "0x020700" if layer == "InfiniBand" else "0x020000"
    return {"class": kind, "vendor": "0x15b3", "device": "0x1021", "rdma": (name, port), **files}


class Machine:
    def __init__(self, name):
        self.root = Path(sys.argv[1], name)
        shutil.rmtree(self.root, ignore_errors=True)
        self.add_socket(0)
        self.add_socket(1)
        self.write("sys/devices/system/cpu", online="0-1", possible="0-1")
        self.write("sys/devices/system/node", online="0-1")
        self.write("proc", cpuinfo="", mounts="cgroup /sys/fs/cgroup/cpuset cgroup rw,cpuset 0 0")
        self.write("proc/self", cpuset="/job")
        self.write("sys/fs/cgroup/cpuset/job", **{"cpuset.cpus": 0, "cpuset.mems": 0})

    def write(self, directory, **files):
        (self.root / directory).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            data = content if isinstance(content, bytes) else f"{content}\n".encode()
            (self.root / directory / name).write_bytes(data)

    def link(self, directory, target, name=None):
        self.write(directory)
        path = self.root / directory / (name or Path(target).name)
        path.symlink_to(os.path.relpath(target, directory))

    def add_socket(self, socket):
        mask = 1 << socket
        siblings = dict.fromkeys(
            ("core_cpus", "package_cpus", "core_siblings", "thread_siblings"), mask
        )
        cpu = f"sys/devices/system/cpu/cpu{socket}"
        self.write(f"{cpu}/topology", **siblings, core_id=0, physical_package_id=socket)
        self.link("sys/bus/cpu/devices", cpu)
        node = f"sys/devices/system/node/node{socket}"
        self.write(node, cpumap=mask, meminfo=f"Node {socket} MemTotal: 1024 kB")
        self.link("sys/bus/node/devices", node)

    def function(self, parent, bus_id, cpus, rdma=None, config=bytes(64), **files):
        path = f"{parent}/{bus_id}"
        self.write(path, current_link_speed="16.0 GT/s PCIe", current_link_width=16)
        self.write(path, config=config, local_cpus=cpus, **files)
        self.link("sys/bus/pci/devices", path)
        if rdma:
            name, port = rdma
            self.write(f"{path}/infiniband/{name}/ports/1", **port)
            self.link(f"{path}/infiniband/{name}", path, "device")
            self.link("sys/class/infiniband", f"{path}/infiniband/{name}")
        return path

    def add_switch(self, socket, *cards):
        """A card is a function or a list of them. The first is on bus 0x13 or 0x93."""
        bus = 0x10 + 0x80 * socket

        def bridge(parent, on, slot, first, last):
            config = bytearray(64)
            config[0x0E] = 1  # a bridge's header
            config[0x18:0x1B] = bytes([on, first, last])
            identity = {"class": "0x060400", "vendor": "0x10b5", "device": "0x1234"}
            bus_id = f"0000:{on:02x}:{slot:02x}.0"
            return self.function(parent, bus_id, 1 << socket, config=bytes(config), **identity)

        end = bus + 2 + len(cards)
        root_port = bridge(f"sys/devices/pci0000:{bus:02x}", bus, 0, bus + 1, end)
        switch = bridge(root_port, bus + 1, 0, bus + 2, end)
        for slot, card in enumerate(cards):
            below = bus + 3 + slot
            port = bridge(switch, bus + 2, slot, below, below)
            for number, files in enumerate(card if isinstance(card, list) else [card]):
                self.function(port, f"0000:{below:02x}:00.{number}", 1 << socket, **files)


def root():
    """Each socket has a PCIe switch with two GPUs and a NIC."""
    machine = Machine("root")
    for socket in (0, 1):
        machine.add_switch(socket, gpu(), gpu(), nic(f"mlx5_{socket}"))


def managed():
    """B200s on RoCE, with an InfiniBand port for storage and two cards that manage NVSwitches. One
    function of the first has the mark; the second's product data cannot be read."""
    machine = Machine("managed")
    marked = [nic(f"marked{i}", gigabits=100, vpd=MANAGER_DATA * (i == 2)) for i in range(4)]
    unread = nic("unread", gigabits=100, subsystem_device="0x0087", current_link_width=2)
    storage = nic("storage", gigabits=100, subsystem_device="0x0087", vpd=b"SMDL=OTHER")
    machine.add_switch(0, gpu("0x2901"), nic("mlx5_0", "Ethernet", 100), marked)
    machine.add_switch(1, gpu("0x2901"), nic("mlx5_1", "Ethernet", 100), unread, storage)


def dual():
    """Each GPU has a card with two InfiniBand functions. A slow RoCE port serves logins."""
    machine = Machine("dual")
    for socket in (0, 1):
        card = [nic(f"mlx5_{2 * socket + i}", gigabits=200) for i in (0, 1)]
        machine.add_switch(socket, gpu("0x26b9"), card, nic(f"login{socket}", "Ethernet", 25))


def efa():
    """The first GPU has four EFA NICs on its switch, each with a narrow link of its own."""
    machine = Machine("efa")
    files = {"vendor": "0x1d0f", "device": "0xefa1", "current_link_width": 8}
    cards = [nic(f"rdmap{20 + i}s0", "Unknown", 100, **files) for i in range(4)]
    machine.add_switch(0, gpu("0x2330"), *cards)
    machine.add_switch(1, gpu("0x2330"))


def guest():
    """A virtual machine with a PCI domain for each device, and no tree. cloud.xml has its tree."""
    machine = Machine("guest")
    for i in range(4):
        for domain, files in ((0xA + i, gpu("0x2335")), (0x104 - i, nic(f"mlx5_{3 - i}"))):
            machine.function(f"sys/devices/pci{domain:04x}:00", f"{domain:04x}:00:00.0", 3, **files)


for build in (managed, dual, efa, guest, root):
    build()
