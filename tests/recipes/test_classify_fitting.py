"""What a classifier's model gets: pairs of texts, and texts and images that had to be fitted to it."""

from pathlib import Path

import pandas as pd
import pictures
import pytest
import talkers
import torch
import transformers
from processes import succeed

import samerun as sr

PAIRS = [(f"say {one} cat", f"{other} again") for one in talkers.COLOURS[:3] for other in talkers.COLOURS[:3]]
PAIRS += [("red " * 9 + "cat", "blue " * 5 + "hat"), ("red cat", ""), ("", "red cat")]
KEYS = ["data.train=pairs.csv", "data.target=label", "data.text=first", "data.valid_fraction=0", "data.max_length=12"]


@pytest.fixture(autouse=True)
def _pairs(_in_scratch_folder):
    rows = [f"{first},{second},{'ab'[at % 2]}\n" for at, (first, second) in enumerate(PAIRS)]
    Path("pairs.csv").write_text("first,second,label\n" + "".join(rows))


def built(*words):
    return talkers.experiment(*KEYS, *words, recipe="classify")


def stock_tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.padding_side = "right"
    firsts, seconds = map(list, zip(*PAIRS, strict=True))
    return tokenizer(firsts, seconds, truncation=True, max_length=12, padding=True, return_tensors="pt")


@pytest.mark.parametrize("folder", ["bert", "base"])
def test_a_pair_has_the_stock_tokenizers_tokens(folder):
    name = talkers.saved_bert() if folder == "bert" else talkers.saved()
    loader = built(name, "data.text_pair=second").parts["train"]
    torch.testing.assert_close(loader.collate_fn(loader.dataset)[0], dict(stock_tokens(folder)))


def test_predictions_for_pairs_are_those_of_transformers():
    succeed("train", "classify", *KEYS, talkers.saved_bert(), "data.text_pair=second", "train.lr=0.01", "run_dir=run")
    pd.read_csv("pairs.csv")[["second", "first"]].to_csv("new.csv", index=False)
    succeed("predict", "run", "--data", "new.csv", "--out", "out.csv")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
    expected = model(**stock_tokens("bert")).logits.softmax(1)[:, 0].tolist()
    assert pd.read_csv("out.csv").probability_a.tolist() == pytest.approx(expected, abs=1e-6)
    assert abs(expected[0] - expected[1]) > 1e-5  # which differ only in their second text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["data.text_pair=first"], "in both data.text and data.text_pair"),
        (["data.text_pair=label"], "in both data.target and data.text_pair"),
        (["data.text_pair=secnod"], "Did you mean 'second'"),
        (["data.text_pair=second", "data.text=null"], "Name the first"),
    ],
)
def test_a_wrong_second_column_is_refused(words, cause):
    with pytest.raises(sr.SamerunError, match=cause):
        built(talkers.saved_bert(), *words)


@pytest.mark.parametrize(
    ("words", "count", "line"),
    [
        ([], 0, None),  # the longest has exactly 12 tokens
        (["data.max_length=11"], 1, 11),
        (["data.max_length=11", "data.valid=pairs.csv"], 2, 11),
        (["data.text_pair=second"], 1, 11),
        (["data.text_pair=second", "data.max_length=7"], 10, 2),
    ],
)
def test_texts_that_are_cut_are_counted_at_every_start(words, count, line):
    name = talkers.saved_bert()
    for _ in ("measured", "from the cache"):
        noted = built(name, *words).changes
        cut = [(each["count"], each["first"]) for each in noted if "data.max_length" in each["what"]]
        assert cut == [(count, f"{Path('pairs.csv').absolute()}, line {line}, column 'first'")] * bool(count)


def test_images_that_are_stretched_are_counted():
    words = [pictures.class_folders(each=3), "data.image_size=16", "data.valid_fraction=0"]  # 16 to 18 pixels high
    (stretched,) = [
        each for each in talkers.experiment(*words, recipe="classify").changes if "stretched" in each["what"]
    ]
    assert (stretched["count"], Path(stretched["first"]).name) == (6, "blue1.png")


def test_inspect_and_train_both_show_them():
    words = ["classify", *KEYS, talkers.saved_bert(), "data.max_length=11", "train.steps=1"]
    for command in ("inspect", "train"):
        outcome = succeed(command, *words)
        (line,) = [line for line in (outcome.out + outcome.err).splitlines() if "cut to 11 tokens" in line]
        assert "pairs.csv, line 11" in line
