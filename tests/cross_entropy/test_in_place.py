"""The two ways to do without a second buffer: inplace_backward, and loss_and_grad's out."""

import pytest
import torch
from oracle import (
    FLOATS,
    G,
    X,
    Y,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    probabilities_for,
    through_autograd,
)
from torch.utils.checkpoint import checkpoint

from softmax_xent import cross_entropy, loss_and_grad

SHAPES = [(131, 19), (9, 4099), (3, 19, 7, 23)]


def in_place(logits, **options):
    return cross_entropy(logits, torch.tensor(Y), reduction="sum", inplace_backward=True, **options)


@pytest.mark.usefixtures("either_way")
class TestInplaceBackward:
    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def test_the_gradient_replaces_the_logits(self, device, shape):
        leaf = peaked(shape, torch.bfloat16).requires_grad_()
        labels = labels_for(leaf)
        logits = leaf * 1
        version = logits._version
        (grad,) = torch.autograd.grad(cross_entropy(logits, labels, inplace_backward=True), logits)
        assert grad.data_ptr() == logits.data_ptr()
        assert logits._version > version
        assert torch.equal(grad, through_autograd(leaf, labels)[1])

    def test_a_slice_leaves_its_neighbours_alone(self, device):
        leaf = peaked((4, 1030)).requires_grad_()
        whole = leaf * 1
        labels = labels_for(whole[:, 1:-2])
        cross_entropy(whole[:, 1:-2], labels, inplace_backward=True).backward()
        assert_matches(leaf.grad[:, 1:-2], exact(leaf[:, 1:-2], labels)[1], leaf.dtype)
        assert torch.equal(whole[:, [0, -2, -1]], leaf[:, [0, -2, -1]])

    def test_logits_that_backward_still_needs_raise(self, planned_device):
        loss = in_place(torch.tensor(X, requires_grad=True).tanh())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:]], ids=["leaf", "view"])
    def test_a_leaf_is_never_overwritten(self, planned_device, view):
        leaf = torch.tensor(X, requires_grad=True)
        in_place(view(leaf)).backward()
        assert_near(leaf.grad, G)
        assert leaf.tolist() == X

    def test_overlapping_strides_are_never_overwritten(self, planned_device):
        leaf = torch.tensor(X[:1], requires_grad=True)
        in_place((leaf * 1).expand(2, 3)).backward()
        assert_near(leaf.grad, [[0.180061, -0.510543, 0.330482]])

    def test_a_target_that_shares_the_logits(self, planned_device):
        leaf = peaked((40, 40)).requires_grad_()
        logits = leaf * 1
        cross_entropy(logits, logits.detach().T, inplace_backward=True).backward()
        assert torch.equal(logits, leaf)

    @pytest.mark.parametrize("keep", ["retain_graph", "create_graph"])
    def test_a_kept_graph_keeps_its_logits(self, planned_device, keep):
        logits = torch.tensor(X, requires_grad=True) * 1
        loss = in_place(logits)
        for _ in range(2):
            assert_near(torch.autograd.grad(loss, logits, **{keep: True})[0], G)

    @pytest.mark.parametrize("way", ["checkpoint", "hooks", "hooks_around_the_model"])
    def test_where_versions_are_not_checked(self, planned_device, way):
        leaf = torch.tensor(X, requires_grad=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t)
        if way == "checkpoint":
            loss = checkpoint(lambda x: in_place(x.tanh()), leaf, use_reentrant=False)
        else:
            with hooks:
                logits = leaf.tanh()
                loss = in_place(logits) if way == "hooks" else None
            loss = in_place(logits) if loss is None else loss
        theirs = torch.nn.functional.cross_entropy(leaf.tanh(), torch.tensor(Y), reduction="sum")
        torch.testing.assert_close(*(torch.autograd.grad(x, leaf) for x in (loss, theirs)))


class TestLossAndGrad:
    @pytest.mark.parametrize("shape", [*SHAPES, (2,) * 9], ids=str)
    def test_out_may_be_the_input(self, device, shape):
        for make_target in (labels_for, probabilities_for):
            input = peaked(shape, torch.float16).transpose(0, -1).contiguous().transpose(0, -1)
            for logits in (input.contiguous(), input):
                target = make_target(logits)
                expected = loss_and_grad(logits, target, label_smoothing=0.1)
                version = logits._version
                loss, grad = loss_and_grad(logits, target, label_smoothing=0.1, out=logits)
                assert grad is logits
                assert logits._version > version
                torch.testing.assert_close((loss, grad), expected, rtol=0, atol=0)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def test_accumulating_rounds_once(self, device, shape, dtype):
        input = peaked(shape, dtype)
        labels = labels_for(input)
        _, grad = exact(input, labels, reduction="sum", upstream=3.0)
        out = torch.randn(shape).to(dtype)
        total = grad._replace(value=grad.value + out, terms=grad.terms + out.abs() / 50)
        scale = torch.tensor(3.0)
        loss_and_grad(input, labels, out=out, accumulate=True, grad_scale=scale, reduction="none")
        assert_matches(out, total, dtype)

    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def test_out_with_strides_of_its_own(self, device, shape):
        input = peaked(shape, torch.bfloat16)
        labels = labels_for(input)
        for step in (1, 2):
            guarded = torch.full((step * input.numel() + 6,), 9.0, dtype=input.dtype)
            out = guarded[3:-3:step].view(shape)
            loss_and_grad(input, labels, out=out)
            assert_matches(out, exact(input, labels)[1], input.dtype)
            assert (guarded == 9).sum() == guarded.numel() - input.numel()

    def test_out_may_interleave_with_the_input(self, device):
        both = torch.tensor(X).repeat(1, 2)
        loss_and_grad(both[:, :3], torch.tensor(Y), out=both[:, 3:], reduction="sum")
        assert_near(both, torch.cat([torch.tensor(X), torch.tensor(G)], 1))

    def test_an_empty_slice_as_out(self, device):
        whole = torch.ones(4, 1000)
        labels = torch.zeros(0, dtype=torch.long)
        loss, _ = loss_and_grad(torch.ones(0, 5), labels, out=whole[:0, :5], reduction="sum")
        assert loss == 0
        assert whole.all()

    def test_makes_no_graph(self, planned_device):
        results = loss_and_grad(torch.tensor(X, requires_grad=True), torch.tensor(Y))
        assert not any(result.requires_grad for result in results)

    def test_bad_outs_are_refused_untouched(self, planned_device):
        memory = torch.rand(12)
        before = memory.clone()
        input, soft, labels = memory[:6].view(2, 3), memory[6:].view(2, 3), torch.tensor(Y)
        for target, options, message in [
            (labels, {"out": memory[1:7].view(2, 3)}, "out overlaps input"),
            (labels, {"out": memory[:6].view(3, 2).T}, "out overlaps input"),
            (labels, {"out": input, "accumulate": True}, "out overlaps input"),
            (soft, {"out": soft}, "out overlaps target"),
            (labels, {"out": soft, "weight": soft[1]}, "out overlaps weight"),
            (labels, {"out": soft, "grad_scale": soft[1, 1]}, "out overlaps grad_scale"),
            (labels, {"out": soft[:1].expand(2, 3)}, "out has several elements"),
            (labels, {"out": soft.T}, "out must have the shape"),
            (labels, {"out": soft.double()}, "out must have the shape and dtype"),
            (labels, {"accumulate": True}, "needs an out"),
        ]:
            with pytest.raises((RuntimeError, ValueError), match=message):
                loss_and_grad(input, target, **options)
        assert torch.equal(memory, before)
