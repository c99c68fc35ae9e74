"""Random transformers models, small enough to make for each test."""

import copy
import re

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
_BART = {
    "encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24, "dropout": 0.0, "init_std": 0.5, "decoder_start_token_id": 1,
}  # fmt: skip
_T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 1, "dropout_rate": 0.0}
# These call `F.cross_entropy` themselves.
OWN_LOSS_MODELS = {
    "t5": ("T5ForConditionalGeneration", _T5 | {"decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", _BART),
    "marian": ("MarianMTModel", _BART),
    "masked_bert": ("BertForMaskedLM", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT),
    "deberta": ("DebertaV2ForMaskedLM", _BERT),
}


def make(class_name, settings):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**_SIZES | settings)).train()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") and tensor.numel() == VOCABULARY:
            tensor.normal_()  # it starts at 0, which would hide its absence
    return model


def with_lora(model, targets, **settings):
    import peft

    torch.manual_seed(0)
    settings = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **settings))


def tokenizer():
    """Each token is its id, written as a word."""
    import tokenizers

    names = ["<pad>", "<bos>", "<eos>", *map(str, range(3, VOCABULARY))]
    ids = {name: id for id, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>"
    )


def training_options(folder):
    return {
        "output_dir": folder, "use_cpu": True, "max_steps": 2, "optim": "sgd",
        "learning_rate": 0.1, "report_to": [], "save_strategy": "no", "disable_tqdm": True,
    }  # fmt: skip


def rows_of(inputs):
    return [{name: rows[row] for name, rows in inputs.items()} for row in range(3)]


def pair(name="llama", device="cpu", **options):
    """A patched model, and an equal one that is not."""
    model = make(*(MODELS | OWN_LOSS_MODELS)[name]).to(device)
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
        with torch.random.fork_rng():  # for any dropout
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
        query = re.sub(
            r"key(?=(_proj)?\.bias)", "query", name.replace("k_proj.bias", "q_proj.bias")
        )
        size = sizes[query]
        assert (actual - expected).norm() <= tolerance * size, name
    return outputs[0]
