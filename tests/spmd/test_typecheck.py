"""The checker as a library."""

import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from truemesh.launch.local import launch
from truemesh.spmd import (
    I,
    Mesh,
    MissingRule,
    P,
    R,
    S,
    ShardingError,
    assert_type,
    redistribute,
    register_rule,
    register_signature,
    typecheck,
)
from truemesh.spmd.checker.einsum import einsum_by_broadcasting
from truemesh.spmd.checker.registry import RULES


def typed(types, *shape, grad=True):
    return assert_type(torch.empty(shape, requires_grad=grad), types)


def mlp(mesh, enter=True, leave=I):
    x, up, down = typed({mesh.tp: I}, 128, 512), typed({mesh.tp: S(0)}, 256, 512), typed({mesh.tp: S(1)}, 512, 256)
    hidden = F.silu(F.linear(redistribute(x, mesh.tp, I, R) if enter else x, up))
    y = redistribute(F.linear(hidden, down), mesh.tp, P, leave)
    y.square().sum().backward()
    assert_type(up.grad, {mesh.tp: S(0)})
    return y


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"test_typecheck.py:{start + next(i for i, line in enumerate(lines) if text in line)}\n"


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_tensor_parallel_mlp_is_accepted(ranks):
    with typecheck(tp=ranks) as mesh:
        assert mlp(mesh).shape == (128, 512)


@pytest.mark.parametrize(
    ("bug", "line", "words"),
    [
        (
            {"leave": P},
            "y.square()",
            ["pending sum over tp", "float32[128, 512] {tp: P}", "redistribute(x, mesh.tp, P, I)"],
        ),
        (
            {"enter": False},
            "hidden = ",
            ["should be I on tp, but is P", "in the backward", "redistribute(x, mesh.tp, I, R)"],
        ),
        ({"leave": R}, "y = ", ["should be P on tp", "in the backward", "Make it I"]),
    ],
)
def test_an_error_has_the_line_the_axis_the_types_and_the_fix(bug, line, words):
    with pytest.raises(ShardingError) as error, typecheck(tp=8) as mesh:
        mlp(mesh, **bug)
    assert all(word in str(error.value) for word in [line_of(mlp, line), *words]), error.value
    assert not isinstance(error.value, MissingRule)


def written_in_place(x):
    out = torch.zeros_like(x)
    out[..., :2] = x[..., 2:4]
    out[..., 2] += x[..., 0]
    return out.mul_(2)


# Each takes [rows, tokens, features], and needs its features whole.
OVER_FEATURES = {
    "rms_norm": lambda x: F.rms_norm(x, (8,)),
    "rms_norm by hand": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "layer_norm": lambda x: nn.LayerNorm(8)(x),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "softmax": lambda x: x.softmax(-1) + x.log_softmax(-1) + x.logsumexp(-1, keepdim=True),
    "sort": lambda x: x.sort(-1).values + x.gather(-1, x.argsort(-1)),
    "topk": lambda x: x.topk(2).values,
    "scan": lambda x: x.cumsum(-1) + x.logcumsumexp(-1),
    "index": lambda x: x[..., torch.tensor([1, 0])] + x[..., 1:3] + x[..., :1],
    "rotate": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1).roll(1, -1),
    "convolution": lambda x: F.conv1d(x.flatten(0, 1)[:, None], torch.arange(6.0).view(2, 1, 3), padding=1),
    "cross_entropy": lambda x: F.cross_entropy(x.flatten(0, 1), x.argmax(-1).flatten(), reduction="none"),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.unflatten(-1, (2, 4))] * 3, is_causal=True),
    "in place": written_in_place,
    "checkpoint": lambda x: checkpoint(torch.softmax, x, -1, use_reentrant=False),
}
ANYWHERE = {
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.relu(x) + F.softplus(x) + F.elu(x) + F.mish(x) + F.logsigmoid(x),
    "dropout": lambda x: F.dropout(x, 0.1) + torch.randn_like(x),
    "einsum": lambda x: torch.einsum("btf,btf->bt", x, x),
    "views": lambda x: x.flatten().view_as(x).transpose(0, 2).reshape(8, -1),
    "masks": lambda x: torch.where(x > 0, x, 0).masked_fill(x < 1, 2).clamp(max=1),
    "foreach": lambda x: torch._foreach_add(torch._foreach_mul([x, x], 2), [x, x])[1],
    "casts": lambda x: x.sum().bfloat16().double() * 2,
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", [*OVER_FEATURES, *ANYWHERE])
def test_ordinary_code_is_accepted_forward_and_backward(name, rows):
    with typecheck(dp=2, tp=4) as mesh:
        types = {mesh.dp: S(0), mesh.tp: S(1 if name in OVER_FEATURES else 2)}
        x = typed(types, rows, 6, 8)
        (OVER_FEATURES | ANYWHERE)[name](x).sum().backward()
        assert assert_type(x.grad, types).shape == x.shape


@pytest.mark.parametrize("name", OVER_FEATURES)
def test_the_same_code_is_refused_over_split_features(name):
    with pytest.raises(ShardingError, match="tp") as error, typecheck(tp=4) as mesh:
        OVER_FEATURES[name](typed({mesh.tp: S(2)}, 2, 6, 8))
    assert not isinstance(error.value, MissingRule)


@pytest.mark.parametrize("equation", ["bij,bjk->bik", "...ij,...jk", "bij,bjk->", "...j,bjk->k...b"])
def test_einsum_by_broadcasting_is_einsum(equation):
    operands = [torch.randn(2, 3, 4), torch.randn(2, 4, 5)]
    torch.testing.assert_close(einsum_by_broadcasting(equation, operands), torch.einsum(equation, *operands))


def test_chunks_of_split_tokens_go_back_together_when_a_rank_has_one_row():
    with typecheck(dp_shard=2, cp=2) as mesh:
        types = {mesh.dp_shard: S(0), mesh.cp: S(1)}
        x = assert_type(torch.empty(1, 8, 3), types)
        assert_type(torch.cat(x.unflatten(1, (1, -1)).split(3, 2), 2).view(x.shape), types)


def test_rms_norm_over_split_tokens_needs_no_collective():
    with typecheck(tp=4) as mesh:
        assert_type(F.rms_norm(typed({mesh.tp: S(0)}, 6, 8), (8,), typed({mesh.tp: R}, 8)), {mesh.tp: S(0)})
        assert mesh.tp.checker.collectives == []


@pytest.mark.parametrize(
    ("sharding", "code", "cause"),
    [
        (P, lambda x: x + 1, "once for each rank"),
        (P, lambda x: x * x, "not linear"),
        (P, lambda x: x.long(), "not linear"),
        (P, lambda x: x.sum().item(), "hands Python a value"),
        (S(0), lambda x: x.mean(), "needs all of dimension 0"),
        (S(0), lambda x: x @ x.T, "diagonal block"),
        (S(0), lambda x: x + torch.arange(4)[:, None], "different elements"),
        (S(0), lambda x: x + x.T, "different elements"),
        (S(1), lambda x: x.view(-1)[:4], "cuts or joins"),
        (I, lambda x: F.dropout(x, 0.1), "random numbers"),
        (S(0), lambda x: x * torch.rand(4).expand(4, 4), "different elements"),
        (S(0), lambda x: x * torch.rand(1, 4), "random numbers"),
        (S(0), lambda x: x / torch.ones_like(x).sum(), "pending sum"),
        (S(0), lambda x: x[-4:], "cuts or joins"),
        (P, lambda x: x.view(torch.int32), "not linear"),
        (P, lambda x: x.sum(dtype=torch.int64), "not linear"),
    ],
)
def test_wrong_code_is_refused(sharding, code, cause):
    with pytest.raises(ShardingError, match=cause), typecheck(tp=2) as mesh:
        code(typed({mesh.tp: sharding}, 4, 4))


@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize(("own", "other"), [(I, S(0)), (R, I)])
def test_a_bias_of_the_wrong_type_is_found_even_under_a_constant_gradient(make, own, other):
    with pytest.raises(ShardingError, match="gradient of a leaf"), typecheck(tp=2) as mesh:
        bias = make(typed({mesh.tp: own}, 4, grad=False))
        (typed({mesh.tp: other}, 3, 4, grad=False) + bias).sum().backward()


def test_a_write_through_one_view_changes_the_type_of_the_others():
    with pytest.raises(ShardingError, match="pending sum"), typecheck(tp=2) as mesh:
        total = torch.zeros(3, 4)
        flat = total.view(-1)
        total[0] += typed({mesh.tp: P}, 4, grad=False)
        flat.exp()


def test_assigning_data_changes_the_type():
    with typecheck(tp=2) as mesh:
        weight = typed({mesh.tp: I}, 4)
        weight.data = typed({mesh.tp: P}, 4, grad=False)
        with pytest.raises(ShardingError, match="but is P"):
            assert_type(weight, {mesh.tp: I})


def test_axes_on_one_dimension_are_gathered_innermost_first():
    with typecheck(cp=2, tp=2) as mesh:
        x = typed({mesh.cp: S(0), mesh.tp: S(0)}, 4)
        assert redistribute(redistribute(x, mesh.tp, S(0), R), mesh.cp, S(0), R).shape == (16,)
        with pytest.raises(ShardingError, match="wrong order"):
            redistribute(x, mesh.cp, S(0), R)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}])
def test_torch_optimizers_are_accepted_and_refuse_an_unsummed_gradient(options):
    for kind, refused in ((S(0), False), (R, True)):
        with typecheck(tp=2) as mesh:
            weight = typed({mesh.tp: kind}, 4, 4)
            (weight * typed({mesh.tp: P if refused else S(0)}, 4, 4, grad=False)).sum().backward()
            optimizer = torch.optim.AdamW([weight], **options)
            if refused:
                with pytest.raises(ShardingError, match="pending sum"):
                    optimizer.step()
            else:
                optimizer.step()
                assert_type(weight, {mesh.tp: S(0)})


@torch.library.custom_op("tests::row_norms", mutates_args=())
def row_norms(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.norm(dim=dim)


row_norms.register_fake(lambda x, dim: x.new_empty(x.shape[1 - dim]))


@pytest.fixture
def own_rules():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


@pytest.mark.parametrize(
    "register",
    [
        lambda: register_signature(row_norms, "t D -> t"),
        lambda: register_rule(row_norms, lambda x, dim: ["T d -> d", "t D -> t"][dim]),
    ],
)
def test_a_missing_rule_says_so_and_users_can_add_it(own_rules, register):
    with typecheck(tp=2) as mesh:
        by_rows, by_columns = (typed({mesh.tp: S(dim)}, 4, 4, grad=False) for dim in (0, 1))
        with pytest.raises(MissingRule, match=r"tests\.row_norms has no sharding rule.*not a bug"):
            row_norms(by_rows, 1)
        register()
        assert_type(row_norms(by_rows, 1), {mesh.tp: S(0)})
        with pytest.raises(ShardingError, match="needs all of dimension 1"):
            row_norms(by_columns, 1)


def test_a_rule_wins_over_the_decomposition(own_rules):
    with typecheck(tp=2) as mesh:
        x = typed({mesh.tp: S(0)}, 4, 4)
        assert_type(F.hardswish(x), {mesh.tp: S(0)})
        register_signature(torch.ops.aten.hardswish, "T D -> T D")
        with pytest.raises(ShardingError, match="hardswish needs all of dimension 0"):
            F.hardswish(x)


def test_assert_type_costs_nothing_in_a_compiled_layer():
    mesh, graphs = Mesh(), []
    torch.compile(
        lambda x: assert_type(x, {mesh.tp: S(0)}).sin(), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )(torch.ones(2))
    assert [node.op for node in graphs[0].graph.nodes] == ["placeholder", "call_method", "output"]


def test_the_library_needs_only_torch():
    code = "import sys, truemesh.spmd; print(*{'transformers', 'rich', 'pydantic', 'safetensors'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def _beside_dtensor():
    tp = Mesh.connect(tp=2).tp
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(16, 64, bias=False), nn.SiLU(), nn.Linear(64, 16, bias=False))
    up, down = (nn.Parameter(theirs[i].weight.detach().chunk(2, dim)[tp.rank].clone()) for i, dim in ((0, 0), (2, 1)))
    parallelize_module(theirs, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizers = [torch.optim.SGD(parameters, lr=0.5) for parameters in (theirs.parameters(), [up, down])]
    losses = []
    for _ in range(10):
        x = torch.randn(8, 16, requires_grad=True)
        ours = redistribute(F.linear(F.silu(F.linear(redistribute(x, tp, I, R), up)), down), tp, P, I)
        results = []
        for y, weights, optimizer in zip(
            (theirs(x), ours), (list(theirs.parameters()), [up, down]), optimizers, strict=True
        ):
            optimizer.zero_grad()
            x.grad, loss = None, (y - x.detach()).square().mean()
            loss.backward()
            results.append([loss.detach(), x.grad, *(getattr(w.grad, "to_local", w.grad.clone)() for w in weights)])
            optimizer.step()
        assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))
        losses.append(loss.item())
    return losses


def test_redistribute_and_dtensor_agree_bit_for_bit():
    assert len(set(launch(_beside_dtensor, 2, "cpu"))) == 10
