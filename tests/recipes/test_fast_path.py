"""Packed rows beside the stock models' own forward passes and losses."""

import itertools

import pytest
import talkers
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

from samerun.modeling import attention, loss, row_parts
from samerun.recipes.dialogue.config import Model
from samerun.recipes.dialogue.step import Step
from samerun.recipes.language import packing, pretrained, routes
from samerun.recipes.language.config import LanguageModel
from samerun.recipes.language.packing import Example, Packer

TOKENS = st.lists(st.integers(0, 99), min_size=1, max_size=9)
EXAMPLES = st.builds(
    lambda prompt, reply, others: Example(prompt + reply, [False] * len(prompt) + [True] * len(reply), others),
    TOKENS,
    TOKENS,
    st.lists(TOKENS, min_size=1, max_size=3),
)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def stock_losses(model, examples):
    """Each candidate with its whole context, padded, through the model's own forward pass and loss."""
    prompts = [each.tokens[: each.is_target.index(True)] for each in examples]
    groups = [
        [each.tokens, *(prompt + other for other in each.distractors)]
        for each, prompt in zip(examples, prompts, strict=True)
    ]
    rows = [row for group in groups for row in group]
    width = max(map(len, rows))
    tokens, labels = torch.ones(len(rows), width, dtype=torch.long), torch.full((len(rows), width), -100)
    lengths, firsts = torch.tensor(list(map(len, rows))), torch.tensor([0, *map(len, groups)]).cumsum(0)
    for at, row in enumerate(rows):
        tokens[at, : len(row)] = torch.tensor(row)
    for at, each in zip(firsts, examples, strict=False):
        labels[at, : len(each.tokens)] = torch.tensor(each.tokens).masked_fill(~torch.tensor(each.is_target), -100)
    output = model(
        tokens, attention_mask=torch.arange(width) < lengths[:, None], labels=labels, output_hidden_states=True
    )
    scores = model.choice_head(output.hidden_states[-1][range(len(rows)), lengths - 2].float()).squeeze(1)
    return output.loss, torch.stack([-each.log_softmax(0)[0] for each in scores.split(list(map(len, groups)))]).mean()


def stock_pair_losses(model, examples):
    """The same for an encoder-decoder, which shifts the labels itself."""

    def padded(rows, value):
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    forks = [each.is_target.index(True) for each in examples]
    prompts = padded([each.tokens[:fork] for each, fork in zip(examples, forks, strict=True)], -1)
    replies = [each.tokens[fork:] for each, fork in zip(examples, forks, strict=True)]
    inputs = {"input_ids": prompts.clamp(min=0), "attention_mask": prompts >= 0}
    start, labels = model.config.decoder_start_token_id, padded(replies, -100)
    language = model(**inputs, labels=labels, decoder_attention_mask=labels >= 0).loss
    scale, choices = 32**-0.5 if model.config.model_type == "t5" else 1, []
    for example, fork, reply in zip(examples, forks, replies, strict=True):
        outputs = [
            model(
                torch.tensor([example.tokens[:fork]]),
                decoder_input_ids=torch.tensor([[start, *each]]),
                output_hidden_states=True,
            )
            for each in [reply, *example.distractors]
        ]
        scores = torch.cat([model.choice_head(scale * each.decoder_hidden_states[-1][0, -2]) for each in outputs])
        choices.append(-scores.log_softmax(0)[0])
    return language, torch.stack(choices).mean()


def assert_same_losses_and_gradients(model, packer, examples, stock):
    torch.manual_seed(0)
    model.choice_head = torch.nn.Linear(32, 1)
    language, choice = stock(model, examples)
    terms = Step(packer.route, Model(lm_weight=2, choice_weight=0.5))(model, packer(examples))["loss"]
    as_stock = {name: term.float() for name, term in terms.items()}  # whose loss is float32 for any model
    torch.testing.assert_close(as_stock, {"language": 2 * language, "choice": 0.5 * choice})
    torch.testing.assert_close(
        gradients(model, sum(terms.values())), gradients(model, 2 * language + 0.5 * choice), rtol=1e-4, atol=1e-5
    )


@pytest.fixture(autouse=True, params=[loss.from_hidden_states, loss.fused], ids=["the CPU's loss", "the GPU's loss"])
def _small_pieces(monkeypatch, request):
    monkeypatch.setattr(loss, "from_hidden_states", request.param)
    monkeypatch.setattr(packing, "ROW_LENGTH", 40)
    monkeypatch.setitem(loss.TARGETS_AT_ONCE, "cpu", 6)


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
@pytest.mark.parametrize(
    ("route", "kernel"), [("blocks", "sdpa"), ("mask", "sdpa"), ("mask", "eager"), ("plain", "sdpa")]
)
@settings(max_examples=8)
@given(examples=st.lists(EXAMPLES, min_size=1, max_size=4))
def test_losses_and_gradients_are_those_of_the_stock_model(kind, route, kernel, examples):
    shared_keys = {"num_key_value_heads": 1} if kind == "Llama" else {}
    model = talkers.model(kind, attn_implementation=kernel, initializer_range=0.2, **shared_keys)
    assert route != "blocks" or attention.install(model)
    assert_same_losses_and_gradients(model, Packer(route), examples, stock_losses)
    if route != "plain":  # no padding, and no context twice
        packed = sum(len(row.tokens) for row in Packer(route)(examples).rows)
        assert packed == sum(len(each) - 1 for e in examples for each in (e.tokens, *e.distractors))


@pytest.mark.parametrize(
    ("kind", "options"), [("GPT2", {"scale_attn_by_inverse_layer_idx": True}), ("Llama", {"num_key_value_heads": 1})]
)
def test_a_row_as_sequences_of_variable_length_gives_the_stock_losses_and_gradients(kind, options, kernel_on_cpu):
    calls, model = kernel_on_cpu(is_lower_right=True), talkers.model(kind, initializer_range=0.2, **options).double()
    assert attention.install(model)

    @settings(max_examples=12)
    @given(examples=st.lists(EXAMPLES, min_size=1, max_size=4))
    def compare(examples):
        calls.clear()
        assert_same_losses_and_gradients(model, Packer("blocks"), examples, stock_losses)
        layers = model.config.num_hidden_layers
        assert calls[-layers:] == [len(Packer("blocks")(examples).rows[0].tokens)] * layers

    compare()


def test_a_kernel_that_lines_its_queries_up_otherwise_is_not_used(kernel_on_cpu):
    calls, model = kernel_on_cpu(is_lower_right=False), talkers.model(initializer_range=0.2)
    assert attention.install(model)
    examples = [Example([1, 2, 3, 4, 5, 6], [False] * 4 + [True] * 2, [[7, 8, 9]])]
    assert_same_losses_and_gradients(model, Packer("blocks"), examples, stock_losses)
    assert len(calls) == 1  # the trial


def joined():
    talkers.saved_bert(), talkers.saved("GPT2", initializer_range=0.2)
    model = pretrained.join_encoder_decoder(LanguageModel(name="bert"), "base")[0].eval()
    pretrained.resize_embeddings(model, range(17, 100))
    return model


@pytest.mark.parametrize(("kind", "route"), [("T5", "mask"), ("Bart", "plain"), ("BERT and GPT-2", "mask")])
def test_an_encoder_decoders_are_those_of_the_stock_model_too(kind, route):
    model = (talkers.pair(kind) if kind in ("T5", "Bart") else joined()).eval()
    packer = routes.packer_for(model, 100)
    assert packer.route == route

    @settings(max_examples=6)
    @given(examples=st.lists(EXAMPLES, min_size=1, max_size=4))
    def compare(examples):
        assert_same_losses_and_gradients(model, packer, examples, stock_pair_losses)

    compare()


@pytest.mark.parametrize("kind", ["Llama", "T5"])
@pytest.mark.parametrize("smoothing", [0, 1e-9, 0.2])
def test_labels_are_shifted_once_with_any_smoothing(kind, smoothing):
    model = (talkers.pair() if kind == "T5" else talkers.model(initializer_range=0.2)).eval()
    prompt, reply = [5, 6, 7], list(range(20, 35))
    if kind == "T5":
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *reply[:-1]]])).logits[0]
    else:
        logits = model(torch.tensor([prompt + reply])).logits[0, 2:-1]
    smoothed, exact = (F.cross_entropy(logits, torch.tensor(reply), label_smoothing=each) for each in (smoothing, 0))
    packer = routes.packer_for(model, 100)
    batch = packer([Example(prompt + reply, [False] * 3 + [True] * 15)])
    output = Step(packer.route, Model(label_smoothing=smoothing))(model, batch)
    torch.testing.assert_close([output["loss"], output["cross_entropy"]], [smoothed, exact])
    torch.testing.assert_close(gradients(model, output["loss"]), gradients(model, smoothed), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "route", "reason"),
    [
        ("GPT2", {}, "blocks", ""),
        ("GPT2", {"attn_implementation": "eager"}, "mask", ""),
        ("Qwen3", {}, "blocks", ""),
        ("Llama", {"dtype": torch.bfloat16}, "blocks", ""),
        ("Mistral", {"sliding_window": 4096}, "blocks", ""),
        ("Mistral", {"sliding_window": 16}, "plain", "sliding window"),
        ("Gemma2", {}, "plain", "capped or scaled"),
        ("Cohere", {}, "plain", "capped or scaled"),
        ("Bloom", {}, "plain", "which is slower"),
        ("Mamba", {}, "plain", "which is slower"),
        ("Lfm2", {"layer_types": ["conv", "full_attention"], "initializer_range": 0.2}, "plain", "which is slower"),
    ],
)
def test_a_model_for_which_the_shortcut_would_be_wrong_is_found_out(kind, options, route, reason, caplog):
    assert routes.packer_for(talkers.model(kind, **options).eval(), 100).route == route
    assert reason in caplog.text
    assert ("slower" in caplog.text) == bool(reason)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=25)
@given(
    count=st.integers(1, 20),
    smoothing=st.sampled_from([0.0, 0.3]),
    trains=st.tuples(st.booleans(), st.booleans(), st.booleans()).filter(any),
)
def test_the_loss_in_chunks_is_the_plain_cross_entropy(dtype, count, smoothing, trains):
    torch.manual_seed(count)
    head, states = torch.nn.Linear(5, 11, dtype=dtype), torch.randn(count, 5, dtype=dtype)
    targets = torch.randint(11, [count])
    inputs = [each.requires_grad_(flag) for each, flag in zip([states, *head.parameters()], trains, strict=True)]
    found = loss.from_hidden_states(head, states, targets, smoothing)
    expected = [F.cross_entropy(head(states), targets, label_smoothing=each) for each in (smoothing, 0)]
    torch.testing.assert_close(list(found), expected)
    trained = list(itertools.compress(inputs, trains))
    torch.testing.assert_close(*(torch.autograd.grad(3 * each[0], trained) for each in (found, expected)))


@pytest.mark.parametrize(("is_training", "products"), [(True, 3), (False, 1)])
def test_the_fused_loss_takes_three_matrix_products_in_its_forward_pass_and_none_after(is_training, products):
    head, states, targets = torch.nn.Linear(5, 11), torch.randn(20, 5, requires_grad=True), torch.randint(11, [20])
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with torch.set_grad_enabled(is_training), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        found = loss.fused(head, states, targets, 0).smoothed
        forward = counter.get_total_flops()
        if is_training:
            found.backward()
    assert forward == counter.get_total_flops() == products * 2 * 20 * 5 * 11


def test_a_rows_layout_is_made_once_for_all_layers():
    made = []
    layout = row_parts.cached_per_row(lambda parts, device: made.append(parts))
    rows = [[[2, 1, 0, 3], [3, 0]]] * 3 + [[[2, 1], [0, 3, 3, 0]]]
    for parts in rows:
        layout(row_parts.parts_tensor(parts), torch.device("cpu"))
    assert made == rows[2:]
