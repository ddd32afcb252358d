"""What `samerun export` writes is opened here by stock transformers, peft and llama.cpp."""

import json
import random
import re
import shlex
import shutil
from pathlib import Path

import gguf
import peft
import pytest
import talkers
import tokenizers
import torch
import transformers
from huggingface_hub import ModelCard
from llama_server import needs_llama_cpp, served
from processes import refuse, succeed
from safetensors.torch import load_file, save_file

from samerun.recipes.language import template

BRIEF = ("run_dir=run", "train.steps=2", "data.valid_fraction=0")
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TEXTS = ["say red cat", "It's 12345,67 o'CLOCK\n\n  café 猫 😀  x", "a/b\r\n\t1  2", "helloWorld I'LL</s> go</s>on"]


def train(*words):
    succeed("train", "dialogue", talkers.echoes(), *BRIEF, *words)


def logits_of(model, tokens=(0, 5, 300, 17, 40)):
    with torch.no_grad():
        return model.eval()(torch.tensor([tokens])).logits[0].float()


def opened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def test_a_lora_run_exports_as_a_merged_model_an_adapter_and_gguf():
    base = talkers.saved(num_key_value_heads=1, initializer_range=0.2)  # with no template, so that tokens are added
    train(base, "model.lora.rank=2", "train.lr=0.05")
    for words in ("merged", "adapter --adapter", "half --dtype bfloat16", "model.gguf", "half.gguf --dtype bf16"):
        succeed("export", "run", "--out", *words.split())
    expected = logits_of(opened("merged"))
    assert not torch.allclose(expected[:, :300], logits_of(opened("base"))[:, :300], atol=0.01)

    assert not list(Path("adapter").glob("model*.safetensors"))
    torch.testing.assert_close(logits_of(peft.AutoPeftModelForCausalLM.from_pretrained("adapter")), expected)
    assert opened("half").dtype == torch.bfloat16
    rounded = {name: each.bfloat16() for name, each in load_file("merged/model.safetensors").items()}
    torch.testing.assert_close(load_file("half/model.safetensors"), rounded, rtol=0, atol=0)

    torch.testing.assert_close(logits_of(opened(".", gguf_file="model.gguf")), expected)
    template = gguf.GGUFReader("model.gguf").get_field("tokenizer.chat_template").contents()
    assert template == transformers.AutoTokenizer.from_pretrained("merged").chat_template
    assert {each.tensor_type.name for each in gguf.GGUFReader("half.gguf").tensors} == {"BF16", "F32"}
    assert "exists, and is not overwritten" in refuse("export", "run", "--out", "model.gguf")
    assert "Leave --adapter out" in refuse("export", "run", "--out", "other.gguf", "--adapter")


def test_what_cannot_be_exported_is_refused_and_leaves_nothing():
    base = talkers.saved("GPT2")
    saved = load_file("base/model.safetensors")
    saved["transformer.wpe.weight"][-1] = 1e6
    save_file(saved, "base/model.safetensors", {"format": "pt"})
    train(base)
    before = set(Path().iterdir())
    assert re.search("Llama family .* is a GPT2LMHeadModel", refuse("export", "run", "--out", "model.gguf"))
    assert "has trained no adapter" in refuse("export", "run", "--out", "out", "--adapter")
    assert "Did you mean 'float16'?" in refuse("export", "run", "--out", "out", "--dtype", "flaot16")
    assert "wpe.weight has values that are too large" in refuse("export", "run", "--out", "out", "--dtype", "float16")
    assert set(Path().iterdir()) == before


def test_the_command_on_a_model_card_repeats_the_run():
    rows = "".join(f"{at % 7},secret-{at}x,{at % 5},{'<b>|`' if at % 2 else 'no'}\n" for at in range(60))
    Path("my table.csv").write_text("x,id,007,la|bel\n" + rows)
    words = ["data.train=my table.csv", "data.target=la|bel", "data.categorical=007", "train.epochs=2"]
    words += ["handlers.ema=true", "train.max_grad_norm=null", "model.hidden=[]", "optimizer.amsgrad=true"]
    succeed("train", "classify", *words, "run_dir=run")
    succeed("export", "run", "--out", "out")
    card = ModelCard.load("out/README.md")
    assert card.data.tags == ["samerun", "classify"]
    measured = succeed("evaluate", "run", "--json").json()
    for text in ("Training: 54 examples", f"| `loss` | `{measured['loss']:.6g}` |", r"| `data.target` | `la\|bel` |"):
        assert text in card.text
    assert "secret" not in card.text
    assert str(Path.cwd()) not in card.text
    repeat = shlex.split(re.search("```sh\n(.*)\n```", card.text)[1])
    assert len(repeat) == 3 + len(words)
    succeed(*repeat[1:])
    assert Path("runs/latest/best/model.safetensors").read_bytes() == Path("run/best/model.safetensors").read_bytes()


def test_a_card_names_the_recipe_as_it_was_opened_and_the_weights_that_the_run_began_with():
    shutil.copytree(Path(__file__).parents[2] / "examples" / "own_recipe", "own")
    succeed("train", "own/config.yaml", "train.steps=2", "run_dir=first")
    succeed("train", "own/config.yaml", "train.steps=2", "run_dir=run", "--init-from", "first")
    succeed("export", "run", "--out", "out", "--recipe", "own/spirals.py:build")
    card = Path("out/README.md").read_text()
    assert "trained on from the weights in `first`." in card
    succeed(*shlex.split(re.search("```sh\n(.*)\n```", card)[1])[1:])
    assert Path("runs/latest/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def sentencepiece_tokenizer(legacy):
    """As Llama 2 and Mistral have."""
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator([*TEXTS[:1], *talkers.COLOURS, "again hello World on"], 60, 1, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    pieces = dict.fromkeys(["<s>", "</s>", "<unk>", *(f"<0x{at:02X}>" for at in range(256)), *learned["vocab"]])
    vocabulary, merges = {piece: at for at, piece in enumerate(pieces)}, list(map(tuple, learned["merges"]))
    template = "{{ bos_token }}" + TEMPLATE
    return transformers.LlamaTokenizer(vocabulary, merges, legacy=legacy, add_bos_token=True, chat_template=template)


def byte_tokenizer(pattern):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = talkers.tokenizer(TEMPLATE)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
    return tokenizer


def llama_3_pattern():
    from transformers.convert_slow_tokenizer import TikTokenConverter

    return TikTokenConverter().pattern


FAMILY = {
    "added tokens": ("Llama", {"num_key_value_heads": 1, "head_dim": 8, "attention_bias": True}, talkers.tokenizer),
    "Llama 3": (
        "Llama",
        {"rope_parameters": LLAMA_3 | {"rope_theta": 5e5, "original_max_position_embeddings": 16}, "mlp_bias": True},
        lambda: byte_tokenizer(llama_3_pattern()),
    ),
    "Llama 2": (
        "Llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}, "tie_word_embeddings": True},
        lambda: sentencepiece_tokenizer(legacy=True),
    ),
    "no roles": ("Llama", {}, lambda: talkers.tokenizer(template.bare(talkers.tokenizer(), "\n", has_encoder=False))),
    "Mistral": ("Mistral", {}, lambda: sentencepiece_tokenizer(legacy=False)),
}


def assert_llama_cpp_agrees(file, folder, questions, most_tokens, tolerance=1e-3):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), opened(folder, dtype=torch.float32)
    with served(file) as post:
        for question in questions:
            messages = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            text = post("/apply-template", messages=messages)["prompt"]
            assert post("/tokenize", content=text, add_special=True)["tokens"] == prompt
            reply = model.generate(torch.tensor([prompt]), max_new_tokens=most_tokens, do_sample=False)[
                0, len(prompt) :
            ]
            answer = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=most_tokens)
            expected = tokenizer.decode(reply, skip_special_tokens=True)
            assert answer["choices"][0]["message"]["content"].strip() == expected.strip()
            likeliest = post("/completion", prompt=prompt, n_predict=1, n_probs=5, grammar='root ::= "a"')
            ranked = likeliest["completion_probabilities"][0]["top_logprobs"]
            ours = logits_of(model, prompt)[-1].log_softmax(0)[[each["id"] for each in ranked]]
            assert [each["logprob"] for each in ranked] == pytest.approx(ours.tolist(), abs=tolerance)
    return expected


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize("name", FAMILY)
def test_llama_cpp_gives_the_reply_that_transformers_gives(name):
    kind, options, tokenizer = FAMILY[name]
    talkers.saved(kind, **options, initializer_range=0.1)
    tokenizer().save_pretrained("base")
    train("model.name=base", "train.steps=150", "train.lr=0.01", "train.batch_size=8")
    succeed("export", "run", "--out", "model.gguf")
    questions = [*TEXTS, *(f"say {colour} hat" for colour in random.Random(0).sample(talkers.COLOURS, 3))]
    assert assert_llama_cpp_agrees("model.gguf", "run/model", questions, 12).strip() == questions[-1][4:]


@pytest.mark.long
@needs_llama_cpp
def test_llama_cpp_gives_the_reply_of_a_real_chat_model_after_lora():
    try:
        transformers.AutoConfig.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the hub is out of reach")
    train(f"model.name={name}", "model.lora.rank=4", "train.batch_size=4")
    for out in ("model.gguf", "merged"):
        succeed("export", "run", "--out", out)
    assert ModelCard.load("merged/README.md").data.base_model == name
    questions = [*TEXTS[:3], "Name three rivers of Europe, and say why 2024 was a leap year."]
    assert len(assert_llama_cpp_agrees("model.gguf", "merged", questions, 40).split()) > 10


def test_a_tokenizer_that_llama_cpp_cannot_imitate_is_refused():
    base = talkers.saved()
    byte_tokenizer(r"\w+|\W").save_pretrained("base")
    train(base)
    assert "would not split text as this model's tokenizer does" in refuse("export", "run", "--out", "model.gguf")
