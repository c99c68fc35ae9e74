"""Times a training step of a model of Llama 3.2 1B's shape: unpatched, patched, and with Liger."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import report, timing
from softmax_xent import hf
from softmax_xent._self_check import hardware

SHAPE: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "use_cache": False,
}
TURNS = 5


def own_loss(model: Any, tokens: Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens).loss


def liger_loss(model: Any, tokens: Tensor, fused: bool) -> Any:
    """Liger's loss alone, without its kernels for the other layers."""
    from liger_kernel.transformers import functional as liger

    hidden = model.model(input_ids=tokens).last_hidden_state.flatten(0, 1)
    labels = functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    if fused:
        return liger.liger_fused_linear_cross_entropy(hidden, model.lm_head.weight, labels)
    return liger.liger_cross_entropy(model.lm_head(hidden), labels)


def ways() -> dict[str, tuple[Callable[[Any], object], Callable[[Any, Tensor], Any]]]:
    """For each name, what is done to the model, and how its loss is computed."""
    found: dict[str, Any] = {
        "unpatched": (hf.unpatch, own_loss),
        "patched": (hf.patch, own_loss),
        "patched, skip_logits=False": (partial(hf.patch, skip_logits=False), own_loss),
    }
    if find_spec("liger_kernel"):
        found["Liger, fused with the head"] = hf.unpatch, partial(liger_loss, fused=True)
        found["Liger, on the logits"] = hf.unpatch, partial(liger_loss, fused=False)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hf", description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    settings = parser.parse_args()
    if not torch.cuda.is_available() or find_spec("transformers") is None:
        parser.error("it needs a GPU and transformers")
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16).train()
        tokens = torch.randint(SHAPE["vocab_size"], (settings.batch, settings.length))
    # The weights stay as they are, so that every way works on the same numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)

    def step(loss_function: Callable[[Any, Tensor], Any]) -> Any:
        loss = loss_function(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    times: dict[str, list[float]] = {name: [] for name in ways()}
    rows = {}
    for name, (prepare, loss_function) in list(ways().items()) * TURNS:
        prepare(model)
        torch.cuda.reset_peak_memory_stats()
        times[name].append(timing.by_events_under_load(partial(step, loss_function)))
        figures = statistics.median(times[name]), torch.cuda.max_memory_allocated() / 2**20
        rows[name] = [name, f"{step(loss_function):.4f}", f"{figures[0]:.1f}", f"{figures[1]:.0f}"]
    print(f"{tokens.numel()} tokens: {hardware('cuda')}, torch {torch.__version__}\n")
    print(report.markdown([["way", "loss", "ms a step", "peak MiB"], *rows.values()]))


if __name__ == "__main__":
    main()
