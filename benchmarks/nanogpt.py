"""A GPT in nanoGPT's style, with a tied, padded and capped head, which knows nothing of us."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64
PADDING_MULTIPLE = 64
SOFTCAP = 15.0


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Any:
        heads = max(x.shape[-1] // HEAD_WIDTH, 1)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """By default it has GPT-2 small's sizes. Given targets, it also returns the loss."""

    def __init__(
        self, vocabulary: int = 50257, width: int = 768, layers: int = 12, context: int = 1024
    ) -> None:
        super().__init__()
        self.vocabulary, padded = vocabulary, vocabulary + -vocabulary % PADDING_MULTIPLE
        self.tokens, self.positions = nn.Embedding(padded, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, padded, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.head.weight, std=3 / width**0.5)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Any:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))[..., : self.vocabulary].float()
        logits = SOFTCAP * torch.tanh(logits / SOFTCAP)
        return logits if targets is None else (logits, loss_of(logits, targets))


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))
