"""Small programs that use torch.distributed, DTensor or their rank, each with the verdict that it must get."""

import copy
import json
import pickle
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as dist_nn
import torch.nn.functional as F
from torch import nn
from torch.distributed import get_rank
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from tests.spmd import megatron
from truemesh.spmd import I, MissingRule, P, R, S, ShardingError, assert_type, typecheck

# By name: the program, its verdict, and words of its error. "refused" is "bug" or "unchecked".
PROGRAMS = {}


def add(name, verdict, program, words=""):
    assert name not in PROGRAMS
    PROGRAMS[name] = program, verdict, words


def case(verdict, words=""):
    return lambda program: add(program.__name__, verdict, program, words) or program


def outcome(program, **sizes):
    torch.manual_seed(0)
    try:
        with typecheck(**sizes) as mesh:
            program(mesh)
    except ShardingError as error:
        return "unchecked" if isinstance(error, MissingRule) else "bug", str(error)
    return "ok", ""


def surprise(name, **sizes):
    program, wanted, words = PROGRAMS[name]
    verdict, message = outcome(program, **sizes)
    fits = verdict == wanted or (wanted == "refused" and verdict != "ok")
    names_a_line = verdict == "ok" or "programs.py:" in message or "megatron.py:" in message
    return None if fits and names_a_line and words in message else f"{name} is {verdict}, not {wanted}: {message}"


def typed(mesh, sharding, *shape, grad=False, dtype=None):
    return assert_type(torch.empty(shape or (4, 8), requires_grad=grad, dtype=dtype), {mesh.tp: sharding})


def group(mesh):
    return mesh.process_group(mesh.tp)


# The rank.

RANKS = {
    "axis": lambda m: m.tp.rank,
    "mesh": lambda m: m.rank,
    "world": lambda m: dist.get_rank(),
    "imported": lambda m: get_rank(),
    "group": lambda m: dist.get_rank(group(m)),
    "method": lambda m: group(m).rank(),
    "local": lambda m: m.device_mesh("tp").get_local_rank(),
    "coordinate": lambda m: m.device_mesh("tp").get_coordinate()[0],
    "copied": lambda m: copy.deepcopy({"rank": m.tp.rank})["rank"],
}


def seeded(x, rank):
    torch.manual_seed(rank)
    return torch.randn(4)


def repeated(x, rank):
    for _ in range(rank):
        x = x * 2
    return x


USES = {
    "scalar": lambda x, rank: x * (rank + 1),
    "float": lambda x, rank: x + 0.5 * rank,
    "converted": lambda x, rank: x * float(rank),
    "comparison": lambda x, rank: x * (rank == 0),
    "slice": lambda x, rank: x[rank : rank + 1],
    "index": lambda x, rank: x[rank],
    "size": lambda x, rank: x[: rank + 1].sum(),
    "fill": lambda x, rank: torch.full((4,), rank),
    "fill in place": lambda x, rank: x.fill_(rank),
    "literal": lambda x, rank: x + torch.tensor(rank),
    "literal list": lambda x, rank: torch.tensor([1.0, rank]),
    "seed": seeded,
    "generator": lambda x, rank: x + torch.randn(4, 8, generator=torch.Generator().manual_seed(rank)),
    "if": lambda x, rank: x if rank == 0 else x * 2,
    "either": lambda x, rank: [x, -x][rank % 2],
    "table": lambda x, rank: x * {0: 1.0}.get(rank, 2.0),
    "loop": repeated,
    "roll": lambda x, rank: x.roll(rank, 0),
}


def from_rank(read, use, mesh):
    assert_type(use(typed(mesh, I), read(mesh)), {mesh.tp: I})


for name, read in RANKS.items():
    add(f"rank of {name}", "refused", partial(from_rank, read, USES["scalar"]))
for name, use in USES.items():
    add(f"rank as {name}", "refused", partial(from_rank, RANKS["world"], use))


@case("unchecked")
def branch_at_the_end(mesh):
    x = typed(mesh, I)
    if mesh.tp.rank:
        x.mul_(2)


@case("unchecked")
def plain_value_inside_an_assert(mesh):
    assert assert_type(typed(mesh, I) * float(mesh.tp.rank), {mesh.tp: I}) is not None


@case("ok")
def rank_as_a_plain_int(mesh):
    rank, x = mesh.tp.rank, typed(mesh, I)
    assert isinstance(rank, int) and json.dumps([rank]) == f"[{rank:d}]" == str([pickle.loads(pickle.dumps(rank))])
    if rank == 0:
        print(x.sum().item())
    assert_type(x * (rank // mesh.tp.size + 2), {mesh.tp: I})


def own_slice(take, mesh):
    x = typed(mesh, R, 4, 8 * mesh.tp.size, grad=True)
    y = assert_type(take(x, mesh.tp.rank, mesh.tp.size), {mesh.tp: S(1)})
    y.square().sum().backward()
    assert_type(x.grad, {mesh.tp: P})


add("slice", "ok", partial(own_slice, lambda x, rank, n: x[:, rank * 8 : (rank + 1) * 8]))
add("narrow", "ok", partial(own_slice, lambda x, rank, n: x.narrow(-1, rank * 8, 8)))
add("chunk", "ok", partial(own_slice, lambda x, rank, n: x.chunk(n, dim=-1)[rank].contiguous()))
add("split", "ok", partial(own_slice, lambda x, rank, n: torch.split(x, 8, 1)[rank]))
add("select", "ok", partial(own_slice, lambda x, rank, n: x.view(4, n, 8).select(1, rank)))
add("slices that overlap", "unchecked", partial(own_slice, lambda x, rank, n: x[:, rank * 4 : rank * 4 + 8]))
add("slices in reverse", "unchecked", partial(own_slice, lambda x, rank, n: x.chunk(n, 1)[n - 1 - rank]))


@case("ok")
def positions_with_their_offset(mesh):
    typed(mesh, S(1)) + torch.arange(mesh.tp.rank * 8, (mesh.tp.rank + 1) * 8)


@case("ok")
def inputs_made_from_the_rank(mesh):
    assert_type(torch.full((4,), mesh.tp.rank + 1.0), {mesh.tp: S(0)}).exp()
    torch.manual_seed(mesh.tp.rank)
    F.dropout(assert_type(torch.randn(4), {mesh.dp: S(0), mesh.tp: S(0)}))
    dist.all_reduce(total := torch.ones(4) * (mesh.tp.rank + 1), group=group(mesh))
    assert_type(total, {mesh.tp: I})


# Collectives.


def reduced(sharding, op, mesh):
    dist.all_reduce(x := typed(mesh, sharding), getattr(dist.ReduceOp, op), group(mesh))
    assert_type(x, {mesh.tp: I})


for op, accepted in {"SUM": [P], "AVG": [P, I], "MAX": [I], "MIN": [I], "PRODUCT": [], "BOR": [I]}.items():
    for sharding in (I, P, S(0)):
        add(f"{op} of {sharding}", "ok" if sharding in accepted else "bug", partial(reduced, sharding, op))


def into_tensor(x, g):
    dist.all_gather_into_tensor(out := x.new_empty(g.size() * len(x), x.shape[1]), x, g)
    return out


def into_list(x, g):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(g.size())], x, g)
    return parts


def scattered(x, g):
    out = torch.empty_like(x[0]) if isinstance(x, list) else x.new_empty(len(x) // g.size(), x.shape[1])
    (dist.reduce_scatter if isinstance(x, list) else dist.reduce_scatter_tensor)(out, x, group=g)
    return out


def exchanged(x, g):
    parts = [part.contiguous() for part in x.chunk(g.size(), 1)]
    dist.all_to_all(received := [torch.empty_like(part) for part in parts], parts, g)
    return torch.cat(received)


def exchanged_at_once(x, g):
    dist.all_to_all_single(out := torch.empty_like(x), x, group=g)
    return torch.cat(out.chunk(g.size()), 1)


def in_place(collective):
    return lambda x, g: (collective(x, g), x)[1]


def first(g):
    return dist.get_global_rank(g, 0)


def together(x, g):
    with dist._coalescing_manager(g):
        dist.all_reduce(x, group=g)
    return x


MOVES = {
    "gather": (S(0), I, into_tensor),
    "gather and rejoin": (S(1), I, lambda x, g: torch.cat(into_tensor(x, g).chunk(g.size()), -1)),
    "gather and permute": (S(1), I, lambda x, g: into_tensor(x, g).view(-1, *x.shape).movedim(0, 1).flatten(1)),
    "gather a list": (S(1), I, lambda x, g: torch.cat(into_list(x, g), 1)),
    "scatter": (P, S(0), scattered),
    "scatter a list": (P, S(1), lambda x, g: scattered([p.contiguous() for p in x.chunk(g.size(), 1)], g)),
    "exchange a list": (S(0), S(1), exchanged),
    "exchange": (S(1), S(0), exchanged_at_once),
    "broadcast": (I, I, in_place(lambda x, g: dist.broadcast(x, first(g), g))),
    "reduce": (P, I, in_place(lambda x, g: (dist.reduce(x, first(g), group=g), dist.broadcast(x, first(g), g)))),
    "coalesced": (P, I, in_place(lambda x, g: dist.all_reduce_coalesced([x], group=g))),
    "coalescing": (P, I, together),
    "asynchronous": (P, I, in_place(lambda x, g: dist.all_reduce(x, group=g, async_op=True).wait())),
    "barrier": (I, I, in_place(lambda x, g: dist.barrier(g))),
    "functional sum": (P, I, lambda x, g: funcol.all_reduce(x, "sum", g)),
    "functional sums": (P, I, lambda x, g: funcol.all_reduce_coalesced([x, x], "sum", g)[1]),
    "functional gather": (S(1), I, lambda x, g: funcol.all_gather_tensor(x, 1, g)),
    "functional scatter": (P, S(1), lambda x, g: funcol.reduce_scatter_tensor(x, "sum", 1, g)),
    "functional broadcast": (I, I, lambda x, g: funcol.broadcast(x, 0, g)),
    "nn sum": (P, I, lambda x, g: dist_nn.all_reduce(x, group=g)),
    "nn gather": (S(1), I, lambda x, g: torch.cat(dist_nn.all_gather(x, g), 1)),
}


def move(src, dst, collective, mesh):
    assert_type(collective(typed(mesh, src, 12, 12), group(mesh)), {mesh.tp: dst})


for name, (src, dst, collective) in MOVES.items():
    add(name, "ok", partial(move, src, dst, collective))
    add(f"{name} of another type", "bug", partial(move, S(0) if src is I else I, dst, collective))
for name, verdict, src, collective in [
    ("gather on the wrong dimension", "bug", S(1), lambda x, g: into_tensor(x, g).view(12, -1)),
    ("join on the wrong dimension", "bug", S(0), lambda x, g: torch.cat(into_list(x, g), 1)),
    ("join in reverse", "bug", S(0), lambda x, g: torch.cat(into_list(x, g)[::-1])),
    ("reduce alone", "bug", P, in_place(lambda x, g: dist.reduce(x, first(g), group=g))),
    ("no wait", "bug", P, in_place(lambda x, g: dist.all_reduce(x, group=g, async_op=True))),
    ("sum of a view with gaps", "bug", P, lambda x, g: dist.all_reduce(x[:, :2], group=g)),
    ("maximum of a slice", "bug", S(0), lambda x, g: x.amax(0)),
    ("minimum of maxima", "bug", S(0), lambda x, g: funcol.all_reduce(x.amax(0), "min", g)),
]:
    add(name, verdict, partial(move, src, I, collective))


def with_nn_sum(after, mesh):
    """Its backward is another sum, which is right only if the ranks go on to do different work."""
    x = typed(mesh, P, grad=True)
    (dist_nn.all_reduce(x, group=group(mesh)) @ typed(mesh, after, 8, 2)).square().sum().backward()


add("nn sum before different work", "ok", partial(with_nn_sum, S(1)))
add("nn sum before the same work", "bug", partial(with_nn_sum, I), "once for each rank")


def ring(declared, mesh):
    x, g, rank = typed(mesh, S(0)), group(mesh), mesh.tp.rank
    received = torch.empty_like(x)
    sent = dist.isend(x, group=g, group_dst=(rank + 1) % mesh.tp.size)
    dist.recv(received, group=g, group_src=(rank - 1) % mesh.tp.size)
    sent.wait()
    (assert_type(received, {mesh.tp: declared, mesh.dp: I}) if declared else received).exp()


add("received and declared", "ok", partial(ring, S(0)))
add("received and not declared", "unchecked", partial(ring, None), "received")
add("received and taken for the same", "unchecked", partial(ring, I), "received")

# Megatron.


def mlp(sequence_parallel, times, mesh):
    model, stream = megatron.MLP(megatron.Parallel(group(mesh), **times), sequence_parallel), mesh.tp
    for weight, sharding in zip(model.parameters(), (S(0), S(0), S(1), R if sequence_parallel else I), strict=True):
        assert_type(weight, {stream: sharding})
    model(typed(mesh, S(0) if sequence_parallel else I, 6, 2, 8, grad=True)).square().sum().backward()
    model.finish_gradients()
    torch.optim.AdamW(model.parameters()).step()


for sequence_parallel, name in ((False, "mlp"), (True, "sequence-parallel mlp")):
    add(name, "ok", partial(mlp, sequence_parallel, {}))
    for which in ("forward", "backward", "bias")[: 2 + sequence_parallel]:
        for times in (0, 2):
            add(f"{name} with {times} {which} sums", "bug", partial(mlp, sequence_parallel, {which: times}))


def embedding(mistake, times, mesh):
    model = megatron.Embedding(megatron.Parallel(group(mesh), **times), mistake)
    assert_type(model.weight, {mesh.tp: S(0)})
    ids = assert_type(torch.empty(2, 6, dtype=torch.long), {mesh.tp: I, mesh.dp: S(0)})
    model(ids).square().sum().backward()
    assert_type(model.weight.grad, {mesh.tp: S(0), mesh.dp: P})


def cross_entropy(times, mesh):
    logits = assert_type(torch.empty(2, 6, 4, requires_grad=True), {mesh.tp: S(2), mesh.dp: S(0)})
    target = assert_type(torch.empty(2, 6, dtype=torch.long), {mesh.tp: I, mesh.dp: S(0)})
    loss = megatron.CrossEntropy.apply(logits, target, megatron.Parallel(group(mesh), **times))
    assert_type(loss, {mesh.tp: I}).sum().backward()
    assert_type(logits.grad, {mesh.tp: S(2), mesh.dp: S(0)})


add("embedding", "ok", partial(embedding, None, {}))
add("cross-entropy", "ok", partial(cross_entropy, {}))
add("cross-entropy with no maximum", "bug", partial(cross_entropy, {"maximum": 0}), "ReduceOp.MAX")
for times in (0, 2):
    add(f"embedding with {times} sums", "bug", partial(embedding, None, {"forward": times}))
    for which in ("picked", "total"):
        add(f"cross-entropy with {times} sums of the {which}", "bug", partial(cross_entropy, {which: times}))
for mistake in ("start", "bound", "offset", "mask"):
    add(f"embedding with a wrong {mistake}", "refused", partial(embedding, mistake, {}))


@case("ok")
def cross_entropy_by_autograd(mesh):
    logits, tp = typed(mesh, S(1), 6, 4, grad=True), megatron.Parallel(group(mesh))
    local = typed(mesh, I, 6, dtype=torch.long) - mesh.tp.rank * 4
    inside = (local >= 0) & (local < 4)
    picked = logits.gather(-1, local.clamp(0, 3).unsqueeze(-1)).squeeze(-1) * inside
    total = megatron.ReduceFromRegion.apply(logits.exp().sum(-1), tp)
    (total.log() - megatron.ReduceFromRegion.apply(picked, tp)).sum().backward()


# DTensor.


def product(mesh):
    devices = mesh.device_mesh("tp")
    x = DTensor.from_local(typed(mesh, S(1), grad=True), devices, [Shard(1)])
    return x @ distribute_tensor(torch.randn(x.shape[1], 6, requires_grad=True), devices, [Shard(0)])


@case("bug", "pending sum over tp")
def partial_taken_for_the_whole(mesh):
    product(mesh).to_local().relu()


@case("bug", "but is P")
def partial_taken_out_by_its_attribute(mesh):
    assert_type(product(mesh)._local_tensor, {mesh.tp: I})


@case("ok")
def partial_summed_by_hand(mesh):
    terms = assert_type(product(mesh).detach().to_local(), {mesh.tp: P})
    dist.all_reduce(terms, group=group(mesh))
    terms.relu()


@case("ok")
def redistributed(mesh):
    y = product(mesh)
    rows = assert_type(y.redistribute(placements=[Shard(1)]).to_local(), {mesh.tp: S(1)})
    whole = assert_type(y.full_tensor(), {mesh.tp: I})
    print(y.sum().item(), y.placements)
    torch.autograd.backward([rows.square().sum(), whole.square().mean()])


def local_weight(grad_placements, other, mesh):
    weight = distribute_tensor(torch.randn(8, requires_grad=True), mesh.device_mesh("tp"), [Replicate()])
    (typed(mesh, other) * weight.to_local(grad_placements=grad_placements)).square().sum().backward()


add("replicated, for the same work", "ok", partial(local_weight, None, I))
add("replicated, for different work", "bug", partial(local_weight, None, S(0)), "grad_placements")
add("a partial gradient of different work", "ok", partial(local_weight, [Partial()], S(0)))
add("a partial gradient of the same work", "bug", partial(local_weight, [Partial()], I), "grad_placements")


def from_local(sharding, placement, mesh):
    DTensor.from_local(typed(mesh, sharding), mesh.device_mesh("tp"), [placement]).full_tensor().exp()


for sharding in (I, P, S(0)):
    for placement, fitting in ((Replicate(), I), (Partial(), P), (Shard(0), S(0))):
        verdict = "ok" if sharding == fitting else "bug"
        add(f"from_local of {sharding} as {placement}", verdict, partial(from_local, sharding, placement))


@case("bug", "from_local")
def slice_distributed_as_the_whole(mesh):
    distribute_tensor(typed(mesh, S(0)), mesh.device_mesh("tp"), [Replicate()])


@case("unchecked", "differs between the ranks")
def dtensor_times_the_rank(mesh):
    product(mesh) * mesh.tp.rank


@case("unchecked")
def uneven_shards(mesh):
    x = distribute_tensor(torch.randn(7, 4), mesh.device_mesh("tp"), [Shard(0)])
    assert_type((x * 2).full_tensor(), {mesh.tp: I})
    x.to_local().exp()


def parallelized(sequence_parallel, mesh):
    devices = init_device_mesh("cpu", (mesh.dp.size, mesh.tp.size), mesh_dim_names=("dp", "tp"))["tp"]
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
    layout, stream = (Shard(1), S(1)) if sequence_parallel else (Replicate(), I)
    plan = {"1": ColwiseParallel(input_layouts=layout), "3": RowwiseParallel(output_layouts=layout)}
    parallelize_module(model, devices, plan | ({"0": SequenceParallel()} if sequence_parallel else {}))
    x = assert_type(torch.empty(2, 6, 8, requires_grad=True), {mesh.dp: S(0), mesh.tp: stream})
    assert_type(x + model(x), {mesh.dp: S(0), mesh.tp: stream}).square().sum().backward()
    assert_type(model[1].weight.grad, {mesh.dp: P, mesh.tp: S(0)})
    for weight in model.parameters():
        grad = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
        dist.all_reduce(grad, group=mesh.process_group(mesh.dp))
    torch.optim.AdamW(model.parameters(), foreach=False).step()


add("parallelize_module", "ok", partial(parallelized, False))
add("parallelize_module with SequenceParallel", "ok", partial(parallelized, True))


@case("ok")
def device_mesh_from_a_tensor(mesh):
    devices = DeviceMesh("cpu", torch.arange(dist.get_world_size()).view(mesh.dp.size, mesh.tp.size))
    x = distribute_tensor(torch.ones(12, 12), devices, [Shard(0), Shard(1)])
    assert_type(x.to_local(), {mesh.dp: S(0), mesh.tp: S(1)})


@case("bug", "pending sum")
def local_mean_of_a_dtensor(mesh):
    distribute_tensor(torch.ones(12), mesh.device_mesh("tp"), [Shard(0)]).mean().to_local().exp()


@case("unchecked", "FSDP")
def fsdp(mesh):
    fully_shard(nn.Linear(6, 6), mesh=mesh.device_mesh("tp"))(torch.ones(2, 6)).sum().backward()


# Other habits.


@case("ok")
def own_slice_in_the_gathered_list(mesh):
    x = typed(mesh, S(1))
    parts = [torch.empty_like(x) for _ in range(mesh.tp.size)]
    parts[mesh.tp.rank] = x
    dist.all_gather(parts, x, group(mesh))
    assert_type(torch.cat(parts, -1), {mesh.tp: I})
    assert_type(x * 2, {mesh.tp: S(1)})


@case("ok")
def nn_gather_before_different_work(mesh):
    whole = torch.cat(dist_nn.all_gather(typed(mesh, S(1), grad=True), group(mesh)), 1)
    (whole @ typed(mesh, S(1), whole.shape[1], 2)).square().sum().backward()


@case("ok")
def noise_from_one_seed(mesh):
    torch.manual_seed(1)
    assert_type(typed(mesh, I) + torch.randn(8), {mesh.tp: I})


@case("bug", "seed")
def replicas_seeded_apart(mesh):
    torch.manual_seed(mesh.tp.rank)
    assert_type(nn.Linear(8, 8).weight, {mesh.tp: I})


@case("unchecked", "chosen by the rank")
def write_to_own_slice(mesh):
    x = typed(mesh, I, 12, 2)
    x.chunk(mesh.tp.size)[mesh.tp.rank].mul_(2)


@case("bug")
def sum_of_half_a_tensor(mesh):
    x = typed(mesh, P)
    dist.all_reduce(x[:2], group=group(mesh))
    x.exp()
