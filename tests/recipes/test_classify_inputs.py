"""`classify` on images and text, and with several targets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pictures
import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
import transformers
from PIL import Image
from processes import refuse, succeed
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

QUICK = ["train.batch_size=8", "train.epochs=12", "train.evaluate_every=100%"]


def built(*words):
    return talkers.experiment(*words, recipe="classify")


def predicted(run, data, *words):
    succeed("predict", run, "--data", data, "--out", "out.csv", *words)
    return pd.read_csv("out.csv", dtype={"id": str})


def test_a_cnn_learns_class_folders_and_predicts_for_a_folder_or_a_table_of_its_files():
    words = [pictures.class_folders(), *QUICK]
    Path("photos/LICENSE").write_text("free")
    Path("photos/red/broken.jpg").write_text("oops")
    assert "photos/red/broken.jpg (it is not an image)" in refuse("train", "classify", *words)
    assert not Path("runs").exists()
    outcome = succeed("train", "classify", *words, "data.on_error=skip", "run_dir=run")
    assert "LICENSE" in outcome.err
    facts = succeed("inspect", "run/config.yaml", "--json").json()["train"]
    assert (facts["skipped"], facts["classes"]) == (1, {"label": ["blue", "green", "red"]})
    assert succeed("evaluate", "run", "--json").json()["accuracy"] == 1
    for name, colour in {"b.jpg": "red", "a.bmp": "blue"}.items():
        pictures.save(pictures.square(colour, 999, (40, 31))[0], f"new/{name}")
    Path("list.csv").write_text("path\nnew/b.jpg\nnew\\a.bmp\n")
    assert predicted("run", "new")[["file", "label"]].to_numpy().tolist() == [["a.bmp", "blue"], ["b.jpg", "red"]]
    Path("new/c.png").write_text("oops")
    assert len(predicted("run", "new")) == 2
    assert predicted("run", "list.csv")["label"].tolist() == ["red", "blue"]


def test_a_class_folder_may_have_a_name_that_means_no_value_in_a_table():
    words = pictures.class_folders(each=3)
    Path("photos/red").rename("photos/NA")
    facts = succeed("inspect", "classify", words, "data.valid_fraction=0", "--json").json()["train"]
    assert (facts["examples"], facts["classes"]) == (9, {"label": ["NA", "blue", "green"]})


def test_images_with_two_weighted_targets_give_the_same_run_however_it_is_run(monkeypatch):
    pictures.class_folders()
    files = sorted(Path("photos").glob("*/*"))
    rows = [
        f"{file.with_suffix('')},{file.parent.name},{['odd', 'even', 'even', ''][at % 4]}"
        for at, file in enumerate(files)
    ]
    Path("labels.csv").write_text("\n".join(["name,colour,turn", *rows]))
    words = ["classify", "data.train=labels.csv", "data.image=name", "data.target=[colour,turn]", "model.dropout=0"]
    words += ["model.class_weights=balanced", "model.label_smoothing=0.1", "data.valid_fraction=0.3"]
    pictures.assert_same_however_it_is_run(words, monkeypatch)


def two_targets(count=90):
    rng = np.random.RandomState(0)
    x = rng.normal(size=(count, 2))
    noisy = x + rng.normal(0, 0.7, x.shape)
    table = pd.DataFrame({"id": [f"{n:03}" for n in range(count)], "x": x[:, 0], "z": x[:, 1]})
    table["root"], table["vowel"] = (
        np.array(list("abc"))[np.digitize(noisy[:, 0], [0, 1])],
        np.where(noisy[:, 1] > 0.5, "u", "o"),
    )
    table.to_csv("table.csv", index=False)
    return table


def test_each_target_has_scikit_learns_metrics_and_the_score_weighs_their_recalls():
    table = two_targets()
    words = ["data.train=table.csv", "data.valid=table.csv", "data.target=[root, vowel]", "model.score_weights.root=2"]
    succeed("train", "classify", *words, *QUICK, "checkpoints.best=score", "run_dir=run")
    found, guesses, recalls = succeed("evaluate", "run", "--json").json(), predicted("run", "table.csv"), []
    for target in ("root", "vowel"):
        truth, guess, shares = table[target], guesses[target], guesses.filter(like=f"probability_{target}_").to_numpy()
        recalls.append(metrics.recall_score(truth, guess, average="macro"))
        expected = {
            "accuracy": metrics.accuracy_score(truth, guess),
            "recall": recalls[-1],
            "f1": metrics.f1_score(truth, guess, average="macro"),
            "roc_auc": metrics.roc_auc_score(pd.get_dummies(truth), shares),
        }
        assert {name: found[f"{target}/{name}"] for name in expected} == pytest.approx(expected)
        assert found[f"{target}/confusion"] == metrics.confusion_matrix(truth, guess).tolist()
        assert found[f"loss/{target}"] == pytest.approx(metrics.log_loss(truth, shares), rel=1e-5)
    assert found["score"] == pytest.approx((2 * recalls[0] + recalls[1]) / 3)


@pytest.mark.parametrize("given", ["balanced", "{a: 0.5, c: 4}"])
def test_a_weighted_and_smoothed_update_in_micro_batches_is_torchs_on_the_whole_batch(given):
    table = two_targets()
    words = [
        "data.train=table.csv",
        "data.target=root",
        "data.ignore=vowel",
        "data.valid_fraction=0",
        "model.dropout=0",
    ]
    words += [f"model.class_weights={given}", "model.label_smoothing=0.2", "train.batch_size=90", "train.steps=1"]
    words += ["optimizer={name: sgd, weight_decay: 0}", "train.lr=1", "train.max_grad_norm=null"]
    succeed("train", "classify", *words, "runtime.micro_batch_size=7", "run_dir=run")
    start = built(*words)
    model, (x, y) = start.parts["model"], start.train
    balanced = compute_class_weight("balanced", classes=np.array(list("abc")), y=table["root"])
    weights = torch.tensor(balanced if given == "balanced" else [0.5, 1, 4], dtype=torch.float32)
    F.cross_entropy(model(x), y[:, 0], weights, label_smoothing=0.2).backward()
    torch.testing.assert_close(toys.weights("run"), {name: each - each.grad for name, each in model.named_parameters()})


PIXELS = np.random.RandomState(0).randint(0, 256, (12, 6))
PIXEL_TABLES = {
    "no header": (None, lambda at, row: [*row, at % 2], "-1"),
    "no header, label first": (None, lambda at, row: ["ab"[at % 2], *row], "0"),
    "names and an id": (["id", "label", *(f"pixel{n}" for n in range(6))], lambda at, row: [at, at % 2, *row], "label"),
    "a separator at the end": (None, lambda at, row: [*row, at % 2, ""], "-1"),
    "names, and the label by its place": ([*(f"p{n}" for n in range(6)), "y"], lambda at, row: [*row, at % 2], "-1"),
    "numbers for names": ([*range(6), "label"], lambda at, row: [*row, at % 2], "label"),
}


@pytest.mark.parametrize("form", PIXEL_TABLES)
def test_a_table_of_pixels_is_read_with_or_without_a_header(form):
    header, cells, target = PIXEL_TABLES[form]
    rows = [*filter(None, [header]), *(cells(at, row) for at, row in enumerate(PIXELS))]
    Path("pixels.csv").write_text("".join(";".join(map(str, row)) + "\n" for row in rows))
    words = ["data.train=pixels.csv", f"data.target={target}", "data.valid_fraction=0"]
    samples = built(*words, "data.image_shape=[2,3]").train
    images = torch.stack([samples[at][0][0] for at in range(len(samples))])
    torch.testing.assert_close(images, torch.tensor(PIXELS / PIXELS.max()).float().view(12, 1, 2, 3))
    assert samples.y[:, 0].tolist() == [0, 1] * 6
    assert "makes 4 pixels" in refuse("inspect", "classify", *words, "data.image_shape=[2,2]")
    succeed("train", "classify", *words, "data.image_shape=[2,3]", "train.steps=1", "run_dir=run")
    np.savetxt("new.csv", PIXELS, "%d", ",")
    shares = [predicted("run", name).filter(like="probability") for name in ("new.csv", "pixels.csv")]
    assert shares[0].equals(shares[1])
    if target == "label":
        pd.read_csv("pixels.csv", sep=";").iloc[:, ::-1].to_csv("reversed.csv", index=False)
        assert predicted("run", "reversed.csv").filter(like="probability").equals(shares[0])
    elif not header:
        Path("template.csv").write_text("ImageId,Label\n12,\n1,\n")
        labels = predicted("run", "new.csv").iloc[[11, 0], 0].tolist()
        assert predicted("run", "new.csv", "--template", "template.csv")["Label"].tolist() == labels


def test_a_pretrained_image_model_gets_a_new_head_and_transformers_alone_gives_its_predictions():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=12, patch_size=4, num_labels=7, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(
        json.dumps({"size": 12, "image_mean": [0.4] * 3, "image_std": [0.3] * 3})
    )
    assert built(pictures.class_folders(), "model.name=vit").config.train.lr == 5e-5
    succeed("train", "classify", "data.train=photos", "model.name=vit", *QUICK, "train.lr=0.01", "run_dir=run")
    shutil.rmtree("vit")
    ours = predicted("run", "photos/red/red1.png").iloc[0]
    model = transformers.AutoModelForImageClassification.from_pretrained("run/best")
    inputs = transformers.ViTImageProcessorPil.from_pretrained("run/best")(
        Image.open("photos/red/red1.png"), return_tensors="pt"
    )
    theirs = dict(zip(model.config.id2label.values(), model(**inputs).logits.softmax(1)[0].tolist(), strict=True))
    assert {label: ours[f"probability_{label}"] for label in pictures.COLOURS} == pytest.approx(theirs, abs=1e-5)
    assert ours["label"] == "red"


@pytest.mark.parametrize("kind", ["BERT", "GPT-2"])
def test_a_text_model_learns_a_column_and_transformers_alone_gives_its_predictions(kind):
    rows = [
        f"say {colour} {thing}{' again' * (at % 3)},{colour}"
        for colour in talkers.COLOURS[:3]
        for at, thing in enumerate(talkers.THINGS)
    ]
    Path("texts.csv").write_text("\n".join(["note,colour", *rows * 2, ",red"]))
    model = talkers.saved_bert() if kind == "BERT" else talkers.saved("GPT2")
    succeed(
        "train",
        "classify",
        "data.train=texts.csv",
        "data.target=colour",
        model,
        *QUICK,
        "train.lr=0.01",
        "train.epochs=25",
        "run_dir=run",
    )
    ours = predicted("run", "texts.csv")
    assert ours["colour"][:12].tolist() == [row.split(",")[1] for row in rows]
    (theirs,) = transformers.pipeline("text-classification", "run/best")("say red cat")
    assert theirs == {"label": "red", "score": pytest.approx(ours["probability_red"][0], abs=1e-5)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.train=photos/red"], "no folder for each class"),
        (["data.train=parts"], "are splits of a data set"),
        (["data.train=files.csv", "data.target=y"], "data.image_root=FOLDER"),
        (["data.train=files.csv", "data.target=y", "data.image_root=photos/red"], "red9.png (No such file"),
        (["data.train=table.csv", "data.target=root", "model.name=cnn"], "data.image_shape=[28,28]"),
        (["data.train=table.csv", "data.target=root", "model.name=mpl"], "neither mlp nor cnn"),
        (["data.train=table.csv", "data.target=root", "model.class_weights.d=2"], "names 'd'"),
        (["data.train=table.csv", "data.target=root", "data.folds=3", "data.fold=3"], "numbered from 0"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message):
    (
        two_targets(),
        pictures.class_folders(each=2),
        pictures.class_folders("parts/train", 1),
        pictures.class_folders("parts/val", 1),
    )
    Path("files.csv").write_text("file,y\nred0.png,a\nred9.png,b\n")
    assert message in refuse("train", "classify", *words)


def test_empty_texts_and_lists_in_place_of_a_text_or_a_label_are_reported(monkeypatch):
    monkeypatch.setenv("SAMERUN_CACHE", "texts.jsonl/no-folder")  # texts need no cache
    records = [{"text": f"say {at}", "label": "ab"[at % 2]} for at in range(8)]
    records += [{"label": "a"}, {"text": ["say", "red"], "label": "b"}, *[{"text": "red", "label": ["a", "b"]}] * 2]
    Path("texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = [talkers.saved_bert(), "data.train=texts.jsonl", "data.text=text", "data.target=label"]
    noted = talkers.experiment(*words, "data.valid_fraction=0", recipe="classify").changes
    assert {each["what"]: each["count"] for each in noted} == {
        "labels that hold a list, each taken as one class": 2,
        "texts that are empty or missing": 1,
        "texts that are a list, and are read as it is printed": 1,
    }
