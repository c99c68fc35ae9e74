"""DTensor arguments, DDP and FSDP2, on real processes, against one process with all the data."""

import copy
import itertools

import pytest
import torch
from linear_oracle import (
    fused,
    layer,
)
from oracle import (
    CONSTANTS,
    labels_for,
    peaked,
)
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

import softmax_xent


def on_mesh(tensor, mesh, placements):
    spread = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return spread.requires_grad_(tensor.requires_grad)


def assert_same_parts(ours, theirs):
    """Compares each rank's part, which needs no gathering."""
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(our, DTensor):
            placements = [Replicate() if p.is_partial() else p for p in our.placements]
            our = our.redistribute(placements=placements).to_local()
            their = on_mesh(their, ours[0].device_mesh, placements).to_local()
        torch.testing.assert_close(our, their)


def compare_with_whole(function, ours, theirs, options):
    outcomes = []
    for tensors in ours, theirs:
        results = fused(*tensors, function=function, **options)
        total = sum(r.to_local().sum() if isinstance(r, DTensor) else r.sum() for r in results)
        outcomes.append(
            [*results, *torch.autograd.grad(total, [t for t in tensors if t.requires_grad])]
        )
    assert isinstance(outcomes[0][0], DTensor)
    assert_same_parts(*outcomes)


def meshes(device):
    size = dist.get_world_size()
    for shape in [(size,), (size, 1), (1, size)]:
        yield init_device_mesh(device, shape)


def dtensor_logits(device):
    input = peaked((5, 4, 11), torch.float64).to(device).requires_grad_()
    labels, soft = labels_for(input.cpu(), 2).to(device), torch.rand_like(input)
    labels[:3] = -100  # so that a rank has no row that counts
    weight = torch.rand(11).double().to(device) + 0.5
    extras = {"weight": weight, "label_smoothing": 0.1, "return_stats": True, **CONSTANTS}
    for mesh in meshes(device):
        choices = (
            [[Shard(2)], [Shard(0)], [Shard(1)], [Replicate()]]
            if mesh.ndim == 1
            else [[Shard(0), Shard(2)]]
        )
        for placements, reduction, target in itertools.product(
            choices, ["mean", "sum", "none"], [labels, soft]
        ):
            options = {"dim": -1, "reduction": reduction}
            spread = on_mesh(input, mesh, placements)
            for more in ({}, extras):
                compare_with_whole(
                    softmax_xent.cross_entropy, (spread, target), (input, target), options | more
                )
            ours, theirs = (
                softmax_xent.loss_and_grad(x, target, grad_scale=3, **options)
                for x in (spread, input)
            )
            assert_same_parts(ours, theirs)


def dtensor_linear(device):
    with torch.device(device):
        input, weight, bias, labels = layer((5, 4), 6, 11, torch.float64)

    def function(input, weight, bias, labels, **options):
        return softmax_xent.linear_cross_entropy(input, weight, labels, linear_bias=bias, **options)

    for mesh in meshes(device):
        choices = [([Replicate()], [Shard(0)]), ([Shard(0)], [Replicate()])]
        if mesh.ndim == 2:
            choices = [([Shard(0), Replicate()], [Replicate(), Shard(0)])]
        for (of_input, of_weight), reduction in itertools.product(choices, ["mean", "none"]):
            ours = [
                on_mesh(input, mesh, of_input),
                *(on_mesh(t, mesh, of_weight) for t in (weight, bias)),
                labels,
            ]
            compare_with_whole(
                function,
                ours,
                (input, weight, bias, labels),
                {"reduction": reduction, "return_stats": True},
            )


def dtensors_that_must_move(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    input, weight, _, labels = layer((6, 6), 4, 11, torch.float64)
    rows, weights = on_mesh(labels, mesh, [Shard(0)]), torch.rand(6, 6).double().requires_grad_()

    def function(input, weight, labels, weights):
        return softmax_xent.linear_cross_entropy(input, weight, labels, sample_weight=weights)

    # Sequence-parallel, and then with a weight that is split along its features.
    for of_weight in Shard(0), Shard(1):
        ours = on_mesh(input, mesh, [Shard(1)]), on_mesh(weight, mesh, [of_weight]), rows, weights
        compare_with_whole(function, ours, (input, weight, labels, weights), {})
    logits = functional.linear(input, weight).detach()
    partial = DTensor.from_local(logits / mesh.size(), mesh, [Partial()])
    assert_same_parts(
        [softmax_xent.cross_entropy(partial, rows, dim=2)],
        [softmax_xent.cross_entropy(logits, labels, dim=2)],
    )


def narrow_integers_that_must_move(device):
    """NCCL and gloo lack these dtypes."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    input, labels = torch.randn(6, 6, 11, device=device), torch.randint(11, (6, 6), device=device)
    spread = on_mesh(input, mesh, [Shard(0)])
    for dtype in torch.int16, torch.uint16, torch.uint32, torch.uint64:
        narrow = labels.to(dtype)
        by_columns = on_mesh(labels, mesh, [Shard(1)]).to(dtype)
        for function in softmax_xent.cross_entropy, softmax_xent.log_probs:
            ours, theirs = function(spread, by_columns, dim=2), function(input, narrow, dim=2)
            assert_same_parts([ours], [theirs])


def dtensor_family(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    input, signs = peaked((7, 5), torch.float64).requires_grad_(), torch.randn(7, 5).sign().double()
    labels = torch.randint(5, (7, 1))
    functions = [
        lambda x, y: softmax_xent.binary_cross_entropy_with_logits(x, y.relu(), y + 2),
        lambda x, y: softmax_xent.binary_cross_entropy_with_logits(x, y, ignore_index=-1),
        softmax_xent.hinge_loss,
        lambda x, _: softmax_xent.softmax(x, 1),
        lambda x, _: softmax_xent.log_softmax(x, 1),
        lambda x, _: softmax_xent.logsumexp(x, 1),
        lambda x, _: softmax_xent.compat.softmax_with_cross_entropy(x, labels),
    ]
    for function, placement in itertools.product(functions, [Shard(0), Shard(1), Replicate()]):
        spread, target = (on_mesh(tensor, mesh, [placement]) for tensor in (input, signs))
        ours, theirs = function(spread, target).full_tensor(), function(input, signs)
        torch.testing.assert_close(ours, theirs)
        grads = torch.autograd.grad(ours.square().sum() + theirs.square().sum(), (spread, input))
        torch.testing.assert_close(grads[0].full_tensor(), grads[1])
    with pytest.raises(TypeError, match="data must not be a DTensor"):
        softmax_xent.compat.softmax_output(spread, labels)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = (
            torch.nn.Linear(6, 8),
            softmax_xent.LinearCrossEntropyLoss(8, 21, bias=True),
        )

    def forward(self, input, labels):
        hidden = self.body(input)
        return self.head(hidden, labels) + softmax_xent.cross_entropy(hidden, labels % 8)


def data_parallel_step(device, wrapper):
    rank, size = dist.get_rank(), dist.get_world_size()
    with torch.device(device):
        alone, input, labels = Model(), torch.randn(size, 5, 6), torch.randint(21, (size, 5))
    model = copy.deepcopy(alone)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for module in model.head, model:
            fully_shard(module, mesh=init_device_mesh(device, (size,)))
    hidden, every_label = alone.body(input.flatten(0, 1)), labels.flatten()
    expected = functional.cross_entropy(
        alone.head.linear(hidden), every_label
    ) + functional.cross_entropy(hidden, every_label % 8)
    for module, loss in (model, model(input[rank], labels[rank])), (alone, expected):
        loss.backward()
        torch.optim.SGD(module.parameters(), lr=1).step()
    assert_same_parts(
        [p.detach() for p in model.parameters()], [p.detach() for p in alone.parameters()]
    )


def plain_tensors_that_differ(device):
    """Each call differs on the last rank, in one element of one tensor or in one option."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    input, weight, _, labels = layer((1500,), 3, 6)  # more elements than a checksum's period
    other_input, other_labels = input.detach().clone(), labels.clone()
    other_input[7, 1] += is_last
    other_labels[0] = int(is_last)
    for mesh in meshes(device):
        head = on_mesh(weight, mesh, [Shard(0)] * mesh.ndim)
        logits = on_mesh(input @ weight.T, mesh, [Shard(0)] * mesh.ndim)
        for name, function, *arguments in [
            ("input", softmax_xent.linear_cross_entropy, other_input, head, labels),
            ("input", softmax_xent.linear_log_probs, other_input, head, labels),
            ("input", softmax_xent.linear_log_probs, input[is_last:], head, labels[is_last:]),
            ("input", softmax_xent.linear_distillation_loss, other_input, head, input, weight),
            (
                "teacher_input",
                softmax_xent.linear_distillation_loss,
                input,
                head,
                other_input,
                head,
            ),
            ("target", softmax_xent.cross_entropy, logits, other_labels),
            ("target", softmax_xent.loss_and_grad, logits, other_labels),
            ("target", softmax_xent.log_probs, logits, other_labels),
            ("teacher", softmax_xent.distillation_loss, logits, other_input @ weight.T),
        ]:
            with pytest.raises(ValueError, match=f"^{name} must be the same on every rank.*FSDP2"):
                function(*arguments)
        with pytest.raises(ValueError, match="agree on beta"):
            softmax_xent.distillation_loss(logits, logits, beta=float(is_last))


class Head(torch.nn.Linear):
    def forward(self, hidden, *teacher):
        return softmax_xent.linear_distillation_loss(hidden, self.weight, *teacher)


def each_ranks_own_batch_under_fsdp2(device):
    """Both remedies that the error names give the gradient of the ranks' mean loss."""
    rank, size = dist.get_rank(), dist.get_world_size()
    hidden, teacher, taught = torch.randn(size, 5, 4), torch.randn(7, 3), torch.randn(size, 5, 3)
    alone = Head(4, 7, bias=False)
    alone(hidden, taught, teacher).backward()

    def outside(weight):
        return softmax_xent.linear_distillation_loss(hidden[rank], weight, taught[rank], teacher)

    def gathered(head):
        averaged = [Partial("avg")] * head.weight.device_mesh.ndim
        return outside(head.weight.full_tensor(grad_placements=averaged))

    for shape in (size,), (size, 1), (1, size):
        names = ("replicas", "shards")[-len(shape) :]
        mesh = init_device_mesh(device, shape, mesh_dim_names=names)
        for loss_of in gathered, lambda head: head(hidden[rank], taught[rank], teacher):
            head = Head(4, 7, bias=False)
            head.load_state_dict(alone.state_dict())
            fully_shard(head, mesh=mesh)
            with pytest.raises(ValueError, match="FSDP2"):
                outside(head.weight)
            loss_of(head).backward()
            assert_same_parts([head.weight.grad], [alone.weight.grad])


@pytest.mark.parametrize("check", [plain_tensors_that_differ, each_ranks_own_batch_under_fsdp2])
def test_a_plain_tensor_must_be_the_same_on_every_rank(ranks, check):
    ranks.run(check, "cpu")


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
class TestOnEveryRank:
    @pytest.mark.parametrize("check", [dtensor_logits, dtensor_linear])
    def test_dtensors(self, ranks, where, check):
        ranks.run(check, where)

    @pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
    def test_a_data_parallel_step(self, ranks, where, wrapper):
        ranks.run(data_parallel_step, where, wrapper)


@pytest.mark.parametrize(
    "check", [dtensors_that_must_move, narrow_integers_that_must_move, dtensor_family]
)
def test_dtensors_that_are_gathered(ranks, check):
    ranks.run(check, "cpu")
