"""Faults of the delta net and the vision tower."""

from tests.check.faults.planting import after_building, redeclare, swap_axes, wrap
from tests.check.faults.table import CP, DP, NO_SP, TP, hybrid_fault
from tests.check.faults.wrong_models import WRONG_LOSS, as_one_document, attend_across_boundaries
from truemesh.check import trace
from truemesh.data import collate
from truemesh.layers import Batch, delta_net, embedding, vision
from truemesh.layers.delta_net import GatedDeltaNet
from truemesh.spmd import I, Mesh


@hybrid_fault(NO_SP, "check", r"gradient of .*linear_attn\.norm\.weight should be I on tp, but is P")
def delta_net_norm_gradient_not_summed():
    after_building(GatedDeltaNet, lambda layer: redeclare(layer.norm, "weight", tp=I))


@hybrid_fault(TP, "check", r"should be I on tp, but is P(?s:.*)embedding\.py")
def image_gradient_not_summed():
    wrap(embedding, "on_stream", lambda real, mesh: I)


@hybrid_fault(CP, "check", r"convolve needs all of dimension 1, which is split over cp")
def delta_net_on_own_tokens_alone():
    def forget_cp(layer):
        for each in (layer, *layer.conv1d.values()):
            swap_axes(each, cp=Mesh().cp)

    after_building(GatedDeltaNet, forget_cp)


@hybrid_fault(TP, "check", r"should be S\(1\) on tp(?s:.*)patch_embed")
def patch_positions_not_offset():
    wrap(vision._VisionUnit, "own", lambda real, unit, x: x[:, : x.shape[1] // unit.mesh.tp.size])


@hybrid_fault(DP, "check", r"would hang(?s:.*)when it has no image")
def a_rank_with_no_image_skips_the_tower():
    # A run's batches come from the one, and those of `check` from the other.
    for module in (collate, trace):
        wrap(module, "lay_out_images", lambda real, *args: None, when=lambda placed, *rest: not placed, seam="images")


@hybrid_fault("", "transformers", WRONG_LOSS)
def convolution_across_documents():
    wrap(delta_net, "convolve", lambda real, x, weight, places: real(x, weight, as_one_document(places)))


@hybrid_fault("", "transformers", WRONG_LOSS)
def state_across_documents():
    def delta_rule(real, q, k, v, decay, beta, places, kernels):
        return real(q, k, v, decay, beta, as_one_document(places), kernels)

    wrap(delta_net, "delta_rule", delta_rule)


@hybrid_fault("", "transformers", WRONG_LOSS)
def attention_across_images():
    attend_across_boundaries(vision)


@hybrid_fault("", "transformers", WRONG_LOSS)
def images_take_the_positions_of_text():
    wrap(Batch, "rope_positions", lambda real, batch: batch.positions, when=lambda batch: batch.images is not None)
