"""python -m softmax_xent, the benchmark, the GPT example, and a build without CUDA."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import softmax_xent
from benchmarks import (
    cases,
    family,
    linear,
    linear_contenders,
    measure,
    post_training,
    report,
    sweep,
    top_k,
)
from softmax_xent import _C, _self_check
from softmax_xent._runtime import kernels


def run_module(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def with_wrong_gradient(right):
    """The result stays right, and the gradient is off by a thousandth."""

    def wrong(input, *arguments, **options):
        return right(input + (input - input.detach()) / 1000, *arguments, **options)

    return wrong


@pytest.fixture
def wrong_gradient(monkeypatch):
    wrong = with_wrong_gradient(softmax_xent.cross_entropy)
    monkeypatch.setattr(softmax_xent, "cross_entropy", wrong)


def test_the_import_leaves_out_torchs_compiler():
    """That would add seconds to the start of every program."""
    code = "import sys, softmax_xent; sys.exit('torch._dynamo' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
    )


def test_self_check_passes():
    result = run_module("softmax_xent")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("agree with the reference") == 1 + torch.cuda.device_count()
    assert _C.instruction_sets()[-1] in result.stdout
    assert "the linear form takes torch's GEMM" in result.stdout
    own = sum(map(_C.runs_gemm, range(torch.cuda.device_count())))
    assert result.stdout.count("takes our own GEMM in bfloat16: gemm tile=") == own
    assert result.stdout.count("fp8_backward runs here") == own
    assert "fp8_backward does not run here" in result.stdout


@pytest.mark.usefixtures("wrong_gradient")
def test_self_check_can_fail(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["softmax_xent"])
    assert _self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out


def test_benchmark_writes_a_table_json_and_a_chart(tmp_path):
    options = ["--suites", "cpu", "--cases", "mnist", "--peers", "torch", "--out"]
    result = run_module("benchmarks", *options, tmp_path)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads((tmp_path / "results.json").read_text())["cpu"]["results"]
    assert row["ms"].keys() == {"softmax_xent", "torch"}
    assert "| mnist |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("wrong_gradient")
def test_benchmark_refuses_to_time_a_wrong_result():
    suite = cases.SUITES["cpu"]
    with pytest.raises(AssertionError, match="not timed"):
        measure.measure(suite, suite.cases[-1], ["softmax_xent"])


def test_linear_benchmark_times_only_a_right_result(monkeypatch):
    suite, case = (
        cases.SUITES["cpu-linear"],
        cases.LinearCase("tiny", 20, 8, 50, torch.float32, 0.5, limits_mib=(256,)),
    )
    names = ["softmax_xent", "torch", "F.linear_cross_entropy"]
    result = linear.measure(suite, case, names)
    assert result.ms.keys() == {
        "softmax_xent, 256 MiB",
        *names & linear_contenders.installed().keys(),
    }
    assert "| GEMMs |" in report.table([result])
    right = softmax_xent.linear_cross_entropy
    monkeypatch.setattr(softmax_xent, "linear_cross_entropy", partial(right, logit_scale=1.001))
    with pytest.raises(AssertionError, match="not timed"):
        linear.measure(suite, case, names)


@pytest.mark.parametrize("suite", ["post-training", "linear-options", "linear-distillation"])
def test_linear_benchmark_checks_every_objective_and_option(suite):
    for case in cases.SUITES[suite].cases:
        case = replace(case, tokens=20, hidden=8, classes=50, dtype=torch.float32)
        case = replace(case, teacher_hidden=min(case.teacher_hidden, 12))
        linear.verify(case, linear.make_inputs(case, "cpu"))


@pytest.mark.parametrize("case", cases.SUITES["linear-variants"].cases, ids=lambda case: case.name)
def test_linear_benchmark_checks_each_variant_in_its_own_dtype(monkeypatch, case):
    case = replace(case, tokens=200, hidden=32, classes=500, outliers=case.outliers[:1])
    case = replace(case, loss_scale=min(case.loss_scale, 128))
    inputs = linear.make_inputs(case, "cpu")
    linear.verify(case, inputs)
    right = softmax_xent.linear_cross_entropy
    monkeypatch.setattr(softmax_xent, "linear_cross_entropy", partial(right, logit_scale=1.05))
    with pytest.raises(AssertionError, match="not timed"):
        linear.verify(case, inputs)


@pytest.mark.parametrize("index", [1, 3, 5, -4, -3, -2, -1])
def test_family_benchmark_times_only_a_right_result(monkeypatch, index):
    suite = cases.SUITES["cpu-family"]
    case = replace(suite.cases[index], shape=(8, 300), dtype=torch.float32)
    assert family.measure(suite, case, ["Liger"]).ms == {}
    right = family._function("softmax_xent", case)
    monkeypatch.setitem(family._OURS, case.function, with_wrong_gradient(right))
    with pytest.raises(AssertionError, match="not timed"):
        family.measure(suite, case, [])


@pytest.mark.parametrize("case", cases.SUITES["top-k"].cases, ids=lambda case: case.name)
def test_top_k_benchmark_times_only_a_right_result(monkeypatch, case):
    suite, case = (
        cases.SUITES["cpu-top-k"],
        replace(case, rows=8, classes=300, hidden=case.hidden // 96),
    )
    name = "linear_top_log_probs" if case.hidden else "top_log_probs"
    assert top_k.measure(suite, case, ["CCE"]).ms == {}
    monkeypatch.setattr(softmax_xent, name, partial(getattr(softmax_xent, name), num_classes=150))
    with pytest.raises(AssertionError, match="not timed"):
        top_k.measure(suite, case, [])


@pytest.mark.parametrize(
    ("name", "function"),
    [("cpu-log-probs", "log_probs"), ("cpu-distillation", "distillation_loss")],
)
def test_post_training_benchmark_times_only_a_right_result(monkeypatch, name, function):
    suite = cases.SUITES[name]
    small = [replace(case, shape=(8, 300)) for case in suite.cases[-3:]]
    assert all(post_training.measure(suite, case, ["CCE"]).ms == {} for case in small)
    monkeypatch.setattr(
        softmax_xent, function, with_wrong_gradient(getattr(softmax_xent, function))
    )
    for case in small:
        with pytest.raises(AssertionError, match="not timed"):
            post_training.measure(suite, case, [])


def test_benchmark_checks_the_options_that_torch_lacks():
    for case in cases.SUITES["extras"].cases:
        case = replace(case, shape=(8, 300))
        measure.verify(case, case.make_inputs("cpu"))


def test_gpt_example_learns_a_file_alike_in_every_way(tmp_path):
    (tmp_path / "text").write_text("the same few words, again and again. " * 20)
    sizes = ["--steps", 5, "--batch", 2, "--context", 8, "--layers", 1]
    result = run_module("examples.gpt", "--device", "cpu", "--text", tmp_path / "text", *sizes)
    assert result.returncode == 0, result.stderr
    rows = {line[:16].strip(): line[16:].split() for line in result.stdout.splitlines()}
    assert float(rows["7"][2]) < float(rows["0"][2])
    assert len(rows["tokens a second"]) == len(rows["peak MiB"]) == 3
    assert "at most 0.00% apart" in result.stdout


def test_distillation_example_learns_alike_in_both_ways(tmp_path):
    (tmp_path / "text").write_text("the same few words, again and again. " * 20)
    sizes = ["--steps", 5, "--batch", 2, "--context", 8, "--layers", 2]
    result = run_module("examples.distill", "--device", "cpu", "--text", tmp_path / "text", *sizes)
    assert result.returncode == 0, result.stderr
    rows = {line[:16].strip(): line[16:].split() for line in result.stdout.splitlines()}
    assert float(rows["final loss"][1]) < float(rows["first loss"][1])
    assert len(rows["ms a step"]) == len(rows["peak MiB"]) == 2


@pytest.mark.cuda
def test_sweep_measures_every_shape(monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "ELEMENTS", 2**12)
    monkeypatch.setattr(sweep, "MOST_CLASSES", 2**4)
    monkeypatch.setattr(sweep, "CLASSES_OF_ROW_SWEEPS", (1000,))
    arguments = ["--dtypes", "float32", "--peers", "torch", "--jobs", "2", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["sweep", *arguments])
    sweep.main()
    results = json.loads((tmp_path / "sweep.json").read_text())["float32"]
    assert results["classes"].keys() >= {"2", "3", "4", "7", "8", "13", "16"}
    assert results["rows of 1000 classes"].keys() == {"1", "4", "16"}
    assert results["classes"]["7"]["ms"].keys() == {"softmax_xent", "torch"}


def test_sweep_chart_takes_a_peer_that_failed(tmp_path):
    points = {
        2: measure.Result("2", "8×2", 1.0, {"softmax_xent": 1.1, "torch": 4.0}),
        4: measure.Result("4", "4×4", 1.0, {"softmax_xent": 1.2}, failures={"torch": "Error"}),
    }
    report.sweep_chart({"float32": {"classes": points, "rows": points}}, "", tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_build_without_cuda_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(_C, "CUDA_BUILD", None)
    message = r"without its CUDA kernels.*nvcc.*pip install"
    with pytest.raises(RuntimeError, match=message):
        kernels.before_cuda_call(takes_labels=False)
    if torch.cuda.is_available():
        with pytest.raises(RuntimeError, match=message):
            softmax_xent.cross_entropy(torch.zeros(3).cuda(), torch.tensor(0).cuda())
