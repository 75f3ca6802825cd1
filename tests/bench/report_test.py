"""Verdicts and tables from made-up runs, whose right answers are known."""

import tempfile
import unittest
from pathlib import Path

import render
import targets
from results import BESIDE_MATMUL, KIB, MIB, Case, Figure, Results, Run, load


def made_up(name, ranks, case, times, status=0):
    run = Run(name, "a command", "a date", 1.0, status, "a device", ranks)
    for contender, time_us in times.items():
        run.contenders[contender] = {"version": "1", "init_ms": time_us, "gpu_mib": time_us}
        run.figures[contender] = {case: Figure(time_us, time_us, 1.0, 0, None, "ring")}
    return run


def results_of(*runs):
    return Results({run.name: run for run in runs})


def judged(work, *runs):
    found = [t for t in targets.evaluate(results_of(*runs)) if t.work.startswith(work)]
    return [(t.verdict(), t.extent()) for t in found if t.samples]


SMALL = Case("allreduce", "float32", "graph", KIB)
LARGE = Case("allreduce", "float32", "eager", 256 * MIB)


class Verdicts(unittest.TestCase):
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

    def test_registered_buffers_meet_the_quickest_peer(self):
        times = {"libcomm,registered": 10, "nccl,registered": 30, "torch,two-shot": 9}
        run = made_up("torch-8", 8, SMALL, times)
        self.assertEqual(judged("All-reduce, registered", run), [("missed 1 of 1", "0.90x")])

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
        self.assertEqual(judged("Model wire, 2x2", *runs), expected)
        self.assertEqual(judged("Model wire, 4x1", *runs), [("met", "1.00x")])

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
        self.assertIn("several hosts | 1 of 2 | 2 x 2 | 1 KiB | ring | NCCL, LL128 | 0.50x |", text)

    def test_a_row_of_the_torch_driver_has_the_algorithm_of_the_same_call(self):
        case = LARGE._replace(collective=BESIDE_MATMUL)
        pair = made_up("torch-2", 2, case, {"libcomm": 1, "nccl": 2})
        pair.figures["libcomm"][case] = Figure(1, 1, 1.0, 0)
        alone = made_up("sweep-2", 2, LARGE, {"libcomm": 1})
        for runs, algorithm in (([pair, alone], "ring"), ([pair], "not recorded")):
            text = self.render("other conditions", results_of(*runs))
            self.assertIn(f"product | 2 | 256 MiB | {algorithm} | 1.0 |", text)

    def test_a_part_without_runs_stays(self):
        self.assertIn("stale", self.render("reproducible", results_of()))


if __name__ == "__main__":
    unittest.main()
