"""The diffusion recipe, with real diffusers classes at a tiny size."""

import json
import shutil
from pathlib import Path

import datasets
import diffusers
import numpy as np
import pictures
import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
from pictures import assert_same_picture, first_noise
from PIL import Image
from processes import refuse, succeed
from tiny_recipes import saved_pipeline

from samerun.checkpoint.format import Checkpoint
from samerun.data.collate import collate

FEW = ["sampling.steps=2", "sampling.count=1"]
NEW = ["data.image_size=8", "model.channels=[8,16]", *FEW]


def with_outlines():
    for file in Path("photos").glob("*/*"):
        pictures.save(Image.open(file).convert("L"), Path("outlines", *file.parts[1:]))
    return "data.control=outlines"


def built(*words):
    return talkers.experiment(*words, recipe="diffusion")


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
def test_the_latent_loss_is_that_of_a_plain_diffusers_loop(prediction):
    experiment = built(
        pictures.class_folders(each=2), saved_pipeline(), f"model.prediction={prediction}", "data.valid_fraction=0"
    )
    batch = collate([experiment.train[at] for at in (0, 2, 4)]) | {"is_conditioned": torch.tensor([True, False, True])}
    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    spread = stock.vae.encode(batch["image"]).latent_dist
    latents = (spread.mean + spread.std * batch["vae_noise"]) * stock.vae.config.scaling_factor
    drawn = latents, batch["noise"], batch["time"]
    text = stock.encode_prompt(["blue", "", "red"], "cpu", 1, False)[0]
    guess = stock.unet(stock.scheduler.add_noise(*drawn), batch["time"], text).sample
    expected = F.mse_loss(guess, batch["noise"] if prediction == "noise" else stock.scheduler.get_velocity(*drawn))
    torch.testing.assert_close(experiment.parts["model"].train().loss(batch), expected)


@pytest.mark.parametrize("trains", ["unet", "lora", "controlnet"])
def test_checkpoints_hold_only_what_trains_and_plain_diffusers_draws_what_predict_does(trains):
    words = [
        pictures.class_folders(each=3),
        saved_pipeline(),
        *FEW,
        "train.steps=3",
        "train.lr=0.01",
        "handlers.ema.decay=0.5",
    ]
    words += {"unet": ["model.prediction=velocity"], "lora": ["model.lora.rank=2", "model.lora.alpha=9"]}.get(
        trains
    ) or [with_outlines()]
    succeed("train", "diffusion", *words, "run_dir=run")
    saved = Checkpoint.open(toys.checkpoint("run", 3)).section("model")
    assert {name.split(".")[0] for name in saved} == {trains.replace("lora", "unet")}
    assert all("lora_" in name for name in saved) == (trains == "lora")
    timers = {"time/vae", "time/text_encoder", *["time/controlnet"] * (trains == "controlnet")}
    assert timers <= json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0]).keys()

    pictures.save(pictures.square("red", 7)[0], "outline.png")
    given = ["--data", "outline.png"] * (trains == "controlnet")
    succeed("predict", "run", "sampling.prompts=say red, cat", *given, "--out", "drawn", "--weights", "final")
    assert json.loads(Path("drawn/metadata.jsonl").read_text()) == {
        "file_name": "00000-000.png",
        "text": "say red, cat",
    }
    succeed("export", "run", "--out", "whole", "--weights", "final")

    def draw(pipeline):
        image = {"image": Image.open("outline.png")} if "controlnet" in pipeline.components else {}
        return pipeline(
            "say red, cat", latents=first_noise(4, 8, 8), num_inference_steps=2, output_type="np", **image
        ).images[0]

    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    with pytest.raises(AssertionError):
        assert_same_picture("drawn/00000-000.png", draw(stock))
    if trains == "lora":
        stock.load_lora_weights("run/model")
    elif trains == "controlnet":
        controlnet = diffusers.ControlNetModel.from_pretrained("run/model")
        stock = diffusers.StableDiffusionControlNetPipeline.from_pretrained("base", controlnet=controlnet)
    else:
        stock = diffusers.DiffusionPipeline.from_pretrained("run/model")
    assert_same_picture("drawn/00000-000.png", draw(stock))
    shutil.rmtree("base")
    assert_same_picture("drawn/00000-000.png", draw(diffusers.DiffusionPipeline.from_pretrained("whole")))


@pytest.mark.parametrize(
    ("reads", "words"), [("image", []), ("both", ["model.use_image_encoder=true", "model.dtype=bfloat16"])]
)
def test_a_frozen_image_encoder_conditions_the_u_net(reads, words):
    words = [pictures.class_folders(each=2), saved_pipeline(reads), *words, *FEW, "model.lora.rank=2", "train.steps=1"]
    succeed("train", "diffusion", *words, "run_dir=run")
    assert "time/image_encoder" in Path("run/metrics.jsonl").read_text()
    assert "is conditioned on an image" in refuse("predict", "run", "--out", "drawn")
    for colour in ("red", "blue"):
        succeed(
            "predict",
            "run",
            "sampling.prompts=cat" if reads == "both" else "sampling.seed=0",
            "--data",
            f"photos/{colour}/{colour}0.png",
            "--out",
            colour,
        )
    assert Path("red/00000-000.png").read_bytes() != Path("blue/00000-000.png").read_bytes()


def test_a_new_model_learns_to_draw_the_class_asked_for():
    for name, shade in {"dark": 30, "light": 220}.items():
        for number in range(6):
            pictures.save(np.full((5 + number, 9), shade, np.uint8), f"photos/{name}/{number}.png")
    words = ["data.train=photos", *NEW, "data.image_size=4", "sampling.count=3", "sampling.guidance=1", "train.lr=0.01"]
    succeed(
        "train",
        "diffusion",
        *words,
        "train.steps=80",
        "handlers.ema.decay=0.8",
        "train.evaluate_every=50%",
        "run_dir=run",
    )
    assert succeed("evaluate", "run", "--json").json() == {"loss": min(toys.curve("run", "valid/loss"))}
    succeed("predict", "run", "--out", "drawn", "--weights", "final", "--procs", 2)
    drawn = np.array(
        [[Image.open(file) for file in sorted(Path("drawn", name).iterdir())] for name in ("dark", "light")]
    )
    assert drawn[0].mean() < 70
    assert drawn[1].mean() > 180
    grid = np.asarray(Image.open(Path("run", toys.curve("run", "samples")[-1]["image"])), float)
    cells = np.pad(grid[:, -104:, 0], (0, 4)).reshape(2, 36, 3, 36)  # to the right of the labels
    np.testing.assert_allclose(cells[:, :32:8, :, :32:8].swapaxes(1, 2), drawn, atol=1)
    assert "Did you mean 'dark'?" in refuse("predict", "run", "sampling.prompts=drak", "--out", "other")


def test_a_new_model_without_classes_is_a_pipeline_of_diffusers_that_can_be_trained_further():
    succeed("train", "diffusion", *NEW, "data.condition=none", "data.valid_fraction=0", "train.steps=2", "run_dir=run")
    assert diffusers.DiffusionPipeline.from_pretrained("run/model")(num_inference_steps=2).images[0].size == (8, 8)
    again = built("model.name=run/model").parts["model"].state_dict()
    toys.assert_identical({name.replace(".", "/", 1): each for name, each in again.items()}, toys.weights("run"))


@pytest.mark.parametrize("kind", ["new", pytest.param("controlnet", marks=pytest.mark.long)])
def test_it_is_the_same_run_however_it_is_run(kind, monkeypatch):
    words = ["diffusion", pictures.class_folders(each=4), "data.flip=true", "data.valid_fraction=0.25"]
    words += NEW if kind == "new" else [saved_pipeline(), with_outlines(), *FEW]
    pictures.assert_same_however_it_is_run(words, monkeypatch, ["shard=false" if kind == "new" else "shard=true"])
    grids = [[file.read_bytes() for file in sorted(Path(run).glob("samples/*/*"))] for run in ("whole", "cut")]
    assert grids[0] == grids[1] != []


def test_captions_come_from_any_of_three_files_and_a_missing_one_is_named():
    pictures.class_folders(each=1), talkers.saved_bert()
    Path("photos/red/red0.txt").write_bytes("say réd\r\n".encode("utf-16"))
    Path("photos/metadata.csv").write_text("File_Name;Caption\nblue\\blue0.png;say blue, again\n")
    words = ["data.train=photos", "model.text_encoder=bert", "data.valid=photos", *NEW]
    assert "1 of the 3 images have no caption: green0.png" in refuse("train", "diffusion", *words)
    Path("photos/metadata.jsonl").write_text('{"file_name": "./green/green0.png", "text": "hat"}\n')
    samples = built(*words).train
    assert [samples.request(at).prompt for at in range(3)] == ["say blue, again", "hat", "say réd"]
    succeed("train", "diffusion", *words, "train.steps=1", "run_dir=run")
    Path("prompts.txt").write_text("say red\n\nsay cat\n")
    succeed("predict", "run", "--data", "prompts.txt", "--out", "drawn")
    assert len(list(Path("drawn").glob("*.png"))) == 2


def test_what_is_left_out_of_the_captions_and_images_is_noted():
    pictures.class_folders(each=1), pictures.save(np.zeros((8, 16), np.uint8), "photos/wide.png")
    long = " ".join(["red"] * 11)  # 13 tokens
    rows = [("red/red0.png", "cat"), ("red/red0.png", long), ("gone.png", "hat"), ("blue/blue0.png", long[4:])]
    lines = [
        json.dumps({"file_name": name, "text": text} | ({"weight": 2} if text == "cat" else {})) for name, text in rows
    ]
    Path("photos/metadata.jsonl").write_text("\n".join(lines))
    for name, text in {"blue/blue0": "sky", "green/green0": "", "wide": "hat", "README": "mine"}.items():
        Path(f"photos/{name}.txt").write_text(text)
    Path("photos/red/metadata.csv").touch()
    words = ["diffusion", "data.train=photos", "data.valid_fraction=0"]
    assert pictures.noted(*words, saved_pipeline()) == [
        "Captions whose field 'weight' is not read: 1 (photos/metadata.jsonl, line 1)",
        "Captions left out, since their image has another: 2 (first: photos/metadata.jsonl, line 1)",
        "Captions left out, since they have no readable image: 1 (photos/metadata.jsonl, line 3)",
        "Text files left out, since no readable image has their name: 1 (photos/README.txt)",
        "Metadata files left out, since they are not at the top of the folder: 1 (photos/red/metadata.csv)",
        "Images resized to cover 16 by 16 pixels: 1 (photos/wide.png)",
        "Images cropped in the middle to 16 by 16 pixels: 1 (photos/wide.png)",
        "Captions cut to the text encoder's 12 tokens: 1 (photos/red/red0.png)",
        "Images whose caption is empty: 1 (photos/green/green0.png)",
    ]
    assert "Captions replaced by data.caption: 3" in pictures.noted(*words, "model.name=base", "data.caption=cat")[-1]
    unnamed = pictures.noted(*words, "model.name=base", pictures.class_folders("plain", each=1))
    assert unnamed == [
        "Images captioned with their folder's name, since none has a caption: 3 (first: plain/blue/blue0.png)"
    ]
    assert "Captions not used, since data.condition=none: 3" in pictures.noted(*words, "data.condition=none")[-1]


def test_a_data_set_with_a_column_of_images_gives_the_samples_that_its_files_do():
    pictures.class_folders(each=2)
    files = sorted(Path("photos").glob("*/*"))
    for file in files:
        file.with_suffix(".txt").write_text(f"say {file.parent.name}")
    columns = {"image": list(map(str, files)), "text": [f"say {file.parent.name}" for file in files]}
    rows = datasets.Dataset.from_dict(columns | {"label": [0, 0, 1, 1, 2, 2], "score": [0.5] * 6})
    labels = datasets.ClassLabel(names=["../blue", "green", "red"])
    rows = rows.cast_column("image", datasets.Image()).cast_column("label", labels)
    datasets.DatasetDict(train=rows, validation=rows.select([2, 3])).save_to_disk("saved")
    words = [saved_pipeline(), "data.valid=saved"]
    ours, theirs = built("data.train=saved", *words), built("data.train=photos", *words)
    assert (len(ours.train), len(ours.valid)) == (6, 2)
    for row in range(6):
        for key in ("image", "tokens"):
            torch.testing.assert_close(ours.train[row][key], theirs.train[row][key], rtol=0, atol=0)
    assert "Rows whose column 'score' is not read: 6 (first: saved, row 1)" in pictures.noted(
        "diffusion", "data.train=saved"
    )
    assert built("data.train=saved", *NEW).parts["preprocessing"]["classes"] == ["%2E.%2Fblue", "green", "red"]
    rows.remove_columns("image").save_to_disk("texts"), rows.to_parquet("rows/train.parquet")
    assert "has no column of images" in refuse("train", "diffusion", "data.train=texts")
    assert "rows:train" in refuse("train", "diffusion", "data.train=rows/train.parquet")
    assert len(built("data.train=rows:train", "data.valid_fraction=0", *NEW).train) == 6


def test_adapters_on_all_linear_layers_with_dropout_load_in_diffusers():
    words = [pictures.class_folders(each=2), saved_pipeline(), *FEW, "train.steps=2", "train.lr=0.01"]
    words += ["model.lora.rank=2", "model.lora.targets=all-linear", "model.lora.dropout=0.5", "data.valid_fraction=0"]
    experiment = built(*words)
    batch, model = collate([experiment.train[0]]), experiment.parts["model"]
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter)
    assert model.train().loss(batch) != model.loss(batch)
    assert model.eval().loss(batch) == model.loss(batch)
    succeed("train", "diffusion", *words, "run_dir=run")
    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    assert len(toys.weights("run")) == 2 * sum(isinstance(each, torch.nn.Linear) for each in stock.unet.modules())
    succeed("predict", "run", "sampling.prompts=cat", "--out", "drawn", "--weights", "final")
    stock.load_lora_weights("run/model")
    drawn = stock("cat", latents=first_noise(4, 8, 8), num_inference_steps=2, output_type="np").images[0]
    assert_same_picture("drawn/00000-000.png", drawn)


def test_a_revision_picks_the_pipeline_or_the_text_encoder(monkeypatch):
    """From the Hub's cache, where a commit needs no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = pictures.class_folders(each=2)
    saved_pipeline(), talkers.saved_bert()
    for name in ("base", "bert"):
        shutil.copytree(name, f"hub/models--org--{name}/snapshots/{'a' * 40}")
        Path(f"hub/models--org--{name}/refs").mkdir()
        Path(f"hub/models--org--{name}/refs/v2").write_text("a" * 40)
    for words in (["model.text_encoder=org/bert", *NEW], ["model.name=org/base", *FEW]):
        assert "Cannot load" in refuse("train", "diffusion", data, *words)
        succeed("train", "diffusion", data, *words, "model.revision=v2", "train.steps=1", "data.valid_fraction=0")
    shutil.rmtree("hub")
    succeed("predict", "runs/latest", "sampling.prompts=cat", "--out", "drawn")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.lora.rank=2"], "need a pretrained pipeline"),
        (["model.revision=v2"], "Name one in model.name"),
        (["data.caption=a cat"], "cannot read captions"),
        (["data.image_size=9", "model.channels=[8,8]"], "multiples of 2"),
        (["model.name=photos"], "not a whole pipeline"),
        (["model.name=base", "data.control=photos/red"], "have no conditioning image"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message):
    Path("base").mkdir()
    assert message in refuse("train", "diffusion", pictures.class_folders(each=2), *words)


@pytest.mark.parametrize("prediction", ["noise", "velocity"])
@pytest.mark.parametrize("steps", [61, 150, 600])
def test_any_number_of_steps_draws_from_the_distribution_that_a_perfect_model_knows(prediction, steps):
    experiment = built(*NEW, f"model.prediction={prediction}", f"sampling.steps={steps}", "data.condition=none")
    model = experiment.parts["model"]

    def perfect(noisy, times, conditions):  # for pixels that are normal with a deviation of 0.3
        share = model.process.alphas_cumprod[times[0]]
        variance = 0.09 * share + 1 - share
        clean, noise = noisy * 0.09 * share.sqrt() / variance, noisy * (1 - share).sqrt() / variance
        return noise if prediction == "noise" else share.sqrt() * noise - (1 - share).sqrt() * clean

    model.forward, start = perfect, first_noise(1, 40, 40)
    drawn = model.generate({"noise": start}, experiment.config.sampling) / 127.5 - 1
    assert drawn.std() / start.std() == pytest.approx(0.3, rel=0.06)


def test_a_run_within_its_data_does_not_take_its_samples_for_data():
    words = ["train", "diffusion", pictures.class_folders(each=2), *NEW, "train.steps=1", "run_dir=photos/run"]
    succeed(*words)
    assert "already finished" in succeed(*words).err
