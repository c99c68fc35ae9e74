"""DTensor arguments: each rank computes on its own part, by rows or by a slice of the classes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.nn import functional

from softmax_xent._cross_entropy import kernels
from softmax_xent._cross_entropy.linear_checks import Operands
from softmax_xent._cross_entropy.linear_op import linear_op
from softmax_xent._cross_entropy.op import cross_entropy_op
from softmax_xent._cross_entropy.options import Options
from softmax_xent._linear.layer import Settings, logits_like
from softmax_xent._parallel.agreement import Call, check_on_all_ranks, check_on_mesh
from softmax_xent._parallel.bad_labels import warning_of_bad_labels
from softmax_xent._parallel.op import (
    describe_linear_call,
    for_shard,
    sharded_cross_entropy_op,
    sharded_linear_op,
)
from softmax_xent._runtime import torch_private
from softmax_xent._runtime.op import Op, Tensors
from softmax_xent._runtime.padding import unpadded
from softmax_xent._runtime.rows import MEAN, NONE, accumulator, row_shape
from softmax_xent._runtime.shard import Shard

# torch's NCCL backend refuses these.
_NOT_IN_COLLECTIVES = torch.int16, torch.uint16, torch.uint32, torch.uint64


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce whose backward is the identity, since all ranks have the same upstream."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
        total = value.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


def _sendable(tensor: Tensor) -> Any:
    return tensor.long() if tensor.dtype in _NOT_IN_COLLECTIVES else tensor


def whole(tensor: Tensor | None) -> Any:
    if not isinstance(tensor, DTensor):
        return tensor
    return _sendable(tensor).full_tensor().to(tensor.dtype)


def _with_whole_labels(target: Tensor) -> Any:
    return target if target.is_floating_point() else whole(target)


def split_axes(tensor: Tensor, mesh: Any) -> list[int | None]:
    """Returns, for each axis of the mesh, the tensor's axis that it splits by a plain `Shard`."""
    placements = tensor.placements if isinstance(tensor, DTensor) else [Replicate()] * mesh.ndim
    return [p.dim % tensor.dim() if type(p) is dtensor.Shard else None for p in placements]


class Layout:
    """Which axis of the logits each axis of the mesh splits."""

    def __init__(
        self, mesh: Any, splits: list[int | None], logits: Tensor, options: Options
    ) -> None:
        """`logits` may be padded beyond `options.num_classes`."""
        dim = options.dim
        # Only one mesh axis may split the classes. Any other that does is gathered first.
        of_classes = splits.index(dim) if dim in splits else None
        self._splits = [None if s == dim and at != of_classes else s for at, s in enumerate(splits)]
        self._mesh, self._of_classes, self._options = mesh, of_classes, options
        padded = torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)
        self._logits, self._held = unpadded(padded, dim, options.num_classes), logits.shape[dim]
        self._own_classes: int | None = None  # set by `shard`, if the classes are split
        self.row_axes = [axis for axis in range(logits.dim()) if axis != dim]
        self.row_shape = row_shape(logits.shape, dim)
        self._groups = [
            mesh.get_group(at) for at, s in enumerate(self._splits) if s in self.row_axes
        ]

    def local(self, tensor: Tensor | None, axes: Sequence[int | None]) -> Any:
        """Returns this rank's part of a tensor whose axes correspond to `axes` of the logits."""
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self._mesh, self._placements([]), run_check=False)
        elif tensor.device_mesh != self._mesh:
            raise ValueError(f"a DTensor is on {tensor.device_mesh}, and another on {self._mesh}")
        placements = self._placements(axes)
        # Ranks that hold other rows each get a partial gradient. Ranks that hold other classes do
        # not, since the loss has already summed over them.
        of_grad = [
            Partial() if placement == Replicate() and split in self.row_axes else placement
            for placement, split in zip(placements, self._splits, strict=True)
        ]
        if list(tensor.placements) != placements:
            tensor = _sendable(tensor).redistribute(placements=placements).to(tensor.dtype)
        return tensor.to_local(grad_placements=of_grad)

    def results(
        self,
        run: Callable[
            [Tensor, Tensor | None, Tensor | None, Tensor | None, Options], Sequence[Tensor]
        ],
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | None,
        sample_weight: Tensor | None,
    ) -> Sequence[Tensor]:
        """Calls `run` with this rank's parts of the four tensors and the options, and returns its
        results as DTensors. Labels in `target` must be whole."""
        options, soft = self._options, target.is_floating_point()
        wide = options._replace(
            loss_dtype=torch.promote_types(options.loss_dtype, accumulator(self._logits.dtype))
        )
        own_weight, own_sample_weight = (
            self.local(weight, [None]),
            self.local(sample_weight, self.row_axes),
        )

        def on_all_ranks(target: Tensor) -> Sequence[Tensor]:
            divisor = whole(normalizer)
            if self._groups:  # on a GPU, this is also how every rank learns of a bad label
                plain = options._replace(smoothing=0.0)
                factor = kernels.count_labels(self._logits, target, own_weight, None, plain)[0]
                divisor = 1 / factor if divisor is None and options.reduction == MEAN else divisor
            part = self._probabilities(target) if soft else self.local(target, self.row_axes)
            loss, *stats = run(part, own_weight, divisor, own_sample_weight, wide)
            loss = loss if options.reduction == NONE else self.sum_over_rows(loss)
            return [self.as_dtensor(result) for result in (loss.to(options.loss_dtype), *stats)]

        return warning_of_bad_labels(on_all_ranks, self._logits, target, options)

    def _probabilities(self, target: Tensor) -> Tensor:
        """Returns this rank's probabilities, which are split where the padded logits are."""
        dim, axes = self._options.dim, range(target.dim())
        padding = self._held - target.shape[dim]
        if self._of_classes is not None and padding:
            target = functional.pad(whole(target), (0, 0) * (axes[-1] - dim) + (0, padding))
        return unpadded(self.local(target, axes), dim, self._own_classes)

    def sum_over_rows(self, loss: Tensor) -> Tensor:
        """Adds the losses of the ranks that have other rows."""
        for group in self._groups:
            loss = _SumOverRanks.apply(loss, group)
        return loss

    def shard(self, classes: int, describe: Callable[[Shard], Call]) -> Shard | None:
        """Returns the shard of this rank's `classes` once the ranks agree on the call, or None if
        the classes are not split."""
        if self._of_classes is None:
            return None
        group = self._mesh.get_group(self._of_classes)

        def check() -> tuple[Shard, Call]:
            first = dist.get_rank(group) * -(-self._held // dist.get_world_size(group))
            shard = Shard.of(classes, self._logits.shape[self._options.dim], first, group)
            self._own_classes = shard.own_classes(classes)
            return shard, describe(shard)

        return check_on_all_ranks(check, group, self._logits)

    def _placements(self, axes: Sequence[int | None]) -> list[Placement]:
        return [
            dtensor.Shard(axes.index(split)) if split is not None and split in axes else Replicate()
            for split in self._splits
        ]

    def as_dtensor(self, result: Tensor) -> Tensor:
        """Wraps a scalar, or a result whose first axes are this rank's rows."""
        rows = self.row_shape if result.dim() else ()
        shape = torch.Size([*rows, *result.shape[len(rows) :]])
        strides = torch.empty(shape, device="meta").stride()
        placements = self._placements(self.row_axes if result.dim() else [])
        return DTensor.from_local(
            result, self._mesh, placements, run_check=False, shape=shape, stride=strides
        )


def mesh_of(op: Op[Any], options: Options, tensors: Tensors) -> Any:
    """Returns the mesh of a call of `op`, once its ranks agree on whatever is not a DTensor."""
    if torch_private.is_recording_graph():  # the graph would miss the kernels
        raise NotImplementedError("make_fx and torch.export cannot trace a loss of DTensors")
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    check_on_mesh(mesh, options, op.by_name(tensors))
    return mesh


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_entropy(options: Options, tensors: Tensors) -> Sequence[Tensor]:
    input, target, weight, normalizer, sample_weight = tensors
    mesh = mesh_of(cross_entropy_op, options, tensors)
    layout = Layout(mesh, split_axes(input, mesh), input, options)
    logits = layout.local(input, range(input.dim()))
    target = _with_whole_labels(target)
    shard = layout.shard(
        logits.shape[options.dim], lambda shard: Call(shard, logits, target, weight, options)
    )

    def run(
        target: Tensor, weight: Any, normalizer: Any, sample_weight: Any, options: Options
    ) -> Sequence[Tensor]:
        tensors = logits, target, weight, normalizer, sample_weight
        options = for_shard(options._replace(inplace_backward=False), logits, shard)
        if shard is None:
            return cross_entropy_op.run_eager(options, tensors)
        return sharded_cross_entropy_op.run_eager((options, shard), tensors)

    return layout.results(run, target, weight, normalizer, sample_weight)


def layout_of_layer(
    mesh: Any, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> tuple[Layout, tuple[Tensor, Tensor, Tensor | None]]:
    """Returns the layout, and this rank's parts of the three tensors."""
    dim = settings.options.dim
    # If a mesh axis splits both, the classes stay split and the tokens are gathered. That is what a
    # sequence-parallel input needs.
    splits = [
        dim if of_weight == 0 else None if of_input == dim else of_input
        for of_input, of_weight in zip(
            split_axes(input, mesh), split_axes(weight, mesh), strict=True
        )
    ]
    options = settings.options._replace(num_classes=len(weight) - settings.padding)
    layout = Layout(mesh, splits, logits_like(input, weight, settings.dtype), options)
    return layout, (
        layout.local(input, range(dim)),
        layout.local(weight, [dim]),
        layout.local(bias, [dim]),
    )


def with_shard(settings: Settings, weight: Tensor, shard: Shard | None) -> Settings:
    """Returns the settings for this rank's `weight`."""
    if shard is None:
        return settings
    return settings._replace(shard=shard, padding=len(weight) - shard.own_classes(len(weight)))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def linear_cross_entropy(settings: Settings, tensors: Tensors) -> Sequence[Tensor]:
    operands = Operands(*tensors)
    layout, (input, linear_weight, linear_bias) = layout_of_layer(
        mesh_of(linear_op, settings.options, operands), *operands[:3], settings
    )
    target = _with_whole_labels(operands.target)
    layer = operands._replace(input=input, linear_weight=linear_weight, target=target)
    shard = layout.shard(
        len(linear_weight),
        lambda shard: describe_linear_call(layer, with_shard(settings, linear_weight, shard)),
    )

    def run(
        target: Tensor, weight: Any, normalizer: Any, sample_weight: Any, options: Options
    ) -> Sequence[Tensor]:
        parts = Operands(
            input, linear_weight, linear_bias, target, weight, sample_weight, normalizer
        )
        op = linear_op if shard is None else sharded_linear_op
        own = settings._replace(options=options._replace(num_classes=None))
        return op.run_eager(with_shard(own, linear_weight, shard), parts)

    return layout.results(run, target, operands.weight, operands.normalizer, operands.sample_weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def loss_and_grad(settings: tuple[bool, Options], tensors: Tensors) -> Sequence[Tensor]:
    """Takes two passes, since the ranks must exchange their records before any gradient."""
    (accumulate, options), (input, *others, scale, out) = settings, tensors
    leaf = input.detach().requires_grad_()
    others = [t if t is None else t.detach() for t in others]
    wide = options._replace(loss_dtype=accumulator(input.dtype))
    with torch.enable_grad():
        (loss,) = cross_entropy(wide, (leaf, *others))
        (grad,) = torch.autograd.grad(loss.to_local().sum() * whole(scale), leaf)
    if out is not None:
        grad = out.add_(grad) if accumulate else out.copy_(grad)
    return loss.detach().to(options.loss_dtype), grad
