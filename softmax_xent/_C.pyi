from collections.abc import Callable, Sequence

from torch import Tensor

CUDA_BUILD: str | None
HAS_GEMM: bool
MAX_CLASSES: int
MAX_STRIDED_RANK: int
MAX_OPERANDS: int
MAX_NUMBERS: int
SLICE_RECORD_VALUES: int
CACHED_BYTES: int
GEMM_ALIGNMENT: int
GEMM_GROUP_CLASSES: int

class Reduction:
    NONE: int
    MEAN: int
    SUM: int

class Function:
    CROSS_ENTROPY: int
    LOGSUMEXP: int
    SOFTMAX: int
    LOG_SOFTMAX: int
    SOFTMAX_BACKWARD: int
    LOG_SOFTMAX_BACKWARD: int
    BINARY: int
    HINGE: int
    COUNT: int
    DIVERGENCE: int
    FOCAL: int
    USER: int

class Pass:
    LOSS: int
    LOSS_AND_GRADIENT: int
    LOSS_AND_GUESS: int
    GRADIENT: int
    GRADIENT_UNLESS_GUESSED: int

class Derivative:
    LOGITS: int
    TARGET: int
    WEIGHT_PER_ROW: int

class Source:
    KEPT: int
    RECOMPUTED: int
    EXACT: int

class IdStep:
    CHOOSE_LABELS: int
    GATHER: int
    LOG_PROBS: int
    ENTRIES: int

class Sharing:
    ALL: int
    NEAR: int
    NONE: int

class UserKernels:
    def __init__(self, cubin: bytes, device: int) -> None: ...

class Settings:
    def __init__(
        self,
        *,
        function: int,
        reduction: int = ...,
        dim: int = ...,
        ignore_index: int = ...,
        smoothing: float = ...,
        logit_scale: float = ...,
        softcap: float = ...,
        z_loss: float = ...,
        from_logits: bool = ...,
        keeps_stats: bool = ...,
        gives_log_probs: bool = ...,
        beta: float = ...,
        teacher_logit_scale: float = ...,
        teacher_softcap: float = ...,
        numbers: Sequence[float] = ...,
        ignored_target: float = ...,
        user_kernels: UserKernels | None = ...,
    ) -> None: ...

# The keywords are the fields of `Call` in csrc/binding/call.h.
def run(settings: Settings, which_pass: int, /, **fields: Tensor | float | None) -> None: ...
def connect(handle_of: Callable[[Tensor], object], run_on_copies: Callable[..., None]) -> None: ...
def state_doubles(rows: int) -> int: ...
def runs_gemm(device: int) -> bool: ...
def gemm_scratch_floats(rows: int, classes: int, values: int) -> int: ...
def gemm_partial_values(smoothed: bool, counts_peaks: bool, keeps_stats: bool) -> int: ...
def round_sums(sums: Tensor, scales: Tensor, places: Tensor | None, result: Tensor) -> None: ...
def has_bad_label() -> bool: ...
def raise_bad_label(synchronize: bool) -> None: ...
def instruction_sets() -> list[str]: ...
def force_instruction_set(name: str | None = None) -> None: ...
def force_plan(
    *,
    kernel: str | None = None,
    threads: int | None = None,
    lanes: int | None = None,
    cluster: int | None = None,
    tile_rows: int | None = None,
    max_clusters: int | None = None,
    as_if_large: bool = False,
    holds_pack: bool = False,
    device: tuple[int, int, int, int, bool, int] | None = None,
) -> None: ...
def last_plan() -> str: ...
def last_gemm_plan() -> str: ...
