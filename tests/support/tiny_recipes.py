"""Every built-in recipe on each kind of model that it has, small, and otherwise at its defaults."""

import json
import random
from pathlib import Path

import diffusers
import numpy as np
import pictures
import post_training
import talkers
import transformers
from PIL import Image

import samerun as sr

TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved_pipeline(reads="text"):
    """Stable Diffusion for 16 by 16 pixels, conditioned on text, on an image, or with both encoders."""
    sr.seed(0)
    shared = {"block_out_channels": [8, 16], "norm_num_groups": 4, "layers_per_block": 1}
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    parts = {
        "unet": diffusers.UNet2DConditionModel(
            sample_size=8, cross_attention_dim=16, attention_head_dim=2, **blocks, **shared
        ),
        "vae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2, **shared
        ),
        "scheduler": diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1),
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    if reads != "text":
        vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, projection_dim=16, **TINY)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(vision)
    if reads != "image":
        tokenizer = parts["tokenizer"] = talkers.tokenizer()
        tokenizer.model_max_length = 12
        text = transformers.CLIPTextConfig(
            vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, pad_token_id=1, **TINY
        )
        parts["text_encoder"] = transformers.CLIPTextModel(text)
    kind = diffusers.StableDiffusionImageVariationPipeline if reads == "image" else diffusers.StableDiffusionPipeline
    kind(**parts).save_pretrained("base")
    return "model.name=base"


def saved_family(name):
    """SDXL, SD3 or Flux for 16 by 16 pixels."""
    sr.seed(0)
    tokenizer = talkers.tokenizer()
    tokenizer.model_max_length = 12
    marks = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    clip = transformers.CLIPTextConfig(projection_dim=16, **marks, **TINY | {"num_hidden_layers": 2})
    t5 = transformers.T5Config(vocab_size=len(tokenizer), d_model=40, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    shared = {"block_out_channels": [8, 16], "norm_num_groups": 4, "layers_per_block": 1}
    halves = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(**halves, **shared, shift_factor=None if name == "SDXL" else 0.3, scaling_factor=1.5)
    parts = {"vae": vae, "tokenizer": tokenizer, "tokenizer_2": tokenizer}
    sizes = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 40}
    if name == "SDXL":
        unet = diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            cross_attention_dim=32,
            attention_head_dim=2,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 16,
            **shared,
        )
        scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1)
        encoders = transformers.CLIPTextModel(clip), transformers.CLIPTextModelWithProjection(clip)
        made = diffusers.StableDiffusionXLPipeline(
            unet=unet, scheduler=scheduler, text_encoder=encoders[0], text_encoder_2=encoders[1], **parts
        )
    elif name == "Flux":
        made = diffusers.FluxPipeline(
            transformer=diffusers.FluxTransformer2DModel(
                in_channels=16,
                num_single_layers=1,
                pooled_projection_dim=16,
                guidance_embeds=True,
                axes_dims_rope=(2, 2, 4),
                **sizes,
            ),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
            text_encoder=transformers.CLIPTextModel(clip),
            text_encoder_2=transformers.T5EncoderModel(t5),
            **parts,
        )
    else:
        has_t5, widths = name == "SD3", {"caption_projection_dim": 16, "pooled_projection_dim": 32}
        made = diffusers.StableDiffusion3Pipeline(
            transformer=diffusers.SD3Transformer2DModel(8, in_channels=4, out_channels=4, **widths, **sizes),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            text_encoder=transformers.CLIPTextModelWithProjection(clip),
            text_encoder_2=transformers.CLIPTextModelWithProjection(clip),
            text_encoder_3=transformers.T5EncoderModel(t5) if has_t5 else None,
            tokenizer_3=tokenizer if has_t5 else None,
            **parts,
        )
    made.save_pretrained("base")
    return "model.name=base"


def _said(generator, most):
    return " ".join(generator.choices(talkers.COLOURS + talkers.THINGS, k=generator.randint(1, most)))


def chats(most_words=150, count=40):
    """Of many different lengths."""
    generator = random.Random(0)
    turns = [
        [{"role": role, "content": _said(generator, most_words)} for role in ("user", "assistant")]
        for _ in range(count)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    return "data.train=chats.jsonl"


def documents(most_words=600, count=40):
    generator = random.Random(0)
    Path("texts.jsonl").write_text(
        "".join(json.dumps({"text": _said(generator, most_words)}) + "\n" for _ in range(count))
    )
    return "data.train=texts.jsonl"


def reviews():
    generator = random.Random(0)
    Path("reviews.csv").write_text(
        "text,label\n" + "".join(f"{_said(generator, 300)},{'ab'[at % 2]}\n" for at in range(40))
    )
    return ["data.train=reviews.csv", "data.text=text", "data.target=label"]


def _table():
    rows = np.random.default_rng(0).normal(size=(100, 2))
    Path("table.csv").write_text("a,b,label\n" + "".join(f"{a},{b},{a > b}\n" for a, b in rows))
    return ["data.train=table.csv", "data.target=label"]


def _images_and_masks():
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(10, 64, 64, 3), dtype=np.uint8)):
        pictures.save(Image.fromarray(pixels), f"images/{number}.png")
        pictures.save(Image.fromarray(pixels[..., 0] // 128), f"masks/{number}.png")
    return ["data.train=images", "data.masks=masks"]


def _resnet():
    sr.seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained("base")
    return "model.name=base"


def _gpt2():
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
    return talkers.saved("GPT2", template=talkers.TEMPLATE, hidden_size=128, **dropout)


def _llama():
    return talkers.saved(template=talkers.TEMPLATE, hidden_size=128, head_dim=64, num_key_value_heads=1)


_FEW_PICTURES = ["sampling.steps=2", "sampling.count=1"]


def _adapted(family):
    own = [saved_family(family), "data.image_size=16", "model.lora.rank=2"]
    return ["diffusion", pictures.class_folders(), *own, *_FEW_PICTURES]


# Each makes its files, and returns what follows `samerun train`.
PRETRAINED = {
    "classify texts": lambda: ["classify", *reviews(), talkers.saved_bert()],
    "classify with a ResNet": lambda: ["classify", pictures.class_folders(), _resnet(), "data.image_size=32"],
    "diffusion with LoRA": lambda: [
        "diffusion",
        pictures.class_folders(),
        saved_pipeline(),
        "model.lora.rank=2",
        *_FEW_PICTURES,
    ],
    "diffusion with SDXL": lambda: _adapted("SDXL"),
    "diffusion with Flux": lambda: _adapted("Flux"),
    "dialogue": lambda: ["dialogue", chats(), _llama()],
    "dialogue with candidates": lambda: ["dialogue", chats(), _gpt2(), "data.candidates=2"],
    "dialogue with LoRA": lambda: ["dialogue", chats(), _llama(), "model.lora.rank=2"],
    "dialogue with T5": lambda: ["dialogue", chats(), talkers.saved("T5", template=talkers.TEMPLATE)],
    "lm": lambda: ["lm", documents(), _gpt2()],
    "lm with a teacher": lambda: ["lm", documents(), _gpt2(), "model.teacher=base", "model.teacher_weight=0.5"],
    "lm with experts": lambda: ["lm", documents(20), talkers.saved("Mixtral"), "data.max_length=32"],
    "preference": lambda: ["preference", post_training.write(post_training.pairs(40)), _llama()],
    "preference with KTO": lambda: [
        "preference",
        post_training.write(post_training.labelled(40)),
        _gpt2(),
        "method.loss=kto",
    ],
    "preference with a reward model": lambda: [
        "preference",
        post_training.write(post_training.pairs(40)),
        _llama(),
        "method.loss=reward",
    ],
    "grpo": lambda: [
        "grpo",
        post_training.write(post_training.prompts(40)),
        _llama(),
        post_training.rewards(),
        "method.beta=0.1",
        "sampling.max_tokens=8",
    ],
}
WORDS = PRETRAINED | {
    "classify a table": lambda: ["classify", *_table()],
    "regression on a table": lambda: ["classify", _table()[0], "data.target=a", "data.task=regression"],
    "classify images": lambda: ["classify", pictures.class_folders(each=24), "data.image_size=64"],
    "segment images": lambda: ["segment", *_images_and_masks()],
    "segment the globe": lambda: ["segment"],
    "diffusion": lambda: ["diffusion", pictures.class_folders(), "data.image_size=16", *_FEW_PICTURES],
    "flow matching": lambda: ["diffusion", pictures.class_folders(), "model.prediction=flow", *_FEW_PICTURES],
}
