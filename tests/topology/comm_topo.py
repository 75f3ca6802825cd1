"""comm-topo's three reports, its errors, and its view of the simulated GPUs."""

import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

BUILD = Path(os.environ.get("BUILD", "build"))
MACHINES = BUILD / "tests/machines"
MESH = MACHINES / "cube_mesh.xml"
SIMULATOR = BUILD / "tests/sim/libcuda.so.1"


def run(*arguments, **environment):
    command = [BUILD / "bin/comm-topo", *arguments]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def report(*arguments, **environment):
    result = run(*arguments, **environment)
    assert (result.returncode, result.stderr) == (0, ""), result
    return result.stdout


def nics_of(plan):
    return {name for gpu in plan["gpus"] for name in gpu["nics"]}


def picture_labels(*arguments):
    return [element.text for element in ElementTree.fromstring(report("--svg", *arguments))]


class Reports(unittest.TestCase):
    def test_all_three_agree_on_every_machine(self):
        for file in MACHINES.glob("*.xml"):
            with self.subTest(file.name):
                plan, text = json.loads(report("--xml", file, "--json")), report("--xml", file)
                labels = picture_labels("--xml", file)
                for gpu in plan["gpus"]:
                    self.assertIn(gpu["bus_id"], text)
                    self.assertIn(gpu["bus_id"], labels)
                for ring in plan["rings"]:
                    self.assertIn(" ".join(map(str, ring)), text)
                rows = [row for rows in plan["predictions"].values() for row in rows]
                reasons = [plan[f"{part}_reason"] for part in ("ring", "tree", "block")]
                for reason in reasons + [choice["reason"] for choice in rows + plan["pairs"]]:
                    self.assertIn(reason, text)

    def test_a_cluster_is_listed_whole(self):
        plan = json.loads(report("--xml", MESH, "--hosts", "512", "--json"))
        self.assertEqual([sorted(ring) for ring in plan["rings"]], [list(range(4096))] * 4)
        self.assertEqual([parents.count(None) for parents in plan["tree_parents"]], [1, 1])

    def test_hosts_are_joined_into_domains(self):
        racks = ("--xml", "tests/topology/rack.xml", "--hosts", "4")
        plan = json.loads(run(*racks, "--json").stdout)  # Every second host has lost NVLinks.
        self.assertEqual(plan["domains"], [[0, 1], [2, 3], [4, 5], [6, 7]])
        text = run(*racks, "--domain-hosts", "4").stdout
        self.assertIn("NVLink domains: 3.", text)
        self.assertIn("0: 4 ranks, on hosts 0 2\n", text)
        self.assertNotIn("domains", run(*racks, "--domain-hosts", "4", COMM_MNNVL="0").stdout)
        self.assertIn("needs GPUs on NVSwitches", run("--xml", MESH, "--domain-hosts", "2").stderr)

    def test_settings_apply(self):
        text = report("--xml", MESH, COMM_TRANSPORT="shm,tcp", COMM_ALGO="tree")
        self.assertIn("NVLink, by shm: COMM_TRANSPORT rules out p2p", text)
        self.assertIn("not used: COMM_TRANSPORT rules out verbs", text)
        self.assertIn("the settings allow no other algorithm", text)

    def test_names_are_escaped(self):
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, 'a "b\\".xml')
            file.write_text(MESH.read_text().replace("GPU in a", "&quot;A&quot; &amp; &lt;B&gt;"))
            plan = json.loads(report("--xml", file, "--json"))
            self.assertEqual(plan["source"], str(file))
            self.assertIn('8 x "A" & <B> hybrid cube mesh', picture_labels("--xml", file))

    def test_this_machine_gets_a_plan(self):
        plan = json.loads(report("--hosts", "3", "--json"))
        self.assertEqual(len(plan["rings"][0]), 3 * max(len(plan["gpus"]), 1))

    def test_the_documented_picture_is_current(self):
        self.assertEqual(Path("docs/topology.svg").read_text(), report("--xml", MESH, "--svg"))

    @unittest.skipUnless(SIMULATOR.exists(), "the simulated GPUs are not built")
    def test_visible_devices_are_matched_by_bus_id(self):
        output = report(
            "--json",
            LD_LIBRARY_PATH=str(SIMULATOR.parent),
            SIM_DEVICES="8",
            SIM_PEER_ACCESS="partial",
            CUDA_VISIBLE_DEVICES="3,6,2",
            COMM_TOPO_FILE=str(MACHINES / "simulated_mesh.xml"),
        )
        pairs = [(p["nvlink_gigabytes_s"], p["transport"]) for p in json.loads(output)["pairs"]]
        self.assertEqual(pairs, [(0, "shm"), (50, "p2p"), (25, "shm")])

    def test_mistakes_are_named(self):
        for arguments, status, words in (
            (["--xml", "absent.xml"], 1, "absent.xml: No such file"),
            (["--xml", "tests"], 1, "tests: Is a directory"),
            (["--xml", MESH, "--hosts", "100000"], 1, "800000 ranks"),
            (["--hosts", "2x"], 2, "--hosts needs a number"),
            (["--hosts", "0"], 2, "--hosts needs a number"),
            (["--json", "--svg"], 2, "only one"),
            (["machine.xml"], 2, "use --xml FILE"),
            (["--colour"], 2, "usage:"),
        ):
            with self.subTest(arguments):
                result = run(*arguments)
                self.assertEqual((result.returncode, result.stdout), (status, ""))
                self.assertIn(words, result.stderr)


class CloudRecipes(unittest.TestCase):
    """The NCCL settings that three vendors publish for their H100 or A100 hosts."""

    def follow(self, machine, recipe):
        """Gives the plan for four hosts, the log, and the variables that got a warning."""
        variables = {f"NCCL_{name}": value for name, value in recipe.items()}
        variables |= {"NCCL_DEBUG": "INFO", "COMM_LIKE_NCCL": "1"}
        result = run("--xml", MACHINES / machine, "--hosts", "4", "--json", **variables)
        self.assertEqual(result.returncode, 0, result.stderr)
        for name in recipe:
            self.assertIn(f"NCCL_{name}=", result.stderr)
        warned = re.findall(r"NCCL_(\w+)=\S+ is not followed", result.stderr)
        return json.loads(result.stdout), result.stderr, warned

    def test_oracle_on_roce_with_two_nics_a_gpu(self):
        chosen = [f"mlx5_{i}" for i in range(16) if i != 2]
        recipe = {"IB_HCA": "=" + ",".join(chosen), "IB_GID_INDEX": "3", "IB_TC": "41"}
        recipe |= {"IB_SL": "0", "IB_TIMEOUT": "22", "IB_QPS_PER_CONNECTION": "1"}
        recipe |= {"IB_SPLIT_DATA_ON_QPS": "0", "CROSS_NIC": "2", "CUMEM_ENABLE": "0"}
        recipe |= {"NET_PLUGIN": "none", "SOCKET_IFNAME": "eth0", "IGNORE_CPU_AFFINITY": "1"}
        plan, log, warned = self.follow("two_ports.xml", recipe)
        self.assertEqual((nics_of(plan), warned), (set(chosen), []))
        for setting in ("IB_GID_INDEX=3", "IB_TRAFFIC_CLASS=41", "OUTAGE_LIMIT=120259ms"):
            self.assertIn(f"stands for COMM_{setting}", log)

    def test_crusoe_on_infiniband(self):
        chosen = [f"mlx5_{i}" for i in range(1, 8)]
        recipe = {"IB_HCA": ",".join(f"{name}:1" for name in chosen), "IB_MERGE_VFS": "0"}
        recipe |= {"IB_QPS_PER_CONNECTION": "2", "IB_SPLIT_DATA_ON_QPS": "0"}
        recipe |= {"IB_AR_THRESHOLD": "0", "IB_PCI_RELAXED_ORDERING": "1"}
        recipe |= {"SOCKET_NTHREADS": "4", "NSOCKS_PERTHREAD": "8"}
        plan, _, warned = self.follow("nvswitch.xml", recipe)
        self.assertEqual((nics_of(plan), warned), (set(chosen), ["IB_QPS_PER_CONNECTION"]))

    def test_google_on_its_plug_in(self):
        recipe = {"ALGO": "Ring", "PROTO": "Simple", "MIN_NCHANNELS": "12", "MAX_NCHANNELS": "12"}
        recipe |= {"CROSS_NIC": "0", "NET_GDR_LEVEL": "PIX", "P2P_PXN_LEVEL": "0"}
        recipe |= {"NVLS_ENABLE": "0", "BUFFSIZE": "4194304", "SOCKET_IFNAME": "eth0"}
        recipe |= {"GPUDIRECTTCPX_CTRL_DEV": "eth0", "P2P_NET_CHUNKSIZE": "524288"}
        plan, log, warned = self.follow("nvswitch.xml", recipe)
        self.assertEqual((plan["blocks"], warned), (12, ["CROSS_NIC"]))
        self.assertEqual({row["algorithm"] for row in plan["predictions"]["all-reduce"]}, {"chain"})
        self.assertIn("GPUDIRECTTCPX_CTRL_DEV=eth0 is not in NCCL's guide", log)


if __name__ == "__main__":
    unittest.main()
