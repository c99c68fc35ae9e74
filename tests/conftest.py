"""Every test that takes `device` runs under each CPU instruction set and each CUDA plan."""

import contextlib
import weakref

import pytest
import torch
from linear_oracle import CUTS, cut_into, on_own_gemm
from oracle import guesses_made, without_a_guess
from plans import DIVERGENCE_PLANS, PLANS, SOFTMAX_PLANS
from ranks import Ranks

import softmax_xent
from softmax_xent import _C
from softmax_xent._linear import tiling, tokens
from softmax_xent._runtime import guess

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--random-seconds", type=float, default=0, help="for each random linear test")
    parser.addoption("--random-seed", type=int, default=0, help="the first of their seeds")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(NEEDS_GPU)
    items[:] = [item for item in items if not _repeats_torch_gemm(item)]


def _repeats_torch_gemm(item):
    """Only bfloat16 calls can take our own GEMM."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    dtype = parameters.get("dtype", torch.bfloat16)
    may_take_it = dtype in (torch.bfloat16, "bfloat16", "autocast")
    return parameters.get("either_gemm") == "own_gemm" and not may_take_it


def _under_each(plans):
    cpu = [pytest.param(("cpu", name), id=f"cpu_{name}") for name in _C.instruction_sets()]
    names = plans if torch.cuda.is_available() else ["planned"]
    cuda = [pytest.param(("cuda", n), id=f"cuda_{n}", marks=pytest.mark.cuda) for n in names]

    @pytest.fixture(params=cpu + cuda)
    def fixture(request):
        kind, name = request.param
        if kind == "cpu":
            _C.force_instruction_set(name)
        else:
            _C.force_plan(**plans[name])
        with torch.device(kind):
            yield kind

    return fixture


device = _under_each(PLANS)
divergence_device = _under_each(DIVERGENCE_PLANS)
softmax_device = _under_each(SOFTMAX_PLANS)
# A pointwise plan knows only whether to guess, and how many blocks it may have.
pointwise_device = _under_each({n: PLANS[n] for n in ("planned", "as_if_large", "staged_block")})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def planned_device(request):
    """For what is decided before any kernel is chosen, or is too slow to repeat for each."""
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def on(request):
    """Makes tensors on a device, without the default-device mode that the compiler would trace."""
    torch.compiler.reset()
    return lambda values: torch.as_tensor(values).to(request.param)


@pytest.fixture(params=["two_passes", "guessing"])
def either_way(request):
    with without_a_guess() if request.param == "two_passes" else contextlib.nullcontext():
        yield


@pytest.fixture(params=[*CUTS, "uncut"])
def cut(request, monkeypatch):
    """Each way to walk a small linear layer's logits, 16-bit gradients in forward among them."""
    monkeypatch.setattr(tiling, "fewest_classes", lambda dtype: 0)
    with cut_into(*CUTS[request.param]) if request.param in CUTS else contextlib.nullcontext():
        yield request.param


def _skip_without_own_gemm(device):
    if device == "cuda" and not _C.runs_gemm(torch.cuda.current_device()):
        pytest.skip("needs an sm_90 GPU, and a build for it")


@pytest.fixture
def own_gemm(planned_device):
    _skip_without_own_gemm(planned_device)
    with on_own_gemm():
        yield planned_device


@pytest.fixture(params=["torch_gemm", "own_gemm"])
def either_gemm(request, planned_device):
    """Forces bfloat16 calls on each path. It returns whether that is our own GEMM."""
    wanted = request.param == "own_gemm"
    if wanted:
        _skip_without_own_gemm(planned_device)
    with on_own_gemm(wanted):
        yield wanted


@pytest.fixture(scope="module", params=[2, 3], ids="{}_ranks".format)
def ranks(request, tmp_path_factory):
    processes = Ranks(request.param, tmp_path_factory)
    yield processes
    processes.stop()


@pytest.fixture(autouse=True, scope="session")
def _keep_compiled_kernels_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTMAX_XENT_CACHE", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    def reserve_and_note(input, reserve=guess.reserve):
        made = reserve(input)
        guesses_made[:] = [*(each for each in guesses_made if each()), weakref.ref(made)]
        return made

    monkeypatch.setattr(guess, "reserve", reserve_and_note)
    torch.manual_seed(0)
    # This fills every new tensor with NaN, so an element that no kernel wrote cannot pass.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    _C.force_plan()
    _C.force_instruction_set()
    guess._holders.clear()
    guesses_made.clear()
    tokens._histories.clear()
    with contextlib.suppress(IndexError):
        softmax_xent.check_labels()
