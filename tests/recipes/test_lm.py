"""The lm recipe."""

import collections
import gzip
import json
import math
from pathlib import Path

import datasets
import pytest
import talkers
import tokenizers
import torch
import toys
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import refuse, succeed
from torch.utils.flop_counter import FlopCounterMode

import samerun as sr
from samerun.config.loading import load_config
from samerun.readers import changes, documents
from samerun.recipes.lm.corpus import Mixture
from samerun.recipes.lm.recipe import build
from samerun.recipes.lm.speed import data_sheet_peak, flops_per_token

TEXTS = [f"say {colour} {thing} again please" for colour in talkers.COLOURS for thing in talkers.THINGS]


def records(texts=TEXTS, name="texts.jsonl"):
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return f"data.train={name}"


def built(*words):
    return talkers.experiment(*words, recipe="lm")


def targets(dataset):
    return [[token for each in dataset[at] for token in each.tokens[1:]] for at in range(len(dataset))]


def test_every_token_is_a_target_once_in_windows_of_one_length():
    model, tokenizer = talkers.saved(), talkers.tokenizer()

    @settings(max_examples=8)
    @given(st.lists(st.text("ab \né", min_size=1).filter(str.strip), min_size=2, max_size=6), st.integers(1, 9))
    def check(texts, length):
        experiment = built(model, records(texts), f"data.max_length={length}", "data.valid_fraction=0.25")
        train, valid = targets(experiment.train.dataset), targets(experiment.valid.dataset)
        assert tokenizer.decode([token for each in train + valid for token in each]) == "</s>".join([*texts, ""])
        assert {len(each) for each in train[:-1] + valid[:-1]} <= {length}

    check()


def test_the_loss_is_the_stock_models_on_each_document_by_itself():
    words = [talkers.saved(initializer_range=0.2), records(), "data.valid=texts.jsonl", "train.epochs=0"]
    succeed("train", "lm", *words, "run_dir=run")
    stock, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("base"), talkers.tokenizer()
    rows = [tokenizer(f"{text}</s>", return_tensors="pt").input_ids for text in TEXTS]
    total = sum(stock(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    expected = total / sum(row.shape[1] - 1 for row in rows)
    assert toys.curve("run", "valid/loss") == pytest.approx([expected])
    assert toys.curve("run", "valid/perplexity") == pytest.approx([math.exp(expected)], rel=1e-5)


def test_a_long_text_gives_the_same_tokens_in_pieces_and_however_it_was_saved(monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_LENGTH", 40)
    text, model = "é\n\n".join(TEXTS) + "\n", talkers.saved()
    Path("folder").mkdir()
    Path("folder/a.txt.gz").write_bytes(gzip.compress(text.encode("cp1252")))
    Path("folder/a.png").write_bytes(b"\x89PNG")
    Path("windows.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    for path in ("folder", "win*.txt"):
        (found,) = targets(built(model, f"data.train={path}", "data.valid_fraction=0").train.dataset)
        assert found == talkers.tokenizer()(f"{text}</s>", add_special_tokens=False).input_ids


def tokens_and_notes(*words):
    with changes.recording() as noted:
        parts = build(load_config("lm", [*words, "data.valid_fraction=0"])[1])
    return targets(parts["train"].dataset), {each["what"]: (each["count"], each["first"]) for each in noted}


def test_all_that_is_left_out_or_changed_is_counted_with_its_first_place_at_every_start(tmp_path):
    rows = [{"text": "say red"}, {"text": " \n"}, {"text": "a</s>b</s>c\r\n", "id": 1}, {"text": ""}]
    rows += [{"text": "say", "prompt": "say blue", "completion": "blue"}, {"train": [], "valid": [{"text": "cat"}]}]
    Path("folder").mkdir()
    Path("folder/a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("folder/empty.txt").touch(), Path("folder/notes.docx").touch(), Path("folder/tool.py").touch()
    file, words = tmp_path / "folder/a.jsonl", (talkers.saved(), "data.train=folder")
    for _ in range(2):
        assert tokens_and_notes(*words)[1] == {
            "files left out, since they are not named as text or records": (2, str(file.with_name("notes.docx"))),
            "documents skipped, since they are blank": (3, f"{file}, line 2"),
            "documents whose Windows line endings or broken characters were replaced": (1, f"{file}, line 3"),
            "end tokens spelled out in a text, which end the document there": (2, f"{file}, line 3"),
            "records of a file's own validation split, which are read like the rest": (1, f"{file}, record 1 of valid"),
            'records with the field "prompt", which is not read': (1, f"{file}, line 5"),
            'records with the field "completion", which is not read': (1, f"{file}, line 5"),
        }


def test_text_that_the_tokenizer_does_not_know_is_counted(tmp_path):
    known = {word: number for number, word in enumerate(["?", "$", "say", *map(str, range(300))])}
    model, words = talkers.saved(), tokenizers.Tokenizer(tokenizers.models.WordLevel(known, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?", eos_token="$").save_pretrained("few")
    found = tokens_and_notes(model, "model.pretrained=false", "model.tokenizer=few", records(["say", "say red cat"]))
    assert found[1] == {"pieces of text that the tokenizer does not know": (2, f"{tmp_path}/texts.jsonl, line 2")}


def test_the_same_records_give_the_same_tokens_and_counts_in_json_lines_parquet_and_a_data_set():
    rows = [{"text": "  say\r\nré\u2028d\n", "id": 1}, {"text": ""}, {"id": 3}, {"text": '\ufeff# {"a": 1}'}]
    Path("rows.jsonl").write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    table = datasets.Dataset.from_list(rows)
    table.to_parquet("rows.parquet"), table.save_to_disk("rows")
    words = talkers.saved(), "data.on_error=skip"
    found = [tokens_and_notes(*words, f"data.train={name}") for name in ("rows.jsonl", "rows.parquet", "rows")]
    for tokens, notes in found:
        assert talkers.tokenizer().decode(tokens[0]) == '  say\nré\u2028d\n</s>\ufeff# {"a": 1}</s>'
        assert [count for count, _ in notes.values()] == [1] * len(found[0][1])


def test_a_data_set_gives_each_key_its_split_and_the_run_follows_the_content():
    model, words = talkers.saved(), ["data.train=sets", "data.valid=sets"]

    def experiment(last):
        texts = {"train": ["say red"], "validation": [last]}
        splits = {name: datasets.Dataset.from_dict({"text": each}) for name, each in texts.items()}
        datasets.DatasetDict(splits).save_to_disk("sets")
        return built(model, *words)

    first, other, again = map(experiment, ["say blue", "say green", "say blue"])
    texts = [talkers.tokenizer().decode(targets(data.dataset)[0]) for data in (first.train, first.valid)]
    assert texts == ["say red</s>", "say blue</s>"]
    assert first.folder().path == again.folder().path != other.folder().path


def test_prompts_with_completions_are_sent_to_the_dialogue_recipe():
    Path("pairs.jsonl").write_text('{"prompt": "say red", "completion": "red"}')
    assert "for the dialogue recipe" in refuse("train", "lm", talkers.saved(), "data.train=pairs.jsonl")


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 9)), min_size=1, max_size=4), st.integers(0, 99))
def test_a_mixture_gives_each_file_its_share_and_repeats_no_window_before_it_must(files, seed):
    counts, weights = zip(*files, strict=True)
    sr.seed(seed)
    drawn, first = collections.Counter(Mixture(counts, weights)), 0
    assert drawn.total() == sum(counts)
    for count, weight in files:
        own = [drawn[at] for at in range(first, first + count)]
        assert abs(sum(own) - sum(counts) * weight / sum(weights)) <= 1
        assert max(own) - min(own) <= 1
        first += count


def test_a_model_from_a_config_learns_and_loads_in_plain_transformers():
    talkers.saved("GPT2")
    Path("base/config.json").rename("shape.json")
    words = ["model.name=shape.json", "model.pretrained=false", "model.tokenizer=base", "model.config.n_layer=1"]
    words += [records(TEXTS * 4), "data.max_length=32", "train.lr=0.01", "train.steps=60", "train.evaluate_every=50%"]
    succeed("train", "lm", *words, "run_dir=run")
    assert toys.curve("run", "valid/perplexity")[-1] < 3
    assert "── Continuation ──" in toys.curve("run", "samples/0")[-1]
    assert succeed("evaluate", "run", "--json").json()["loss"] == pytest.approx(min(toys.curve("run", "valid/loss")))
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    prompt = transformers.AutoTokenizer.from_pretrained("run/model")("say red cat", return_tensors="pt")
    assert talkers.tokenizer().decode(model.generate(**prompt, max_new_tokens=9)[0]) == f"<s>{TEXTS[0]}</s>"
    assert len(model.transformer.h) == 1
    line = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert {"speed/tokens_per_second", "speed/mfu"} <= line.keys()


def test_a_config_keeps_what_it_states_and_derives_again_what_it_derived():
    words = [records(), "model.pretrained=false", "model.config.hidden_size=64", "model.config.num_hidden_layers=3"]
    configs = [built(talkers.saved("Qwen3", head_dim=size), *words).parts["model"].config for size in (8, 16)]
    assert [(each.head_dim, len(each.layer_types)) for each in configs] == [(8, 3), (32, 3)]


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_the_arithmetic_behind_mfu_is_what_torch_counts(kind):
    model, tokens = talkers.model(kind, attn_implementation="eager"), torch.arange(64)[None]
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    assert flops_per_token(model, 64) * 64 == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_each_variant_of_a_card_has_its_own_peak():
    peaks = {"H100 80GB HBM3": 989, "H100 NVL": 835, "H100 PCIe": 756, "H200": 989, "H200 NVL": 835}
    peaks |= {"A100 80GB PCIe": 312, "A10": 125, "L40S": 362, "L40": 181, "L4": 121}
    assert {card: data_sheet_peak(f"NVIDIA {card}") / 1e12 for card in peaks} == peaks


@pytest.mark.parametrize(
    "card", ["RTX A1000 Laptop GPU", "H100 80GB HBM3 MIG 1g.10gb", "A100-SXM4-40GB MIG 3g.20gb", "A10G", "H20"]
)
def test_a_card_does_not_get_the_peak_of_one_with_a_similar_name(card):
    assert data_sheet_peak(f"NVIDIA {card}") is None


@pytest.mark.parametrize("lora", ["null", "2"])
def test_a_killed_mixture_ends_bit_identical_and_two_processes_agree_to_rounding(lora, monkeypatch):
    records(), Path("more.txt").write_text("one two three " * 20)
    words = ["train", "lm", talkers.saved("GPT2", resid_pdrop=0.1), "data.train=[texts.jsonl,more.txt]"]
    words += ["data.weights=[3,1]", "data.max_length=16", "train.epochs=3", "checkpoints.every=2"]
    words += ["runtime.micro_batch_size=3", "optimizer.name=sgd", "train.lr=0.1", f"model.lora.rank={lora}"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 7)
    succeed(*words, "run_dir=two", "--procs", 2)
    torch.testing.assert_close(toys.weights("two"), toys.weights("whole"), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train=null"], "Name the text"),
        (["data.field=txt"], "texts.jsonl, line 1: it has no 'txt'. Did you mean 'text'?"),
        (["data.field=txt", "data.on_error=skip"], "There is no text to learn"),
        (["data.weights=[1,2]"], "give as many in data.weights"),
        (["model.config.hidden_size=8"], "Add model.pretrained=false"),
        (["model.pretrained=false", "model.config.hiden_size=8"], "Did you mean 'hidden_size'?"),
        (["model.pretrained=false", "model.config.num_attention_heads=5"], "not a valid causal model"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message):
    assert message in refuse("train", "lm", talkers.saved(), records(), *words)
