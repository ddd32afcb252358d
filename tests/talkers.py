"""Tiny language models with a tokenizer of their own, so that no download is needed."""

import json
from pathlib import Path

import tokenizers
import transformers

import samerun as sr

COLOURS = ["red", "green", "blue", "black", "white", "pink"]
THINGS = ["cat", "hat", "car", "cup"]


def tokenizer(template=None, marks=()):
    """By bytes with a few merges. It adds a start token by itself, and pads with its end token."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    learner = tokenizers.trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=["<s>", "</s>", *marks], show_progress=False
    )
    backend.train_from_iterator(
        [f"say {colour} {thing} again please" for colour in COLOURS for thing in THINGS], learner
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def model(kind="Llama", **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1024}
    own = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) if kind == "GPT2" else {}
    own = own or {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(tokenizer()), bos_token_id=0, eos_token_id=1, pad_token_id=None, **sizes | own | options
    )
    sr.seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)


def saved(kind="Llama", folder="base", **options):
    model(kind, **options).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return f"model.name={folder}"


def echoes(name="chats.jsonl"):
    """The assistant repeats what it is told to say, and has less to say the second time."""

    def chat(colour, thing):
        said = [f"say {colour} {thing}", f"{colour} {thing}", "again", colour]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]}

    Path(name).write_text("".join(json.dumps(chat(colour, thing)) + "\n" for colour in COLOURS for thing in THINGS))
    return f"data.train={name}"
