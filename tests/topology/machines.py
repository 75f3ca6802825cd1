"""Writes machine descriptions of our own in hwloc's XML format: machines.py DIRECTORY."""

import itertools
import sys
from pathlib import Path


class Machine:
    """Two sockets, with CPU 0 in the first and CPU 1 in the second."""

    def __init__(self, model, device_id=0x1234, pcie_gigabytes_s=15.75):
        self.model, self.device_id, self.speed = model, device_id, pcie_gigabytes_s
        self.numbers = itertools.count(1)
        self.bus = 0
        self.sockets, self.flat = [[], []], []
        self.gpus, self.switches, self.nic_count = [], [], 0
        self.nvlinks = {}

    def element(self, kind, children=(), **attributes):
        self.latest = next(self.numbers)
        text = "".join(f' {key}="{value}"' for key, value in attributes.items())
        inside = "".join(f"  {line}\n" for child in children for line in child.splitlines())
        return f'<object type="{kind}" gp_index="{self.latest}"{text}>\n{inside}</object>'

    def pci(self, kind, bus_id, identity, children=(), **attributes):
        return self.element(
            kind,
            children,
            **attributes,
            pci_busid=bus_id,
            pci_type=f"{identity} [0000:0000] 00",
            pci_link_speed=self.speed,
        )

    def device(self, kind, bus_id):
        if kind == "gpu":
            model = f'<info name="GPUModel" value="{self.model}"/>'
            driver = self.element("OSDev", [model], name=f"nvml{len(self.gpus)}", osdev_type=1)
            self.gpus.append(f"OSDev:{self.latest}")
            return self.pci("PCIDev", bus_id, f"0302 [10de:{self.device_id:04x}]", [driver])
        if kind == "nvswitch":
            text = self.pci("PCIDev", bus_id, "0680 [10de:22a3]")
            self.switches.append(f"PCIDev:{self.latest}")
            return text
        state = f'<info name="Port1State" value="{1 if kind == "nic-down" else 4}"/>'
        driver = self.element("OSDev", [state], name=f"mlx5_{self.nic_count}", osdev_type=3)
        self.nic_count += 1
        vendor = "1d0f:efa1" if kind == "efa" else "15b3:1021"
        return self.pci("PCIDev", bus_id, f"0207 [{vendor}]", [driver])

    def bridge(self, bus_id, fill):
        """`fill` makes the children, given the bus below the bridge."""
        self.bus += 1
        first = self.bus
        children = fill(first)
        buses = f"0000:[{first:02x}-{self.bus:02x}]"
        identity = "0604 [10b5:9797]"
        return self.pci("Bridge", bus_id, identity, children, bridge_type="1-1", bridge_pci=buses)

    def port(self, bus_id, content):
        """A port with a device, or with a switch if `content` is a list."""

        def ports(bus):
            return [self.port(f"0000:{bus:02x}:{i:02x}.0", item) for i, item in enumerate(content)]

        make = (
            (lambda at: self.bridge(at, ports))
            if isinstance(content, list)
            else (lambda at: self.device(content, at))
        )
        return self.bridge(bus_id, lambda bus: [make(f"0000:{bus:02x}:00.0")])

    def attach(self, socket, content):
        self.bus = first = (self.bus // 16 + 1) * 16
        port = self.port(f"0000:{first:02x}:00.0", content)
        buses = f"0000:[{first:02x}-{self.bus:02x}]"
        self.sockets[socket].append(
            self.element("Bridge", [port], bridge_type="0-1", bridge_pci=buses)
        )

    def attach_flat(self, devices):
        children = [self.device(kind, bus_id) for kind, bus_id in devices]
        self.flat = [self.element("Bridge", children, bridge_type="0-1", bridge_pci="0000:[00-ff]")]

    def link(self, a, b, gigabytes_s):
        self.nvlinks[a, b] = self.nvlinks[b, a] = gigabytes_s * 1000

    def matrix(self):
        ends = self.gpus + self.switches
        indexes = "".join(f"{end} " for end in ends)
        values = "".join(f"{self.nvlinks.get((a, b), 0)} " for a in ends for b in ends)
        return (
            f'<distances2hetero nbobjs="{len(ends)}" kind="25" name="NVLinkBandwidth">\n'
            f'  <indexes length="{len(indexes)}">{indexes}</indexes>\n'
            f'  <u64values length="{len(values)}">{values}</u64values>\n'
            "</distances2hetero>\n"
        )

    def xml(self):
        def located(kind, index, mask, children=(), sets=("", "complete_")):
            masks = {f"{p}{name}": f"0x{mask:08x}" for p in sets for name in ("cpuset", "nodeset")}
            return self.element(kind, children, os_index=index, **masks)

        packages = [
            located("Package", i, 1 << i, [located(k, i, 1 << i) for k in ("NUMANode", "PU")] + io)
            for i, io in enumerate(self.sockets)
        ]
        root = located("Machine", 0, 3, packages + self.flat, ("", "complete_", "allowed_"))
        return (
            '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE topology SYSTEM "hwloc2.dtd">\n'
            f'<topology version="2.0">\n{root}\n{self.matrix() if self.nvlinks else ""}'
            "</topology>\n"
        )


def four_switches(machine, content):
    for socket in (0, 0, 1, 1):
        machine.attach(socket, content)
    return machine


def nvswitch():
    """Eight GPUs on four NVSwitches, each next to a NIC of its own."""
    machine = four_switches(Machine("GPU on NVSwitch", pcie_gigabytes_s=63), [["gpu", "nic"]] * 2)
    machine.attach(0, ["nvswitch"] * 4)
    for gpu in machine.gpus:
        for switch, gigabytes_s in zip(machine.switches, (100, 125, 125, 100)):
            machine.link(gpu, switch, gigabytes_s)
    return machine


def link_as_cube(machine):
    """Two fully linked quads, joined corner to corner. Each GPU has six links of 25 GB/s."""
    for links, pairs in ((1, "01 02 13 45 46 57 26 37"), (2, "03 12 23 47 56 67 04 15")):
        for a, b in pairs.split():
            machine.link(machine.gpus[int(a)], machine.gpus[int(b)], 25 * links)
    return machine


def cube_mesh():
    return link_as_cube(four_switches(Machine("GPU in a hybrid cube mesh"), ["gpu", "gpu", "nic"]))


def simulated_mesh():
    """The cube mesh, at the bus ids of the simulated GPUs."""
    machine = Machine("Simulated GPU")
    machine.attach_flat([("gpu", f"0000:e{i}:00.0") for i in range(8)])
    return link_as_cube(machine)


def simulated_nvswitch():
    """Five GPUs on an NVSwitch, at the bus ids of the simulated GPUs, and a NIC for each."""
    machine = Machine("Simulated GPU")
    machine.attach_flat(
        [("gpu", f"0000:e{i}:00.0") for i in range(5)]
        + [("nic", f"0000:d{i}:00.0") for i in range(5)]
        + [("nvswitch", "0000:c0:00.0")]
    )
    for gpu in machine.gpus:
        machine.link(gpu, machine.switches[0], 450)
    return machine


def pcie(model="GPU on PCIe", device_id=0x1234):
    """Four PCIe switches with two GPUs each. Each socket has one NIC that works."""
    machine = four_switches(Machine(model, device_id), ["gpu", "gpu"])
    for socket, kind in ((0, "nic-down"), (0, "nic"), (1, "nic"), (1, "efa")):
        machine.attach(socket, kind)
    return machine


def bridged():
    """As pcie, with NVLink bridges between GPUs that are not neighbours on the bus."""
    machine = pcie("GPU with an NVLink bridge")
    for a, b in ((0, 2), (1, 3), (4, 7), (5, 6)):
        machine.link(machine.gpus[a], machine.gpus[b], 300)
    return machine


def unrecorded():
    """Eight H100 SXM, as an hwloc without NVML exports them."""
    return pcie("H100", 0x2330)


def two_ports():
    """Eight H100 SXM, each next to two NICs."""
    return four_switches(Machine("H100", 0x2330, 63), [["gpu", "nic", "nic"]] * 2)


def pcie_with_nics():
    """Four PCIe switches with two GPUs and two NICs each."""
    return four_switches(Machine("L40S", 0x26B9), ["gpu", "gpu", "nic", "nic"])


def guest(nics):
    """Eight H100 SXM and some NICs on one bus."""
    machine = Machine("H100", 0x2330)
    kinds = ["gpu"] * 8 + ["nic"] * nics
    machine.attach_flat([(kind, f"0000:00:{4 + i:02x}.0") for i, kind in enumerate(kinds)])
    return machine


def quad():
    """Four GPUs, each linked to every other."""
    machine = four_switches(Machine("GPU in a full mesh"), "gpu")
    for a, b in itertools.combinations(machine.gpus, 2):
        machine.link(a, b, 150)
    return machine


def flat():
    """A virtual machine that shows everything on one bus."""
    machine = Machine("GPU in a virtual machine", pcie_gigabytes_s=0)
    kinds = ["gpu"] * 4 + ["nic"] * 2
    machine.attach_flat([(kind, f"0000:00:{4 + i:02x}.0") for i, kind in enumerate(kinds)])
    return machine


MODELS = {
    "H200": 0x2335,
    "H800": 0x2324,
    "H20": 0x2329,
    "A800": 0x20F3,
    "B300": 0x3182,
    "L40S": 0x26B9,
}

if __name__ == "__main__":
    builds = [nvswitch, cube_mesh, simulated_mesh, simulated_nvswitch, pcie, bridged, unrecorded]
    for build in builds + [two_ports, pcie_with_nics, quad, flat]:
        Path(sys.argv[1], f"{build.__name__}.xml").write_text(build().xml())
    for nics in (3, 8):
        Path(sys.argv[1], f"guest_{nics}_nics.xml").write_text(guest(nics).xml())
    for model, device_id in MODELS.items():
        Path(sys.argv[1], f"{model}.xml").write_text(pcie(model, device_id).xml())
