"""A wrong scale."""

from torch.distributed.fsdp import FSDPModule

from tests.check.faults.models import CONFIG
from tests.check.faults.planting import wrap
from tests.check.faults.table import CP, DP, PP, TP, fault, moe_fault
from truemesh._torch import pipelining as torch_pipelining
from truemesh.engine import RankEngine
from truemesh.layers import Router, attention, context
from truemesh.parallel import fsdp2
from truemesh.parallel.weights import Weights
from truemesh.spmd import I, P, R, redistribute
from truemesh.spmd.mesh import TOKENS


@fault(DP, "check", r"not linear in its operand, which is a pending sum over dp_shard")
def mean_of_the_ranks_means():
    def count(real, engine, batches):
        _, *others = real(engine, batches)
        return sum(batch.counts()[0] for batch in batches) * engine.mesh.dp_cp.size, *others

    wrap(RankEngine, "_count", count)


@fault(DP, "verify", r"in the loss(?s:.*)the step itself")
def mean_of_micro_batch_means():
    step = {}

    def count(real, engine, batches):
        counts = real(engine, batches)
        step.update(targets=counts[0], micro_batches=len(batches))
        return counts

    def loss(real, weights, batch, x):
        own = redistribute(batch.counts()[0], weights.mesh.dp_cp, P, I)
        # The engine then divides by the step's targets.
        return real(weights, batch, x) * step["targets"] / own / step["micro_batches"]

    wrap(RankEngine, "_count", count)
    wrap(Weights, "forward", loss)


def scale_backward_by(axis):
    def loss(real, weights, batch, x):
        y = real(weights, batch, x).clone()
        y.register_hook(lambda grad: grad * getattr(weights.mesh, axis).size)
        return y

    wrap(Weights, "forward", loss)


@fault(TP, "verify", r"step 1 .* gradient")
def loss_times_tp():
    scale_backward_by("tp")


@fault(CP, "verify", r"step 1 .* gradient")
def loss_times_cp():
    scale_backward_by("cp")


@fault(PP, "verify", r"step 1 .* gradient")
def schedule_divides_again():
    def dividing(real, name):
        return lambda *args, **options: real(name)(*args, **options | {"scale_grads": True})

    wrap(torch_pipelining, "schedule_class", dividing)


@fault(DP, "verify", r"step 1 .* gradient")
def fsdp_averages():
    wrap(FSDPModule, "set_gradient_divide_factor", lambda real, module, factor: real(module, 2.0))


@fault(TP, "verify", r"forward of model\.layers\.0\.self_attn\b")
def attention_scaled_by_local_width():
    def attend(real, q, *rest, **options):
        return real(q * q.shape[attention.HEADS] / CONFIG["num_attention_heads"], *rest, **options)

    wrap(context, "attend_across", attend)


@moe_fault("dp_shard=4,ep=2", "verify", r"step 1 .* gradient \(.*experts")
def expert_gradients_off_by_ep():
    wrap(
        FSDPModule,
        "set_gradient_divide_factor",
        lambda real, experts, factor: real(experts, float(experts.layers[0].mesh.ep.size)),
        when=lambda module, factor: isinstance(module, fsdp2._ExpertsOf),
    )


@moe_fault(TP, "verify", r"step 1 .* \(aux_loss\)")
def aux_loss_scaled_by_local_tokens():
    def report(real, router, scores, *rest):
        router.local_tokens = scores.shape[TOKENS]
        real(router, scores, *rest)

    def balancing_loss(real, router, shares, counts):
        of_row = redistribute(counts, router.mesh.tp, P, R).sum(-1, keepdim=True) // router.top_k
        # The real one then divides the shares by the row's tokens.
        return real(router, shares * of_row / router.local_tokens, counts)

    wrap(Router, "_report", report)
    wrap(Router, "_balancing_loss", balancing_loss)


@moe_fault(DP, "check", r"pending sum over dp_shard(?s:.*)router\.py")
def aux_loss_pooled_over_the_micro_batch():
    wrap(Router, "_balancing_loss", lambda real, router, shares, counts: real(router, shares, counts.sum(0, True)))
