"""Tiny language models with a tokenizer of their own, so that no download is needed."""

import io
import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from processes import forked

import samerun as sr
from samerun.cli.main import main
from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment

COLOURS = ["red", "green", "blue", "black", "white", "pink"]
THINGS = ["cat", "hat", "car", "cup"]
# It needs no token that the tokenizer lacks.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
)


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


def pair(kind="T5", **options):
    """An encoder-decoder."""
    special = {"vocab_size": len(tokenizer()), "eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": 0}
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {
        "T5": {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0},
        "Bart": {"dropout": 0.0} | {f"{half}coder_{key}": n for half in ("en", "de") for key, n in halves.items()},
    }[kind]
    sr.seed(0)
    config = getattr(transformers, f"{kind}Config")(d_model=32, **special | sizes | options)
    return transformers.AutoModelForSeq2SeqLM.from_config(config)


def saved_bert(folder="bert"):
    """With another vocabulary and another width than the rest."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "say", "again", *COLOURS, *THINGS]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    sr.seed(0)
    transformers.BertForMaskedLM(config).save_pretrained(folder)
    return f"model.name={folder}"


def saved(kind="Llama", folder="base", template=None, **options):
    made = (pair if kind.endswith(("T5", "Bart")) else model)(kind.removeprefix("Flan-"), **options)
    if kind == "Flan-T5":  # its config says that the output layer is tied, and its weights say otherwise
        made.lm_head.weight = torch.nn.Parameter(torch.randn_like(made.lm_head.weight) / 5)
    made.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return f"model.name={folder}"


def echoes(name="chats.jsonl"):
    """The assistant repeats what it is told to say, and has less to say the second time."""

    def chat(colour, thing):
        said = [f"say {colour} {thing}", f"{colour} {thing}", "again", colour]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]}

    Path(name).write_text("".join(json.dumps(chat(colour, thing)) + "\n" for colour in COLOURS for thing in THINGS))
    return f"data.train={name}"


def experiment(*words, recipe="dialogue"):
    return Experiment(*load_config(recipe, words))


def chat(run, lines, *words):
    def talk():
        sys.stdin, sys.argv = io.TextIOWrapper(io.BytesIO(lines.encode())), ["samerun", "chat", run, *words]
        main()

    outcome = forked(talk)
    assert outcome.code == 0, outcome.err
    return outcome.out.splitlines()


def plain_reply(folder, said, kind=transformers.AutoModelForCausalLM):
    """From transformers alone."""
    reader, own = transformers.AutoTokenizer.from_pretrained(folder), Path(folder, "decoder_tokenizer")
    writer = transformers.AutoTokenizer.from_pretrained(own) if own.exists() else reader
    talker = kind.from_pretrained(folder)
    messages = [{"role": "user", "content": said}]
    prompt = reader.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    tokens = talker.generate(prompt, max_new_tokens=20)[0, 1 if talker.config.is_encoder_decoder else prompt.shape[1] :]
    return writer.decode(tokens).strip()
