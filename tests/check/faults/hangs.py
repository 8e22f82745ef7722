"""Ranks that enter different collectives."""

from tests.check.faults.planting import wrap
from tests.check.faults.table import DP, EP, fault, moe_fault
from truemesh.engine import RankEngine
from truemesh.layers import moe


def combine_only_if(has_work):
    def combine(real, rows, route):
        return real(rows, route) if has_work(rows, route) else rows.new_zeros(*route.shape[:-1], rows.shape[-1])

    wrap(moe, "combine", combine)


@moe_fault(EP, "check", r"would hang(?s:.*)its experts get no token")
def a_rank_with_no_token_skips_combine():
    combine_only_if(lambda rows, route: len(rows))


@moe_fault(EP, "check", r"pending sum over dp_shard|differs between the ranks")
def a_branch_on_the_expert_load():
    combine_only_if(lambda rows, route: route.sizes.sum() > 0)


@fault(DP, "check", r"would hang(?s:.*)rank 1 \(dp_shard 1\) is next in an all-gather")
def a_rank_skips_a_collective():
    def count(real, engine, batches):
        if engine.mesh.dp.rank == 0:
            real(engine, batches)
        return real(engine, batches)

    wrap(RankEngine, "_count", count)
