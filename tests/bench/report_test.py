"""Verdicts and tables from made-up runs, whose right answers are known."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import render
import sections
import targets
from results import BESIDE_MATMUL, KIB, MIB, Case, Figure, Results, Run, comparisons, load


def made_up(name, ranks, case, times, status=0):
    run = Run(name, "a command", "a date", 1.0, status, "a device", ranks)
    for contender, time_us in times.items():
        run.contenders[contender] = {"version": "1", "init_ms": time_us, "gpu_mib": time_us}
        run.contenders[contender]["first_call_ms"] = 1
        run.figures[contender] = {case: Figure(time_us, time_us, 0, "ring")}
    return run


def from_json(name, ranks, *rows):
    """Each row is a contender, a time, and the other keys as a benchmark writes them."""
    run = Run(name, "a command", "a date", 1.0, 0)
    results = [{"contender": who, "time_us": us, "type": "bfloat16"} | row for who, us, row in rows]
    run.take_driver_output({"device": "GPU", "ranks": ranks, "contenders": [], "results": results})
    return run


def results_of(*runs):
    return Results({run.name: run for run in runs})


def judged(work, *runs):
    found = [t for t in targets.evaluate(results_of(*runs)) if t.work.startswith(work)]
    return [(t.verdict(), t.extent()) for t in found if t.samples]


SMALL = Case("allreduce", "float32", "graph", KIB)
LARGE = Case("allreduce", "float32", "eager", 256 * MIB)
EAGER_LAYER = {"collective": "moe layer", "launch": "eager", "size": 999, "tokens": 128}
LAYER = from_json(
    "layer-8",
    8,
    ("libcomm", 1500, EAGER_LAYER),
    ("libcomm,all-to-all", 100, EAGER_LAYER),
    ("nccl", 1200, EAGER_LAYER),
    ("libcomm", 400, EAGER_LAYER | {"launch": "graph"}),
)
STEP = {"collective": "decode step", "launch": "graph", "size": 8192, "batch": 1}
STEP_TIMES = {"libcomm": 1000, "nccl": 1100, "nccl,windows": 1040, "no all-reduce": 900}
DECODE = from_json("decode-4", 4, *((who, us, STEP) for who, us in STEP_TIMES.items()))


class Verdicts(unittest.TestCase):
    def test_a_layer_in_a_graph_meets_nccls_eager_one(self):
        self.assertEqual(judged("Expert layer", LAYER), [("missed 1 of 2", "0.80 to 3.00x")])

    def test_a_decode_step_meets_nccls_best_and_not_the_limit(self):
        self.assertEqual(judged("Decode step", DECODE), [("missed 1 of 1", "1.04x")])

    def test_only_slow_nics_are_judged_with_a_wire_type(self):
        step = {"collective": "FSDP2 step on 4 blocks", "launch": "eager", "size": 2e9, "blocks": 4}
        times = {"libcomm": 100, targets.variant(sections.WIRE_TYPE): 80, "nccl": 104}
        rows = [(who, us, step) for who, us in times.items()]
        runs = from_json("training-2x2", 4, *rows), from_json("slownic-2x2", 4, *rows)
        expected = [("missed 1 of 1", "1.04x"), ("missed 1 of 1", "1.30x")]
        self.assertEqual(judged("FSDP2 step", *runs), expected)

    def test_a_dispatch_meets_nccls_all_to_alls_and_not_our_own(self):
        case = {"launch": "graph", "tokens": 128, "hidden": 7168}
        run = from_json(
            "dispatch-2x4",
            8,
            ("libcomm", 100, case | {"collective": "moe"}),
            ("libcomm", 110, case | {"collective": "two_alltoalls"}),
            ("nccl", 190, case | {"collective": "two_alltoalls"}),
        )
        self.assertEqual(judged("Dispatch", run), [("missed 1 of 1", "1.90x")])

    def test_each_rank_count_has_its_own_bound(self):
        runs = [made_up(f"sweep-{n}", n, SMALL, {"libcomm": 2, "nccl": 6}) for n in (2, 4, 8)]
        expected = [("met", "3.00x"), ("met", "3.00x"), ("missed 1 of 1", "3.00x")]
        self.assertEqual(judged("All-reduce to 32 KiB, graph,", *runs), expected)

    def test_a_count_of_zero_is_no_measurement(self):
        run = Run("sweep-8", "a command", "a date", 1.0, 0)
        rows = [
            SMALL._replace(size=size)._asdict() | {"contender": "libcomm", "busbw": busbw}
            for size, busbw in ((8, 0), (KIB, 0.5))
        ]
        run.take_driver_output({"device": "", "ranks": 8, "contenders": [], "results": rows})
        self.assertEqual(list(run.of("libcomm")), [SMALL])

    def test_windows_meet_the_quickest_peer(self):
        times = {"libcomm,registered": 10, "nccl,registered": 30, "torch,two-shot": 9}
        run = made_up("torch-8", 8, SMALL, times)
        self.assertEqual(judged("All-reduce on windows", run), [("missed 1 of 1", "0.90x")])

    def test_nccl_gets_its_best_protocol_on_one_host(self):
        case = SMALL._replace(size=2 * MIB)
        default = made_up("sweep-2", 2, case, {"libcomm": 10, "nccl": 40})
        tuned = made_up("tuned-2-ll", 2, case, {"libcomm": 10, "nccl,NCCL_PROTO=LL": 19})
        self.assertEqual(judged("All-reduce, 256", default, tuned), [("missed 1 of 1", "1.90x")])

    def test_upper_bounds_are_missed_from_above(self):
        run = made_up("sweep-8", 8, SMALL, {"libcomm": 65, "nccl": 650})
        self.assertEqual(judged("Init", run), [("met", "10.00x"), ("missed 1 of 1", "65.00 MiB")])

    def test_a_failed_run_meets_nothing(self):
        run = made_up("sweep-8", 8, SMALL, {"libcomm": 1, "nccl": 100}, status=1)
        self.assertEqual(judged("", run), [])
        self.assertIn("FAILED sweep-8", targets.summary(results_of(run)))

    def test_nccl_gets_its_best_socket_tuning(self):
        default = made_up("tcp-2-default", 2, LARGE, {"libcomm": 10, "nccl": 40})
        tuned = made_up("tcp-2-2x2", 2, LARGE, {"libcomm": 10, "nccl,tuned": 12})
        self.assertEqual(judged("GPU buffers", default, tuned), [("missed 1 of 1", "1.20x")])

    def test_the_wire_is_judged_by_shape_and_by_nccls_best_protocol(self):
        runs = [
            made_up("wire-2x2-default", 4, LARGE, {"libcomm": 3000, "nccl": 6000}),
            made_up("wire-2x2-simple", 4, LARGE, {"libcomm": 3000, "nccl,simple": 3300}),
            made_up("wire-4x1-default", 4, LARGE, {"libcomm": 3000, "nccl": 3000}),
        ]
        expected = [("missed 1 of 1", "1.10x"), ("met", "1.12x")]
        self.assertEqual(judged("Several hosts, 2x2", *runs), expected)
        self.assertEqual(judged("Several hosts, 4x1", *runs), [("met", "1.00x")])

    def test_the_choice_meets_the_fastest_forced_algorithm(self):
        forced = zip(map(targets.variant, targets.FORCED), (20, 8, 10), strict=True)
        run = made_up("choice-4", 4, SMALL, {"libcomm": 10, **dict(forced)})
        self.assertEqual(judged("The automatic choice", run), [("missed 1 of 1", "1.25x")])


class Page(unittest.TestCase):
    def render(self, part, *files):
        with tempfile.TemporaryDirectory() as folder:
            page, paths = Path(folder, "page"), [Path(folder, str(i)) for i in range(len(files))]
            for results, path in zip(files, paths, strict=True):
                results.save(path)
            page.write_text(f"before\n<!-- {part}: begin -->\nstale\n<!-- {part}: end -->\nafter\n")
            render.rewrite(page, load(paths))
            return page.read_text()

    def test_later_files_win_and_only_the_marked_part_changes(self):
        files = [
            results_of(made_up("blocks8-8", 8, LARGE, {"libcomm": time_us, "nccl": 450}))
            for time_us in (900, 300)
        ]
        text = self.render("other conditions", *files)
        self.assertRegex(text, r"(?s)^before\n<!--.*-->\nafter\n$")
        self.assertNotIn("stale", text)
        self.assertIn("8 blocks a rank | 8 | 256 MiB | ring | 300 | NCCL | 450 | 1.50x |", text)

    def test_a_loss_is_shown_with_the_peer_that_won(self):
        times = {"libcomm": 40, "nccl,NCCL_PROTO=LL128": 20}
        runs = (
            made_up("wire-2x2-ll128", 4, SMALL, times),
            made_up("wire-2x2-default", 4, LARGE, {"libcomm": 1, "nccl": 2}),
        )
        text = self.render("losses", results_of(*runs))
        row = "hosts | 1 of 2 | 1 KiB, float32, graph | 2 x 2 | ring | NCCL, LL128 | 0.50x |"
        self.assertIn(row, text)

    def test_a_loss_in_real_work_is_listed(self):
        text = self.render("losses", results_of(LAYER, DECODE))
        self.assertIn("| Expert layer | 1 of 2 | 128 tokens, bfloat16, eager | 8 |", text)
        self.assertIn("in 1 of 3 timed cases, and at worst 1.25 times as long", text)

    def test_the_headline_has_real_work_and_a_small_all_reduce(self):
        sweep = made_up("sweep-8", 8, SMALL, {"libcomm": 4, "nccl": 20})
        text = self.render("headline", results_of(LAYER, DECODE, sweep))
        for row in (
            "| Expert layer | 128 tokens | 8 | 1.50 ms | NCCL | 1.20 ms | 0.80x |",
            "| Expert layer, in a graph | 128 tokens | 8 | 400 us | NCCL, eager | 1.20 ms | 3.00x |",
            "| batch 1 | 4 | 1.00 ms | NCCL, windows | 1.04 ms | 1.04x |",
            "| All-reduce, in a graph | 1 KiB | 8 | 4.0 us | NCCL | 20.0 us | 5.00x |",
            "took 5 ms and 4 MiB of GPU memory a rank, where NCCL took 21 ms and 20 MiB",
        ):
            self.assertIn(row, text)

    def test_a_part_names_its_release_and_the_runs_that_it_lacks(self):
        times = {"libcomm": 4, "nccl": 20}
        failed = made_up("decode-4", 4, SMALL, times, status=1)
        text = self.render("real work", results_of(made_up("sweep-8", 8, SMALL, times), failed))
        self.assertIn("with libcomm 1 and NCCL 1. These runs are missing: layer-8, decode-4,", text)
        self.assertNotIn("sweep-8", text)

    def test_the_manual_has_a_place_for_every_part(self):
        text = "".join(page.read_text() for page in render.PAGES)
        for part in render.PARTS:
            self.assertRegex(text, f"(?s)<!-- {part}: begin -->.*<!-- {part}: end -->")

    def test_a_row_of_the_torch_driver_has_the_algorithm_of_the_same_call(self):
        case = LARGE._replace(collective=BESIDE_MATMUL)
        pair = made_up("torch-2", 2, case, {"libcomm": 1, "nccl": 2})
        pair.figures["libcomm"][case] = Figure(1, 1, 0)
        alone = made_up("sweep-2", 2, LARGE, {"libcomm": 1})
        for runs, algorithm in (([pair, alone], "ring"), ([pair], "")):
            text = self.render("other conditions", results_of(*runs))
            self.assertIn(f"product | 2 | 256 MiB | {algorithm} | 1.0 |", text)

    def test_a_part_without_runs_stays(self):
        self.assertIn("stale", self.render("reproducible", results_of()))


class RealOutput(unittest.TestCase):
    def test_every_python_program_that_is_launched_exists(self):
        for launch in sections.launches_of(sections.SECTIONS):
            if launch.uses_torch:
                self.assertTrue((render.ROOT / "bench" / launch.program).is_file(), launch.name)

    def test_the_benchmarks_of_the_new_operations_give_comparable_results(self):
        """The drop-in stands for NCCL. Only the names are judged, and not the times."""
        build = Path(os.environ.get("BUILD", "build"))
        flags = ["-g", "2", "--memory", "host", "--tokens", "2", "--hidden", "128", "-n", "1"]
        flags += ["--compare", "nccl", "--nccl", build / "lib/compat/libnccl.so.2"]
        for program, label, peer in (
            ("moe_perf", "2 tokens", "nccl,two all-to-alls"),
            ("allreduce_norm_perf", "2 tokens of 128", "nccl,all-reduce alone"),
        ):
            with tempfile.NamedTemporaryFile("r") as output:
                command = [build / "bench" / program, *flags, "--json", output.name]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                run = Run("any-2", "a command", "a date", 1.0, 0)
                run.take_driver_output(json.load(output))
            self.assertEqual([(p.case.label, p.peer) for p in comparisons([run])], [(label, peer)])


if __name__ == "__main__":
    unittest.main()
