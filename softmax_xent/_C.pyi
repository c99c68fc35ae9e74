CUDA_BUILD: str | None
MAX_CLASSES: int
ROWS_OF_LARGEST_STATE: int
MAX_STRIDED_RANK: int
STATE_DOUBLES: int
CARRY_VALUES: int
CACHED_BYTES: int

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
    before_hopper: bool = False,
    as_if_large: bool = False,
) -> None: ...
def last_plan() -> str: ...
