"""Random models of real shapes, and the ways to compute each one's training loss."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks import nanogpt
from softmax_xent import hf

LLAMA_1B: dict[str, Any] = {
    "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    "use_cache": False,
}  # fmt: skip
QWEN_HALF_B: dict[str, Any] = {
    "vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
    "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True,
    "use_cache": False,
}  # fmt: skip
GEMMA3_270M: dict[str, Any] = {
    "vocab_size": 262144, "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
    "use_cache": False,
}  # fmt: skip
T5_BASE: dict[str, Any] = {
    "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_decoder_layers": 12, "num_heads": 12,
    "decoder_start_token_id": 0, "use_cache": False,
}  # fmt: skip
MASKED_SHARE = 0.15


@dataclass
class Way:
    prepare: Callable[[], object]
    loss: Callable[[], Tensor]


# Each builder takes the batch's shape, the device, and any changes to the model's config.
Shape = tuple[int, int]
Built = tuple[Any, dict[str, Way]]


def _model(class_name: str, device: str, settings: dict[str, Any]) -> Any:
    import transformers

    model_class = getattr(transformers, class_name)
    with torch.device(device):
        return model_class(model_class.config_class(**settings)).bfloat16().train()


def _tokens(model: Any, shape: Shape) -> Tensor:
    return torch.randint(2, model.config.vocab_size, shape, device=model.device)


def _patched_and_not(model: Any, tokens: Tensor, labels: Tensor, **options: bool) -> dict[str, Way]:
    """Each of the `options` of `hf.patch` adds a way."""

    def loss() -> Any:
        return model(input_ids=tokens, labels=labels).loss

    ways = {
        "unpatched": Way(partial(hf.unpatch, model), loss),
        "patched": Way(partial(hf.patch, model), loss),
    }
    for name, value in options.items():
        keywords: Any = {name: value}
        ways[f"patched, {name}={value}"] = Way(partial(hf.patch, model, **keywords), loss)
    return ways


def _liger_loss(model: Any, tokens: Tensor, fused: bool) -> Any:
    """Liger's loss alone, without its kernels for the other layers."""
    from liger_kernel.transformers import functional as liger

    hidden = model.model(input_ids=tokens).last_hidden_state.flatten(0, 1)
    labels = functional.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    if fused:
        return liger.liger_fused_linear_cross_entropy(hidden, model.lm_head.weight, labels)
    return liger.liger_cross_entropy(model.lm_head(hidden), labels)


def llama(shape: Shape, device: str, **changes: Any) -> Built:
    model = _model("LlamaForCausalLM", device, LLAMA_1B | changes)
    tokens = _tokens(model, shape)
    ways = _patched_and_not(model, tokens, tokens, skip_logits=False)
    if device == "cuda" and find_spec("liger_kernel"):
        for name, fused in ("Liger, fused with the head", True), ("Liger, on the logits", False):
            ways[name] = Way(partial(hf.unpatch, model), partial(_liger_loss, model, tokens, fused))
    return model, ways


def _with_fp8(name: str, settings: Any, shape: Shape, device: str, **changes: Any) -> Built:
    model = _model(f"{name}ForCausalLM", device, settings | changes)
    tokens = _tokens(model, shape)
    return model, _patched_and_not(model, tokens, tokens, fp8_backward=True)


def bert(shape: Shape, device: str, **changes: Any) -> Built:
    model = _model("BertForMaskedLM", device, changes)
    tokens = _tokens(model, shape)
    labels = tokens.where(torch.rand(shape, device=device) < MASKED_SHARE, -100)
    return model, _patched_and_not(model, tokens, labels, skip_logits=False)


def t5(shape: Shape, device: str, **changes: Any) -> Built:
    """The source and the target have the same length."""
    model = _model("T5ForConditionalGeneration", device, T5_BASE | changes)
    source, target = _tokens(model, shape), _tokens(model, shape)
    return model, _patched_and_not(model, source, target, skip_logits=False)


def gpt(shape: Shape, device: str, compiles: bool = False, **sizes: int) -> Built:
    """It has float32 weights, under autocast on a GPU."""
    with torch.device(device):
        model = nanogpt.GPT(context=shape[1], **sizes)
    tokens, targets = torch.randint(model.vocabulary, (2, *shape), device=device)
    # A compiled graph does not notice a new hook, so each way has a function of its own.
    forwards: list[Any] = [lambda: model(tokens), lambda: model(tokens)]
    if compiles:  # the loss is compiled too, which is torch's quickest
        forwards = [
            torch.compile(lambda: model(tokens, targets)[1]),
            torch.compile(lambda: model(tokens, targets)[1]),
        ]

    def loss(forward: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            return forward() if compiles else nanogpt.loss_of(forward(), targets)

    return model, {
        "plain": Way(partial(softmax_xent.unfuse, model.head), partial(loss, forwards[0])),
        "fuse(head)": Way(partial(softmax_xent.fuse, model.head), partial(loss, forwards[1])),
    }


def _on_trl(name: str, shape: Shape, device: str, **changes: Any) -> Built:
    """The loss is the trainer's own `compute_loss`, with all that it logs. A DPO batch has half as
    many pairs as `shape` has sequences, and a quarter of each sequence is its prompt."""
    import datasets
    import tokenizers
    import transformers
    import trl

    model = _model("Qwen2ForCausalLM", device, QWEN_HALF_B | changes)
    # Each token is its id, written as a word.
    ids = {str(id): id for id in range(model.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_special_tokens({"pad_token": "0", "eos_token": "1"})
    rows = _tokens(model, shape).tolist()
    if name == "SFT":
        data, more = [{"input_ids": row} for row in rows], {}
    else:
        data = [_preference(*pair) for pair in zip(rows[::2], rows[1::2], strict=True)]
        more = {"ref_model": _model("Qwen2ForCausalLM", device, QWEN_HALF_B | changes)}
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{name}Config")(
            folder, per_device_train_batch_size=len(data), max_length=shape[1], bf16=False,
            gradient_checkpointing=False, use_cpu=device == "cpu", report_to=[],
        )  # fmt: skip
        trainer = getattr(trl, f"{name}Trainer")(
            model, args=config, train_dataset=datasets.Dataset.from_list(data),
            processing_class=tokenizer, **more,
        )  # fmt: skip
    batch = next(iter(trainer.get_train_dataloader()))

    def loss() -> Any:
        return trainer.compute_loss(model, dict(batch))

    on_trls, on_ours = Way(softmax_xent.trl.disable, loss), Way(softmax_xent.trl.enable, loss)
    with_room = Way(partial(softmax_xent.trl.enable, memory_limit=6 << 30), loss)
    return model, {"TRL's kernels": on_trls, "trl.enable()": on_ours, "with 6 GiB": with_room}


def _preference(chosen: list[int], rejected: list[int]) -> dict[str, Any]:
    start = len(chosen) // 4
    parts = {"prompt": chosen[:start], "chosen": chosen[start:], "rejected": rejected[start:]}
    return {name: " " + " ".join(map(str, ids)) for name, ids in parts.items()}


# Each case's builder, and its batch's shape.
CASES: dict[str, tuple[Callable[..., Built], Shape]] = {
    "llama": (llama, (4, 2048)),
    "gemma3": (partial(_with_fp8, "Gemma3", GEMMA3_270M), (4, 2048)),
    "qwen": (partial(_with_fp8, "Qwen2", QWEN_HALF_B), (4, 2048)),
    "bert": (bert, (32, 512)),
    "t5": (t5, (32, 512)),
    "gpt": (gpt, (16, 1024)),
    "gpt-compiled": (partial(gpt, compiles=True), (16, 1024)),
    "sft": (partial(_on_trl, "SFT"), (8, 2048)),
    "dpo": (partial(_on_trl, "DPO"), (8, 2048)),
}
