"""Builds each language model of the installed transformers small, and compares its loss, gradients
and log-probabilities with and without this package. Fails if any is wrong, raises, or makes its
logits without a warning."""

import argparse
import collections
import multiprocessing
import sys
import warnings
from typing import Any

import small_models
import torch
import transformers
from torch import Tensor

from softmax_xent import hf

SKIPS, WARNS, NOT_BUILT = "skips its logits", "warns", "does not build small"
TOLERANCE = 1e-4  # of a gradient's norm
# Some gradients are 0 but for rounding, so this share of the largest one is allowed too.
NOISE = 1e-6


def step(model: Any, inputs: dict[str, Tensor]) -> tuple[Any, list[Tensor]]:
    """Returns the output, and the loss followed by every gradient."""
    torch.manual_seed(0)  # for the dropout
    output = model(**inputs)
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return output, [output.loss, *torch.autograd.grad(output.loss, leaves, materialize_grads=True)]


def are_close(actual: list[Tensor], expected: list[Tensor]) -> bool:
    floor = NOISE * max(float(tensor.norm()) for tensor in expected[1:] or expected)
    pairs = zip(actual, expected, strict=True)
    return all(
        (ours - theirs).norm() <= TOLERANCE * theirs.norm() + floor for ours, theirs in pairs
    )


def compare(model: Any, inputs: dict[str, Tensor]) -> tuple[str, str]:
    own_output, expected = step(model, inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output, actual = step(hf.patch(model), inputs)
    has_warned = any("softmax_xent" in str(warning.message) for warning in caught)
    if not are_close(actual, expected):
        return "is wrong", "its loss or a gradient differs"
    if output.logits is not None:
        return WARNS if has_warned else "is silent", hf.explain(model)

    options: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 0.1}
    fused, on_logits = (
        step(hf.patch(model, skip_logits=skips, **options), inputs)[1] for skips in (True, False)
    )
    if not are_close(fused, on_logits) or fused[0] <= expected[0]:
        return "is wrong", "label_smoothing and z_loss do not apply"
    torch.manual_seed(0)
    log_probs = hf.log_probs(hf.unpatch(model), **inputs)
    labels = inputs["labels"][:, -log_probs.shape[1] :, None]
    own = (
        own_output.logits.log_softmax(-1).gather(-1, labels.clamp(min=0)).masked_fill(labels < 0, 0)
    )
    if not are_close([log_probs], [own.squeeze(-1)]):
        return "is wrong", "hf.log_probs differs"
    is_text = inputs.keys() == {"input_ids", "attention_mask", "labels"}
    is_causal = is_text and log_probs.shape[1] < inputs["labels"].shape[1]
    if is_causal and (fault := difference_of_sequences(model.eval(), inputs["input_ids"][:1])):
        return "is wrong", fault
    return SKIPS, ""


@torch.no_grad()
def difference_of_sequences(model: Any, tokens: Tensor) -> str:
    """Scores a row's last five tokens after padding, and after another sequence."""
    own, is_own = tokens[:, 3:], torch.arange(8)[None] >= 3

    def scores(tokens: Tensor, **inputs: Tensor) -> Tensor:
        if model.config.model_type == "paligemma":  # which else attends to later tokens
            inputs["token_type_ids"] = torch.ones_like(tokens)
        return hf.log_probs(model, input_ids=tokens, **inputs)

    alone = scores(own, attention_mask=torch.ones_like(own))
    expected = torch.nn.functional.pad(alone, (1, 0))
    ways = {
        "padded": {"attention_mask": is_own.long()},
        "packed": {"position_ids": torch.arange(8)[None] - 3 * is_own},
    }
    for way, inputs in ways.items():
        given = tokens * inputs.get("attention_mask", 1)
        if not are_close([scores(given, **inputs)[:, 2:]], [expected]):
            return f"a {way} sequence differs from the same alone"
    return ""


def check(class_name: str) -> tuple[str, str, str]:
    """Returns the name, the outcome, and any detail."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model, inputs = small_models.build(class_name)
        except Exception as error:
            return class_name, NOT_BUILT, repr(error)
        try:
            return class_name, *compare(model, inputs)
        except Exception as error:
            return class_name, "raises", repr(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model classes; by default all of them")
    parser.add_argument("--jobs", type=int, default=2)
    settings = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    context = multiprocessing.get_context("spawn")
    with context.Pool(settings.jobs, torch.set_num_threads, (1,)) as pool:
        for name, outcome, detail in pool.imap(check, settings.names or small_models.class_names()):
            counts[outcome] += 1
            if outcome != SKIPS:
                print(f"{name} {outcome}: {detail[:200]}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")
    if counts.keys() - {SKIPS, WARNS, NOT_BUILT}:
        sys.exit(1)


if __name__ == "__main__":
    main()
