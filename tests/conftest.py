"""Every test that takes `device` runs under each CPU instruction set and each CUDA plan."""

import contextlib

import pytest
import torch
from linear_oracle import CUTS, cut_into
from ranks import Ranks

import softmax_xent
from softmax_xent import _C, _guess
from softmax_xent._linear import lift

# A plan that a problem does not allow falls back to the planner's own.
PLANS = {
    "planned": {},
    "before_hopper": {"before_hopper": True},
    "as_if_large": {"as_if_large": True},
    "staged_part_of_warp": {"kernel": "staged", "lanes": 4, "threads": 32, "cluster": 1},
    "staged_warp": {"kernel": "staged", "lanes": 32, "threads": 64, "cluster": 1},
    "staged_block": {"kernel": "staged", "lanes": 512, "cluster": 1, "max_clusters": 3},
    "staged_pair": {"kernel": "staged", "lanes": 64, "cluster": 2, "as_if_large": True},
    "staged_cluster": {"kernel": "staged", "lanes": 256, "cluster": 8, "max_clusters": 2},
    "streamed_part_of_warp": {"kernel": "streamed", "lanes": 16, "cluster": 1, "max_clusters": 2},
    "streamed_block": {"kernel": "streamed", "lanes": 1024, "cluster": 1},
    "streamed_cluster": {"kernel": "streamed", "lanes": 32, "cluster": 4, "max_clusters": 5},
    "tiled_thread": {"kernel": "tiled", "lanes": 1, "threads": 32, "tile_rows": 64},
    "tiled_lanes": {
        "kernel": "tiled",
        "lanes": 8,
        "threads": 64,
        "tile_rows": 16,
        "max_clusters": 3,
    },
    "held_part_of_warp": {"kernel": "held", "lanes": 8, "threads": 64, "cluster": 1},
    "held_warps": {"kernel": "held", "lanes": 128, "threads": 256, "cluster": 1},
    "held_packs": {"kernel": "held", "lanes": 32, "threads": 64, "cluster": 2},
    "held_cluster": {"kernel": "held", "lanes": 512, "threads": 512, "cluster": 4},
    "strided_lanes": {"kernel": "strided", "lanes": 16, "cluster": 1, "max_clusters": 2},
    "strided_cluster": {"kernel": "strided", "lanes": 32, "threads": 128, "cluster": 4},
}
SOFTMAX_PLANS = {name: plan for name, plan in PLANS.items() if not name.startswith("held")} | {
    "brief_part_of_warp": {"kernel": "brief", "lanes": 8, "threads": 64},
    "brief_warp": {"kernel": "brief", "lanes": 32, "threads": 32},
    "brief_block": {"kernel": "brief", "lanes": 512},
}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(NEEDS_GPU)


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
def either_way(request, monkeypatch):
    if request.param == "two_passes":
        monkeypatch.setattr(_guess, "reserve", lambda input: None)


@pytest.fixture(params=CUTS)
def cut(request, monkeypatch):
    """Each way to walk a small linear layer's logits, early gradients of halves among them."""
    monkeypatch.setattr(lift, "fewest_classes", lambda dtype: 0)
    with cut_into(*CUTS[request.param]):
        yield


@pytest.fixture(scope="module", params=[2, 3], ids="{}_ranks".format)
def ranks(request, tmp_path_factory):
    processes = Ranks(request.param, tmp_path_factory)
    yield processes
    processes.stop()


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.manual_seed(0)
    # This fills every new tensor with NaN, so an element that no kernel wrote cannot pass.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    _C.force_plan()
    _C.force_instruction_set()
    _guess._latest.clear()
    with contextlib.suppress(IndexError):
        softmax_xent.check_labels()
