"""The sampler beside transformers, and `samerun generate`."""

import json
import random
from pathlib import Path

import numpy as np
import post_training
import pytest
import scipy.stats
import talkers
import torch
import transformers
from post_training import assistant, read, user, write
from processes import KILLED, command, kill_self, refuse, succeed

from samerun.experiments import generating
from samerun.experiments.writer import Writer
from samerun.modeling import attention
from samerun.readers.conversations.types import Conversation, Turn
from samerun.recipes.language import generation, pretrained, routes
from samerun.recipes.language.chat import choose_speaker
from samerun.recipes.language.config import Sampling
from samerun.tracking.folder import RunFolder
from samerun.tracking.logs import printable

ENDS = list(range(1, 290, 12))
PROMPTS = [random.Random(at).choices(range(2, 300), k=length) for at, length in enumerate([1, 9, 4, 17, 4, 12, 2])]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
KINDS = {
    "Llama": {"num_key_value_heads": 1},
    "GPT2": {"max_position_embeddings": 24},  # so that the long prompts leave less room
    "Mixtral": {},
    "Gemma2": {"sliding_window": 8},
    "DeepseekV3": {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "Phi3": {"original_max_position_embeddings": 16, "rope_parameters": LONG_ROPE},
    "T5": {},
    "Bart": {},
}


def talker(kind, **rules):
    """With large weights, so that its replies vary."""
    wide = {"T5": {"initializer_factor": 3.0}, "Bart": {"init_std": 0.5}}.get(kind, {"initializer_range": 0.3})
    model = (talkers.pair if kind in ("T5", "Bart") else talkers.model)(kind, **KINDS[kind] | wide).eval()
    model.generation_config.update(**rules)
    pretrained.set_eos_tokens(model, ENDS)
    routes.fastest_packer(model, 0)
    return model


def stock_reply(model, prompt, max_tokens, **options):
    start = 1 if model.config.is_encoder_decoder else len(prompt)
    room = getattr(model.config, "n_positions", 1000) - start
    tokens = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(tokens), "max_new_tokens": min(max_tokens, room)}
    return model.generate(tokens, **options)[0, start:].tolist()


@pytest.mark.parametrize(
    ("kind", "rules"),
    [
        *((kind, {}) for kind in KINDS),
        ("Llama", {"repetition_penalty": 3.0}),
        ("Gemma2", {"repetition_penalty": 3.0}),
        ("Llama", {"min_new_tokens": 9}),
    ],
    ids=str,
)
def test_greedy_replies_in_a_batch_are_those_of_transformers_one_by_one(kind, rules):
    model = talker(kind, **rules)
    assert attention.is_installed(model) == (kind in ("Llama", "GPT2", "Mixtral", "DeepseekV3", "Phi3"))
    found = generation.generate(model, PROMPTS, Sampling(max_tokens=14), count=2)
    expected = [stock_reply(model, prompt, 14) for prompt in PROMPTS for _ in range(2)]
    assert [each.tokens for each in found] == expected
    assert [each.is_cut_off for each in found] == [each[-1] not in ENDS for each in expected]
    assert len(set(map(tuple, expected))) > 3


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_a_sampled_reply_depends_on_its_key_and_number_and_not_on_the_batch_or_the_route(kind):
    def replies(chosen):
        sampling = Sampling(max_tokens=14, temperature=1.5, top_k=100, top_p=0.95)
        found = generation.generate(
            model, [PROMPTS[at] for at in chosen], sampling, [(7, at) for at in chosen], count=3
        )
        return [tuple(each.tokens) for each in found]

    model = talker(kind)
    together = replies(range(7))
    assert len(set(together)) > 18
    assert len(set(map(len, together))) > 5
    assert [reply for at in range(7) for reply in replies([at])] == together
    attention.remove(model)
    assert replies(range(7)) == together


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"temperature": 1.0, "top_k": 20, "top_p": 0.8}], ids=str)
def test_tokens_are_drawn_with_the_probabilities_that_transformers_gives_them(options):
    model = talker("Llama")
    found = generation.generate(model, PROMPTS[1:2], Sampling(max_tokens=1, **options), [(0,)], count=4000)
    stock = model.generate(
        torch.tensor(PROMPTS[1:2]),
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        return_dict_in_generate=True,
        **{"top_k": 0} | options,
    )
    expected = stock.scores[0][0].double().softmax(0).numpy() * 4000
    counts = np.bincount([each.tokens[0] for each in found], minlength=len(expected))
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def saved(kind="Llama"):
    talker(kind).save_pretrained("base")
    talkers.tokenizer(talkers.TEMPLATE).save_pretrained("base")


def records(count=30):
    """Chats and plain texts."""
    found = post_training.prompts(count)
    return [
        {"id": at, **each, **({"prompt": each["prompt"][-1]["content"]} if at % 3 else {})}
        for at, each in enumerate(found)
    ]


def generated(model, out, *words, data="data.jsonl"):
    succeed("generate", model, "--data", data, "--out", out, "sampling.max_tokens=12", *words)
    return read(out)


def test_each_record_comes_back_in_order_with_the_reply_of_transformers():
    saved()
    given = [
        *records(),
        {"messages": [user("é \U0001f600"), assistant("old")], "completion": "older", "more": {"a": [None]}},
    ]
    write(given)
    found = generated("base", "new/out.jsonl", "runtime.eval_batch_size=4")
    assert [{key: each[key] for key in ("id", "prompt", "answer")} for each in found[:-1]] == given[:-1]
    assert found[-1] == given[-1] | {"original_completion": "older", "completion": found[-1]["completion"]}
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("base"), talkers.tokenizer(talkers.TEMPLATE)
    for each in found:
        prompt = each.get("prompt") or each["messages"][:1]
        tokens = (
            tokenizer(prompt)
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        )
        assert each["completion"] == tokenizer.decode(
            stock_reply(model, tokens.input_ids, 12), skip_special_tokens=True
        )


def test_a_killed_job_goes_on_and_no_batch_size_or_process_count_changes_a_reply(monkeypatch):
    saved()
    write(records())
    whole = generated("base", "whole.jsonl", "sampling.seed=3")
    assert whole != generated("base", "other.jsonl", "sampling.seed=4")
    words = [
        "generate",
        "base",
        "--data",
        "data.jsonl",
        "--out",
        "cut.jsonl",
        "sampling.max_tokens=12",
        "sampling.seed=3",
    ]
    with monkeypatch.context() as patch:
        line = generating._line
        patch.setattr(
            generating, "_line", lambda group, tokenizer: kill_self() if group.index == 17 else line(group, tokenizer)
        )
        assert command(*words, "runtime.eval_batch_size=2").code == KILLED
    Path("cut.jsonl").write_bytes(Path("cut.jsonl").read_bytes()[:-20])  # half of a line
    assert "a change to sampling.seed" in refuse(*words, "sampling.seed=4")
    assert "has 15 of the 30 replies already" in succeed(*words, "train.batch_size=3", "--procs", 2).err
    assert Path("cut.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert "30 of the 30" in succeed(*words).err
    assert "is in use, and nothing in it is overwritten" in refuse(*words, "--out", "data.jsonl")
    assert read("data.jsonl") == records()


@pytest.mark.parametrize("kind", ["Llama", pytest.param("T5", marks=pytest.mark.long)])
def test_a_run_and_its_export_answer_a_text_as_they_do_in_a_chat(kind):
    experiment = talkers.experiment(
        talkers.saved(kind), talkers.echoes(), "train.lr=0.01", "train.epochs=12", "train.evaluate_every=never"
    )
    experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False)
    succeed("export", "run", "--out", "out")
    write([{"prompt": "say red cat"}])
    Path("lines.txt").write_text("\nsay red cat\n")
    Path("table.csv").write_text("Question,ID\nsay red cat,007\n")
    (expected,) = talkers.chat("out", "say red cat\n", "--temperature", "0")
    assert expected.split()[0] in talkers.COLOURS
    assert generated("run", "1.jsonl")[0]["completion"].strip() == expected
    assert generated("out", "2.jsonl", data="lines.txt")[0]["completion"].strip() == expected
    (row,) = generated("out", "3.jsonl", data="table.csv")
    assert row | {"completion": row["completion"].strip()} == {
        "Question": "say red cat",
        "ID": "007",
        "completion": expected,
    }


def test_a_base_model_chats_as_it_does_in_transformers():
    saved()
    assert "\n".join(
        talkers.chat("base", "say red\n", "--temperature", "0", "sampling.max_tokens=20", "sampling.seed=1")
    ) == printable(talkers.plain_reply("base", "say red"))


def test_mistakes_are_told_before_anything_is_written():
    saved()
    Path("data.jsonl").write_text(json.dumps({"prompt": "a"}) + "\n" + json.dumps({"promt": "b"}) + "\n")
    words = ["--data", "data.jsonl", "--out", "out.jsonl"]
    assert 'line 2: it has no "prompt" or "messages", but promt' in refuse("generate", "base", *words)
    assert "Did you mean data.jsonl" in refuse("generate", "base", *words, "--data", "dta.jsonl")
    assert "JSON Lines" in refuse("generate", "base", *words, "--out", "out.csv")
    assert "sampling.temperature" in refuse("generate", "base", *words, "sampling.temprature=1")
    assert "holds no run and no model" in refuse("generate", ".", *words)
    assert not Path("out.jsonl").exists()


def test_a_model_that_is_no_run_may_be_loaded_in_half_precision():
    saved()
    assert Writer("base", ["model.dtype=bfloat16"], None, None).model.dtype == torch.bfloat16


def test_an_export_replies_as_the_speakers_that_its_run_has_learned():
    Path("play.csv").write_text(
        "dialogue,speaker,text\n" + "".join(f"{n},Ann,hi\n{n},Bo,ho\n{n},Ann,{n}\n" for n in range(4))
    )
    experiment = talkers.experiment(talkers.saved(), "data.train=play.csv", "data.reply_as=Ann,Bo", "train.steps=0")
    experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False)
    encoder = Writer("run/model", [], None, None).encoder(is_plain=False)
    prompt = encoder.prompt(Conversation([Turn("Ann", "hi")], "here"), 5, choose_speaker("bo", encoder.reply_as))
    assert encoder.tokenizer.decode(prompt) == "<s><|system|> You are Bo.</s><|user|> <|speaker1|> hi</s><|assistant|>"
