"""Random transformers models, small enough to make for each test."""

import copy

import torch
import transformers

from softmax_xent import hf

VOCABULARY = 61
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,  # logits that reach a cap
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = {"num_key_value_heads": 1}
_BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen": ("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 8, "final_logit_softcapping": 3.0}),
    "cohere": ("CohereForCausalLM", _DECODER | {"logit_scale": 0.4}),
    "granite": ("GraniteForCausalLM", _DECODER | {"logits_scaling": 3.0}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"output_router_logits": True}),
    "bert": ("BertLMHeadModel", _BERT | {"is_decoder": True}),
    "masked_modernbert": ("ModernBertForMaskedLM", {"cls_token_id": 1, "sep_token_id": 2}),
}


def make(class_name, settings):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**_SIZES | settings)).train()


def pair(name="llama", device="cpu", **options):
    """A patched model, and an equal one that is not."""
    model = make(*MODELS[name]).to(device)
    return hf.patch(copy.deepcopy(model), **options), model


def batch(device="cpu"):
    tokens = torch.randint(3, VOCABULARY, (3, 7)).to(device)
    labels = tokens.roll(2, 1)
    labels[0, :4] = -100
    return {"input_ids": tokens, "labels": labels}


def assert_trains_alike(ours, theirs, inputs, tolerance=1e-4):
    """Compares the loss and every gradient, norm-wise. Returns our output."""
    outcomes, outputs = [], []
    for model in ours, theirs:
        outputs.append(model(**inputs))
        loss = outputs[-1][0]
        assert loss.dtype == torch.float32
        loss /= 3
        leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
        outcomes.append([loss, *torch.autograd.grad(loss, leaves, materialize_grads=True)])
    names = ["loss", *(name for name, t in theirs.named_parameters() if t.requires_grad)]
    sizes = {name: expected.norm() for name, expected in zip(names, outcomes[1], strict=True)}
    for name, actual, expected in zip(names, *outcomes, strict=True):
        # Softmax cancels a key's bias, so its gradient is rounding alone, of the query's size.
        size = sizes[name.replace("self.key.bias", "self.query.bias")]
        assert (actual - expected).norm() <= tolerance * size, name
    return outputs[0]
