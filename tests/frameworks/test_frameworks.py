"""What PyTorch, JAX, CuPy and Numba must do on libcomm. conftest.py lists the jobs."""

import math
import os

import pytest
from jobs import DROP_IN

# Between two runs of one library, the median step differs by a few percent.
TIMING_NOISE = 0.05


def on_jobs(*names):
    return pytest.mark.parametrize("job", names, indirect=True)


def beside_nccl(test):
    cases = [(size, model) for size in ("2", "4", "2x2") for model in ("ddp", "fsdp2")]
    cases += [("mesh", "mesh"), ("mesh-2x4", "mesh")]
    values = [(f"libcomm-{size}", f"nccl-{size}", model) for size, model in cases]
    return pytest.mark.parametrize("job,baseline,model", values, indirect=["job", "baseline"])(test)


HEALTHY = ["libcomm-2", "libcomm-4", "no-mps", "arrays", "libcomm-mesh", "libcomm-mesh-2x4"]
HEALTHY += ["features", "graphs", "jax", "symmetric"]


def reports(job):
    return [job.report(rank) for rank in range(job.nranks)]


def losses(job, model):
    return [report[model]["losses"] for report in reports(job)]


def largest_gap(curves, references):
    """As a fraction of the reference's loss at the same step. NaN counts as infinite."""
    pairs = [
        pair for two in zip(curves, references, strict=True) for pair in zip(*two, strict=False)
    ]
    return max(abs(a - b) / b if math.isfinite(a + b) else math.inf for a, b in pairs)


@on_jobs(*HEALTHY)
def test_every_check_holds_and_the_ranks_exit_cleanly(job, figure):
    checks = {}
    for rank, report in enumerate(reports(job)):
        for name, problems in report.items():
            if name.startswith("check "):
                checks.setdefault(name, []).extend(f"rank {rank}: {text}" for text in problems)
    failures = [f"{name}: {problems[0]}" for name, problems in checks.items() if problems]
    figure(f"{job.name}: {len(checks) - len(failures)} of {len(checks)} checks hold")
    for failure in failures:
        figure("  " + " ".join(failure.split())[:400])
    assert not failures
    assert all(report.get("finished") for report in reports(job))
    assert [process.returncode for process in job.processes] == [0] * len(job.processes)


@on_jobs(*HEALTHY)
def test_nccls_names_resolve_to_the_drop_in(job):
    assert {report["library"] for report in reports(job)} == {str(DROP_IN)}


@on_jobs("graphs")
def test_a_healthy_job_prints_nothing(job):
    assert job.log() == ""


@on_jobs("jax")
def test_jax_prints_nothing_but_its_own_warnings_at_exit(job):
    assert [report["printed"] for report in reports(job)] == [""] * job.nranks
    assert not [word for word in ("libcomm", "nccl") if word in job.log().lower()]


@pytest.mark.parametrize(("job", "baseline"), [("features", "nccl-shrink")], indirect=True)
def test_a_shrink_takes_no_longer_than_with_nccl(job, baseline, figure):
    ours, theirs = (run.report(0)["shrink_ms"] for run in (job, baseline))
    figure(f"shrink_group: {ours:.1f} ms, NCCL {theirs:.1f} ms")
    assert ours <= theirs


@on_jobs("no-mps")
def test_debug_output_shows_libcomm_on_every_rank(job):
    assert all(f", job rank {rank} (" in job.log() for rank in range(job.nranks))


@beside_nccl
def test_training_follows_nccls_loss_curve(job, baseline, model, figure):
    assert baseline.report(0)["library"] == os.path.realpath(baseline.nccl)
    ours, theirs = losses(job, model), losses(baseline, model)
    gap = largest_gap(ours, theirs)
    figure(f"{job.name} {model}: loss {ours[0][0]:.3f} to {ours[0][-1]:.3f}, {gap:.3%} from NCCL's")
    assert ours[0][-1] < 0.8 * ours[0][0]
    assert gap < 0.01


@beside_nccl
def test_a_step_takes_no_longer_than_with_nccl(job, baseline, model, figure):
    ours, theirs = (max(r[model]["step_ms"] for r in reports(run)) for run in (job, baseline))
    figure(f"{job.name} {model}: {ours:.2f} ms a step, NCCL {theirs:.2f} ms")
    assert ours <= theirs * (1 + TIMING_NOISE)


@pytest.mark.parametrize(("job", "baseline"), [("no-mps", "libcomm-2")], indirect=True)
def test_training_is_the_same_without_mps(job, baseline):
    assert largest_gap(losses(job, "ddp"), losses(baseline, "ddp")) < 0.001


# An error is due in 2 s. PyTorch aborts (1 s) before it raises, or, if it does not block, meets
# the error in its next call, after the drop-in has held the stream for 10 s.
@pytest.mark.parametrize(
    ("job", "survivors", "words", "limit_s"),
    [
        ("killed", [0], ["rank 1"], 12),
        ("killed-blocking", [0], ["rank 1"], 3),
        ("mismatch-blocking", [0, 1], ["rank 0", "rank 1", "1000 float32", "996 float32"], 3),
    ],
    indirect=["job"],
    ids=["killed", "killed-blocking", "mismatch-blocking"],
)
def test_a_fault_is_an_exception_with_our_message(job, survivors, words, limit_s, figure):
    for report in map(job.report, survivors):
        message = report["exception"].partition("Last error:")[2].strip().partition("\n")[0]
        delay_s = report["exception_at"] - job.report(1)["fault_at"]
        figure(f"{job.name}: after {delay_s:.2f} s: {message}")
        assert all(word in message for word in words)
        assert not any(count for name, count in report.items() if name.startswith("finite"))
        assert delay_s < limit_s
