"""Each private interface of torch that we use does what we take it to do, and is used in one module only."""

import ast
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.optim import lr_scheduler

import samerun as sr
from samerun.base import torch_compat
from samerun.base.modules import buffer_slots
from samerun.parallel.world import join

OF_OTHER_LIBRARIES = {
    *("_asdict", "_fields", "_make", "_replace", "_exit", "_current_frames"),  # Python
    *("_attn_implementation", "_init_weights", "_model_mapping", "_no_split_modules", "_tied_weights_keys", "_tp_plan"),
    *("_defaults", "_reductions", "_to_sync", "_update_count"),  # torchmetrics
    "_ex_iterable",  # datasets
    "_hf_peft_config_loaded",  # transformers
    "_compatibles",  # diffusers
}


def private_names(source):
    """Those that it reads off another object than `self`, or imports from torch."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names = [getattr(node.args[1], "value", "")]
        elif isinstance(node, ast.Import | ast.ImportFrom) and "torch" in (line := ast.unparse(node)):
            names = line.replace(".", " ").split()
        else:
            continue
        yield from (name for name in map(str, names) if name.startswith("_") and not name.startswith("__"))


def test_no_other_module_uses_a_private_name_of_torch():
    sources = {path: path.read_text() for path in Path(sr.__file__).parent.rglob("*.py")}
    assert {"_foreach_norm", "_compile", "_schedulers"} <= set(private_names(sources.pop(Path(torch_compat.__file__))))
    # Our own classes reach into each other under these names.
    ours = {"_ASSEMBLY", "_FORMER_DEFAULTS", "_asked", "_values", "_tree", "_rows", "_read", "_subscriptions"}
    ours |= {"_is_frozen", "_set_trainable", "_modules"}
    ours |= {"_checkpoint_options", "_executor", "_layout", "_progress", "_step", "_train_data", "_update"}
    ours |= {"_EXPERIMENT", "_plan", "_read_in_training"}
    found = {str(path): set(private_names(text)) - OF_OTHER_LIBRARIES - ours for path, text in sources.items()}
    assert {name: each for name, each in found.items() if each} == {}


def test_the_operations_on_lists_of_tensors():
    tensors = [torch.zeros(2), torch.zeros(1)]
    torch_compat.foreach_copy_(tensors, [torch.tensor([1.0, 2.0]), torch.tensor([4.0])])
    torch_compat.foreach_lerp_(tensors, [torch.tensor([2.0, 2.0]), torch.tensor([0.0])], 0.5)
    torch_compat.foreach_mul_(tensors, 2.0)
    assert [float(each) for each in torch_compat.foreach_norm(tensors)] == [5, 4]
    in_two_shards = torch_compat.chunk_cat([torch.tensor([1, 2, 3]), torch.tensor([[4, 5], [6, 7]])], 0, 2)
    assert in_two_shards.tolist() == [[1, 2, 4, 5], [3, 0, 6, 7]]


def test_a_dispatch_mode_tells_which_operations_write():
    class Noting(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(torch_compat.writes_in_place(operation))
            return operation(*args, **kwargs or {})

    seen, ones = [], torch.ones(2)
    with Noting():
        ones.neg().neg_()
        torch.neg(ones, out=ones)
    assert seen == [False, True, True]


def test_every_collective_passes_the_hook_and_only_within_the_block():
    def work():
        join()
        one, seen = torch.ones(2), []
        calls = [
            dist.barrier,
            lambda: dist.all_reduce(one),
            lambda: dist.broadcast(one, 0),
            lambda: dist.all_gather([one.clone(), one.clone()], one),
            lambda: dist.all_gather_into_tensor(torch.ones(4), one),
            lambda: dist.all_gather_object([None, None], 1),
            lambda: dist.all_to_all_single(one.clone(), one),
        ]
        for number, call in enumerate(calls):
            with torch_compat.before_collectives(lambda name, group, at=number: seen.append((at, group.size()))):
                call()
        dist.all_reduce(one)
        return seen, one.tolist()

    for seen, total in on_ranks(2, work):
        assert (sorted(set(seen)), seen.count((6, 2)), total) == ([(at, 2) for at in range(7)], 1, [4, 4])


def test_a_modules_hooks_and_a_loaders_own_iterator_are_found():
    module = nn.Linear(1, 1)
    kinds = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]
    for kind, hook in zip(kinds, [min, max, sum, len], strict=True):
        getattr(module, f"register_{kind}")(hook)
    module.bias.register_hook(abs)
    assert torch_compat.hooks_of(module) == [min, max, sum, len, abs]
    overridden = [{}, {"__iter__": iter}, {"_get_iterator": iter}]
    loaders = [type("Mine", (torch.utils.data.DataLoader,), each)([0]) for each in overridden]
    assert list(map(torch_compat.has_own_iterator, loaders)) == [False, True, True]


def test_the_vectors_of_both_spectral_norms_are_found():
    spectral = [norm(nn.Linear(2, 2)) for norm in (nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm)]
    model = nn.Sequential(*spectral, nn.BatchNorm1d(2))
    model.register_buffer("own_u", torch.zeros(1))
    found = [name for _, name in buffer_slots(model, torch_compat.is_power_iteration)]
    assert found == ["weight_u", "weight_v", "_u", "_v"]


def test_what_is_known_of_a_tensor():
    tensor = torch.zeros(2)
    assert (torch_compat.was_written_to(tensor), torch_compat.was_written_to(tensor.zero_())) == (False, True)
    for register in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
        leaf = torch.zeros(1, requires_grad=True)
        assert not torch_compat.has_gradient_hooks(leaf)
        register(leaf, print)
        assert torch_compat.has_gradient_hooks(leaf)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2, 3], [4], check_invariants=True)
    assert [each.tolist() for each in torch_compat.uncoalesced_parts(sparse)] == [[[1, 1]], [2, 3]]


@pytest.mark.skipif(not torch.backends.mps.is_built(), reason="torch was built without MPS")
def test_mps_can_be_used_in_a_process_that_is_no_fork():
    assert torch_compat.can_use_mps()


def test_what_is_known_of_a_module():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    torch_compat.parameter_table(norm)["weight"] = torch_compat.buffer_table(norm)["running_var"] = ones = torch.ones(2)
    assert norm.weight is norm.running_var is ones
    assert [torch_compat.is_persistent(norm, name) for name in ("running_var", "cache")] == [True, False]
    assert list(map(torch_compat.is_batch_norm, [norm, nn.SyncBatchNorm(2), nn.InstanceNorm1d(2)])) == [
        True,
        True,
        False,
    ]
    assert not torch_compat.has_forward_pre_hooks(norm)
    norm.register_forward_pre_hook(print)
    assert torch_compat.has_forward_pre_hooks(norm)
    assert getattr(torch.compile(norm, backend="eager"), torch_compat.COMPILED_MODULE) is norm
    assert getattr(checkpoint_wrapper(norm), torch_compat.CHECKPOINTED_MODULE) is norm


def test_a_module_is_initialised_and_converted_in_place():
    attention = nn.MultiheadAttention(2, 1)
    bias = nn.init.ones_(attention.in_proj_bias)
    torch_compat.initialiser_of(attention)()
    torch_compat.convert_tensors(attention, lambda each: each.double() if each.ndim == 1 else each)
    assert (bias.any(), bias.dtype, attention.in_proj_weight.dtype) == (False, torch.float64, torch.float32)
    assert torch_compat.initialiser_of(nn.ReLU()) is None


def test_a_step_goes_without_its_wrapper_only_while_nothing_listens():
    (weight := torch.ones(1, requires_grad=True)).sum().backward()
    optimizer = torch.optim.SGD([weight], lr=0.25)
    torch_compat.step_without_hooks(optimizer)(optimizer)
    assert weight.item() == 0.75
    for listening in (lambda: optimizer.register_step_pre_hook(print), torch.profiler.profile):
        with listening():
            assert torch_compat.step_without_hooks(optimizer) is None


def test_what_is_known_of_a_scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.OneCycleLR(optimizer, 1.0, 10)]
    whole = lr_scheduler.SequentialLR(optimizer, inner, [3])
    assert torch_compat.inner_schedulers(whole) == inner
    assert set(torch_compat.SCHEDULER_SETTINGS) <= vars(whole).keys() | vars(inner[1]).keys()
    torch_compat.mark_as_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        inner[0].step()


def test_loader_workers_are_shut_down():
    (worker,) = torch_compat.shut_down_workers(iter(torch.utils.data.DataLoader(range(100), num_workers=1)))
    assert not worker.is_alive()


def test_the_compiler_leaves_a_function_alone_or_sees_the_typical_size():
    hints = []

    def backend(graph, inputs):
        hints.extend(each.node.hint for each in inputs if isinstance(each, torch.SymInt))
        return graph

    is_compiling = torch_compat.never_compiled(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.zeros(())) == 0
    double = torch.compile(lambda x: 2 * x, backend=backend, dynamic=False)
    for tensor in (torch.ones(3), torch.ones(7)):
        torch_compat.mark_dynamic(tensor, 0, 100)
        double(tensor)
    assert hints == [100]
    with pytest.raises(Exception, match="print") as failure:
        torch.compile(lambda: print(), backend="eager", fullgraph=True)()
    assert (torch_compat.is_tracing_error(failure.value), torch_compat.is_tracing_error(RuntimeError())) == (
        True,
        False,
    )


def test_the_flash_kernel_takes_our_arguments():
    """On the meta device, which checks the call and computes nothing. tests/gpu checks the results."""
    query, key = (torch.empty(9, heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    bounds = *[torch.empty(3, device="meta", dtype=torch.int32)] * 2, 5, 5
    output, logsumexp, state = torch_compat.causal_flash_attention(query, key, key, *bounds, dropout=0.1, scale=None)
    inputs = output, query, key, key, output, logsumexp, *bounds
    gradients = torch_compat.causal_flash_attention_backward(*inputs, dropout=0.1, rng_state=state, scale=None)
    assert [each.shape for each in (output, *gradients)] == [query.shape, query.shape, key.shape, key.shape]
    assert (logsumexp.shape, state.shape, state.dtype) == ((4, 9), (2,), torch.uint64)
    assert all(hasattr(torch.ops.aten, name.removeprefix("aten::")) for name in torch_compat.FUSED_ATTENTION_BACKWARDS)


def test_collectives_are_counted_and_buffers_of_any_type_broadcast():
    def work():
        join()
        before, tensors = (
            torch_compat.collectives_begun(dist.group.WORLD),
            [torch.tensor([sr.rank() + each]) for each in (1, 2.5)],
        )
        dist.all_reduce(torch.zeros(1))
        begun = torch_compat.collectives_begun(dist.group.WORLD) - before
        torch_compat.broadcast_in_buckets(tensors, 100, 0)
        return begun, [each.item() for each in tensors]

    assert on_ranks(2, work) == [(1, [1, 2.5])] * 2


def test_collectives_are_counted_in_every_group_and_the_first_fsdp_marks_its_shards():
    def work():
        join()
        group, before = dist.new_group(), torch_compat.collectives_begun_in_any_group()
        dist.all_reduce(torch.zeros(1), group=group)
        begun = torch_compat.collectives_begun_in_any_group() - before
        sharded = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
        return begun, [torch_compat.is_flattened_by_fsdp(each) for each in (*sharded.parameters(), torch.ones(1))]

    assert on_ranks(2, work) == [(1, [True, False])] * 2


def test_a_loader_starts_its_persistent_workers_anew_once_they_are_dropped():
    loader = torch.utils.data.DataLoader([0], num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert torch_compat.persistent_iterator(loader) is None
        assert iter(loader) is torch_compat.persistent_iterator(loader)
        torch_compat.drop_persistent_iterator(loader)


def test_fsdp_is_reset_and_changes_the_type_that_it_gathers_in():
    def work():
        join()
        policy, seen = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False), []
        layer = fully_shard(nn.Linear(2, 3), mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)
        for dtype in (torch.bfloat16, torch.float32):
            layer(torch.ones(2, dtype=dtype))
            seen.append(layer.weight.dtype)  # the root stays gathered for a backward pass
            torch_compat.reset_fsdp(layer)
            torch_compat.set_gather_dtype(layer, None)
        marks = [name for name in vars(layer) if "is_fsdp" in name]
        torch_compat.hide_fsdp_mark(layer)
        chunk = torch_compat.local_chunk(layer.weight)
        return seen, [name in vars(layer) for name in marks], list(chunk.offsets), list(chunk.sizes)

    common = [torch.bfloat16, torch.float32], [False]
    assert on_ranks(2, work) == [(*common, [0, 0], [2, 2]), (*common, [2, 0], [1, 2])]
