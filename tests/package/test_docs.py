"""The samples and links of the README and docs/."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import softmax_xent

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(name, kind):
    found = re.findall(r"^```([^\n]*)\n(.*?)^```$", PAGES[name].read_text("utf-8"), re.M | re.S)
    assert {own for own, _ in found} <= {"python", "python signature", "sh", "text"}
    return [code for own, code in found if own == kind]


def pages_with(kind):
    return pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, kind)])


ON_RANKS = "pre-training.md"


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_the_samples_that_need_several_processes_run(ranks):
    ranks.run(_run_on_a_rank, "cpu")


def _run_on_a_rank(device):
    exec(compile("".join(blocks(ON_RANKS, "python")), ON_RANKS, "exec"), {})


@pytest.mark.parametrize("name", [n for n in PAGES if blocks(n, "python") and n != ON_RANKS])
def test_python_samples_run(name):
    namespace = {}
    for code in blocks(name, "python"):
        for mention, package in ("import transformers", "transformers"), ("trl.enable", "trl"):
            if mention in code:
                pytest.importorskip(package)
        exec(compile(code, name, "exec"), namespace)
        softmax_xent.trl.disable()


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pages_with("python signature")
def test_signatures_are_the_codes(name):
    text = "".join(blocks(name, "python signature"))
    assert re.fullmatch(r"(softmax_xent[.\w]+\([^()]*\)\n)+", text)
    for path, arguments in re.findall(r"([.\w]+)\(([^()]*)\)", text):
        actual = parameters(eval(path, {"softmax_xent": softmax_xent}))
        shown = parameters(eval(f"lambda {' '.join(arguments.replace('...', '').split())}: None"))
        assert shown == (actual[: len(shown)] if "..." in arguments else actual), path


def succeeds(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def accepts(module, *arguments):
    """argparse has checked the choices before it comes to --help, which lists the flags."""
    usage = succeeds(sys.executable, "-m", module, *arguments, "--help")
    assert all(flag in usage for flag in arguments if flag.startswith("--"))


@pages_with("sh")
def test_shell_samples(name):
    for line in "".join(blocks(name, "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["make", *arguments]:
                last = shlex.split(succeeds("make", "--dry-run", "-s", *arguments).splitlines()[-1])
                if "benchmarks" in last:
                    accepts(*last[last.index("benchmarks") :])
            case ["python", "-m", *arguments]:
                accepts(*arguments)
            case ["torchrun", *arguments]:
                launcher = "torch.distributed.run", "--local-addr=127.0.0.1"
                succeeds(sys.executable, "-m", *launcher, *arguments)
            case words:
                assert words == ["pip", "install", "."]  # test_installs.py runs this one


@pytest.mark.parametrize("name", PAGES)
def test_the_files_that_a_page_names_exist(name):
    text = PAGES[name].read_text("utf-8")
    for path in re.findall(r"`((?:csrc|tests|softmax_xent|benchmarks)/[\w/.]+)`", text):
        assert (ROOT / path).exists(), path


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
