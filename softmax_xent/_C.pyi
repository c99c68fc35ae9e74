from collections.abc import Callable, Sequence
from typing import TypedDict

from torch import Tensor
from typing_extensions import Required, Unpack

CUDA_BUILD: str | None
HAS_GEMM: bool
MAX_CLASSES: int
MAX_STRIDED_RANK: int
MAX_OPERANDS: int
MAX_NUMBERS: int
SLICE_RECORD_VALUES: int
CACHED_BYTES: int
SCALE_PARTS: int
GEMM_ALIGNMENT: int
GEMM_GROUP_CLASSES: int
TAIL_PITCH_MULTIPLE: int
EXACT_SLOTS: int
SPARSE_CHUNK: int
SEGMENT_CLASSES: int
LARGEST_K: int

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

class IdSoftmaxStep:
    LOG_PROBS: int
    GRADIENT: int
    REST_FOR_GRADIENT: int

class UserKernels:
    def __init__(self, cubin: bytes, device: int) -> None: ...

class Settings:
    @property
    def softcap(self) -> float: ...
    @property
    def smoothing(self) -> float: ...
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

# The kernel functions. csrc/binding/calls.h has a struct for the arguments of each.

class _Loss(TypedDict, total=False):
    settings: Required[Settings]
    input: Required[Tensor]
    target: Required[Tensor]
    weight: Tensor | None
    upstream: Tensor | None
    state: Tensor | None
    sample_weight: Tensor | None
    temperature: Tensor | None
    mask: Tensor | None
    bare_loss: Tensor | None
    logsumexp: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    logsumexp_upstream: Tensor | None
    entropy_upstream: Tensor | None
    row_scales: Tensor | None
    signed_masses: Tensor | None
    entry_classes: Tensor | None
    entry_values: Tensor | None
    largest_entry: Tensor | None
    slice_records: Tensor | None
    other_slice_records: Tensor | None
    first_class: int
    all_classes: int

class _LossOnLayer(_Loss, total=False):
    classes: Required[int]
    linear_weight: Required[Tensor]
    linear_bias: Tensor | None
    left_out: Tensor | None
    left_out_starts: Tensor | None

class _Tail(TypedDict):
    classes: int
    tile: Tensor
    exponents: Tensor
    tail_rows: Tensor

class _TailProduct(_Tail):
    sums: Tensor
    adds: bool
    left: Tensor | None
    right: Tensor | None
    scratch: Tensor

def loss_on_logits(
    *,
    which_pass: int,
    derivative: int = ...,
    accumulate: bool = ...,
    normalizer: Tensor | None = ...,
    loss: Tensor | None = ...,
    output: Tensor | None = ...,
    **rows: Unpack[_Loss],
) -> None: ...
def softmax(
    *,
    settings: Settings,
    input: Tensor,
    upstream: Tensor | None = ...,
    loss: Tensor | None = ...,
    output: Tensor | None = ...,
) -> None: ...
def pointwise(
    *,
    settings: Settings,
    which_pass: int,
    input: Tensor,
    target: Tensor,
    state: Tensor,
    third: Tensor | None = ...,
    fourth: Tensor | None = ...,
    weight: Tensor | None = ...,
    normalizer: Tensor | None = ...,
    upstream: Tensor | None = ...,
    loss: Tensor | None = ...,
    output: Tensor | None = ...,
    second_output: Tensor | None = ...,
    third_output: Tensor | None = ...,
    fourth_output: Tensor | None = ...,
) -> None: ...
def ids(
    *,
    step: int,
    ids: Tensor,
    ids_are_sorted: bool = ...,
    id_logits: Tensor | None = ...,
    id_values: Tensor | None = ...,
    **rows: Unpack[_Loss],
) -> None: ...
def id_softmax(
    *,
    step: int,
    targets: int = ...,
    ids: Tensor | None = ...,
    order: Tensor | None = ...,
    id_logits: Tensor | None = ...,
    values: Tensor | None = ...,
    output: Tensor | None = ...,
    rest_upstream: Tensor | None = ...,
    rest_entropy_upstream: Tensor | None = ...,
    temperature_gradient: Tensor | None = ...,
    records_for_gradient: Tensor | None = ...,
    **rows: Unpack[_Loss],
) -> None: ...
def sum_segments(
    *,
    partials: Tensor,
    has_partials: bool = ...,
    left_out: Tensor | None = ...,
    top_indices: Tensor | None = ...,
    top_logits: Tensor | None = ...,
    **rows: Unpack[_Loss],
) -> None: ...
def gemm_logits(
    *, tile: Tensor, partials: Tensor, scratch: Tensor, **rows: Unpack[_LossOnLayer]
) -> None: ...
def gemm_forward(
    *, tile: Tensor | None, shifts: Tensor | None, scratch: Tensor, **rows: Unpack[_LossOnLayer]
) -> None: ...
def gemm_backward(
    *,
    source: int,
    tile: Tensor,
    shifts: Tensor,
    scratch: Tensor,
    row_offsets: Tensor | None,
    **rows: Unpack[_LossOnLayer],
) -> None: ...
def tail_forward(
    *, tile: Tensor, exponents: Tensor, scratch: Tensor, **rows: Unpack[_LossOnLayer]
) -> None: ...
def tail_backward(
    *,
    source: int,
    tile: Tensor,
    exponents: Tensor,
    scratch: Tensor,
    row_offsets: Tensor | None,
    tail_rows: Tensor,
    exact_indices: Tensor,
    exact_values: Tensor,
    **rows: Unpack[_LossOnLayer],
) -> None: ...
def convert_weight(*, linear_weight: Tensor, converted: Tensor) -> None: ...
def tail_times_weight(*, converted: Tensor, **product: Unpack[_TailProduct]) -> None: ...
def tail_times_input(
    *, input: Tensor, row_scales: Tensor, **product: Unpack[_TailProduct]
) -> None: ...
def sum_tail(*, row_scales: Tensor, sums: Tensor, **tail: Unpack[_Tail]) -> None: ...
def sparse_logits(
    *,
    indices: Tensor,
    values: Tensor,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
) -> None: ...
def sparse_times_weight(
    *, indices: Tensor, values: Tensor, linear_weight: Tensor, like: Tensor, sums: Tensor
) -> None: ...
def sparse_times_input(
    *,
    indices: Tensor,
    order: Tensor,
    values: Tensor,
    input: Tensor,
    row_scales: Tensor | None,
    sums: Tensor,
    chunk_sums: Tensor,
) -> None: ...
def narrow_gradient(*, classes: int, output: Tensor, **rows: Unpack[_Loss]) -> None: ...
def scale_input(
    *,
    input: Tensor | None,
    row_scales: Tensor,
    result: Tensor,
    sizes: Tensor | None = ...,
    last_divisor: Tensor | None = ...,
    divisors: Tensor | None = ...,
) -> None: ...
def round_sums(*, sums: Tensor, scales: Tensor, places: Tensor | None, result: Tensor) -> None: ...
def connect(
    handle_of: Callable[[Tensor], object],
    has_storage: Callable[[Tensor], bool],
    plain_types: Sequence[type],
    run_on_copies: Callable[..., None],
) -> None: ...
def have_storage(*tensors: Tensor | None) -> bool: ...
def state_doubles(rows: int) -> int: ...
def runs_gemm(device: int) -> bool: ...
def gemm_scratch_floats(rows: int, classes: int, values: int) -> int: ...
def gemm_partial_values(smoothed: bool, counts_peaks: bool, keeps_stats: bool) -> int: ...
def segment_values(keeps_stats: bool) -> int: ...
def tail_exponents(rows: int, classes: int) -> int: ...
def converted_weight_bytes(classes: int, hidden: int) -> int: ...
def input_product_bytes(rows: int, classes: int, hidden: int) -> int: ...
def weight_product_bytes(rows: int, classes: int, hidden: int) -> int: ...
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
