"""The GPU plans that tests force, so that small inputs reach every kernel."""

KIB, MIB = 2**10, 2**20
# Multiprocessors, shared bytes for each and for a block, the largest cluster, whether launches
# overlap, and the bytes of an L2 that takes bulk prefetches. tests/cpp/plan_test.cpp plans for the
# same GPUs.
GPUS = {
    "t4": (40, 64 * KIB, 64 * KIB, 1, False, 0),
    "a100": (108, 164 * KIB, 163 * KIB, 1, False, 0),
    "rtx_4090": (128, 100 * KIB, 99 * KIB, 1, False, 0),
    "rtx_5090": (170, 100 * KIB, 99 * KIB, 8, True, 96 * MIB),
    "small_blackwell": (20, 100 * KIB, 99 * KIB, 4, True, 24 * MIB),
    "h100_slice": (16, 228 * KIB, 227 * KIB, 7, True, 5 * MIB),
}
# A plan that a problem does not allow falls back to the planner's own.
PLANS = {
    "planned": {},
    "before_hopper": {"device": GPUS["a100"]},
    "as_if_large": {"as_if_large": True},
    "staged_part_of_warp": {"kernel": "staged", "lanes": 4, "threads": 32, "cluster": 1},
    "staged_warp": {"kernel": "staged", "lanes": 32, "threads": 64, "cluster": 1},
    "staged_block": {"kernel": "staged", "lanes": 512, "cluster": 1, "max_clusters": 3},
    "staged_pair": {"kernel": "staged", "lanes": 64, "cluster": 2, "as_if_large": True},
    "staged_cluster": {"kernel": "staged", "lanes": 256, "cluster": 8, "max_clusters": 2},
    "staged_prefetching": {
        "kernel": "staged",
        "lanes": 64,
        "cluster": 2,
        "device": (132, 228 * KIB, 227 * KIB, 8, True, 160 * KIB),  # a few small rows ahead
    },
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
    "register_loss_part_of_warp": {
        "kernel": "register_loss",
        "lanes": 8,
        "threads": 64,
        "cluster": 1,
    },
    "register_loss_warps": {"kernel": "register_loss", "lanes": 128, "threads": 256, "cluster": 1},
    "register_loss_packs": {"kernel": "register_loss", "lanes": 32, "threads": 64, "cluster": 2},
    "register_loss_cluster": {
        "kernel": "register_loss",
        "lanes": 512,
        "threads": 512,
        "cluster": 4,
    },
    "strided_lanes": {"kernel": "strided", "lanes": 16, "cluster": 1, "max_clusters": 2},
    "strided_cluster": {"kernel": "strided", "lanes": 32, "threads": 128, "cluster": 4},
}
# A divergence may also take a cluster of twice the portable size.
DIVERGENCE_PLANS = {
    name: plan
    for name, plan in PLANS.items()
    if not name.startswith(("register_loss", "tiled", "staged_prefetching"))
} | {
    "staged_large_cluster": {"kernel": "staged", "lanes": 64, "cluster": 16, "max_clusters": 2},
    "staged_held_pack": {"kernel": "staged", "lanes": 64, "cluster": 2, "holds_pack": True},
}
SOFTMAX_PLANS = {
    name: plan for name, plan in PLANS.items() if not name.startswith("register_loss")
} | {
    "register_softmax_part_of_warp": {"kernel": "register_softmax", "lanes": 8, "threads": 64},
    "register_softmax_warp": {"kernel": "register_softmax", "lanes": 32, "threads": 32},
    "register_softmax_block": {"kernel": "register_softmax", "lanes": 512},
}
