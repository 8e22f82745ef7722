"""Every causal type of the installed transformers trains with transformers' own numbers, or is refused with a cause."""

from contextlib import closing, suppress

import pytest
import torch

from tests import fixtures
from tests.api.engines import engine_on
from tests.models import every_type
from tests.models.test_transformers import summed_loss
from tests.models.test_untrained import exported
from truemesh.errors import InputError
from truemesh.launch import local
from truemesh.launch.fork_server import ForkServer
from truemesh.models.registry import FAMILIES
from truemesh.models.source import find_model
from truemesh.spmd import Mesh

pytestmark = pytest.mark.slow
ROWS = fixtures.documents(6)
# Of those that train in transformers. The test of each type holds this list to what happens.
REFUSED = dict.fromkeys(["cpmant", "prophetnet", "xlnet"], "is not causal")
# No tiny model of these trains on token ids in transformers, so there is nothing to compare with.
WITHOUT_REFERENCE = {
    *("dots3_note", "emu3", "gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "mllama"),
    *("musicgen", "musicgen_melody", "qwen4_exp", "qwen4_exp_text", "reformer"),
}


@pytest.fixture(scope="module", autouse=True)
def _ranks_that_have_imported_transformers():
    server = ForkServer(["torch._dynamo", "truemesh.api.worker", "transformers.models.gpt2.modeling_gpt2"])
    with pytest.MonkeyPatch.context() as patch, closing(server):
        patch.setattr(local, "_warm_servers", [server])
        yield


def _trained_in_transformers(kind, folder):
    """The mean loss and the gradient's norm. None if no tiny model of this type trains on token ids."""
    for cut in (every_type.shallow, dict):
        with suppress(Exception):
            every_type.built(cut(every_type.tiny_config(kind))).save_pretrained(folder)
            total, count = summed_loss(model := every_type.reopened(folder).train(), ROWS)
            (total / count).backward()
            grads = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
            return total.item() / count, torch.nn.utils.get_total_norm(grads).item()
    return None


@pytest.mark.parametrize("kind", every_type.TYPES)
def test_a_type_trains_as_in_transformers_or_is_refused(kind, tmp_path):
    expected = _trained_in_transformers(kind, base := tmp_path / "base")
    assert (expected is None) == (kind in WITHOUT_REFERENCE)
    if expected is None:
        return
    keys = {"train.dtype": "float32", "train.recompute": "full", "data.seq_len": 48, "optim.lr": 1e-3}
    if kind in REFUSED:
        with pytest.raises(InputError, match=REFUSED[kind]):
            engine_on(str(base), "dp_shard=2", **keys)
        return
    with engine_on(str(base), "dp_shard=2", **keys) as engine:
        assert engine.forward_backward(ROWS) == pytest.approx(expected[0], rel=1e-5)
        assert engine.step()["grad_norm"] == pytest.approx(expected[1], rel=1e-3)
        after = -torch.cat(engine.logprobs(ROWS)).mean().item()
        engine.export(tmp_path / "export")
    assert after < expected[0]
    model = every_type.reopened(tmp_path / "export")
    if kind not in FAMILIES:  # a family exports the published layout, which may not be transformers'
        assert exported(tmp_path / "export").keys() == exported(base).keys()
    if kind not in FAMILIES and any("expert" in name for name in model.state_dict()):
        # The run's own attention. Another rounds otherwise, and a router's near tie may then fall the other way.
        model.set_attn_implementation(find_model(str(base)).build(Mesh()).inner.config._attn_implementation)
    with torch.no_grad():
        total, count = summed_loss(model, ROWS)
    assert total.item() / count == pytest.approx(after, rel=1e-5)


def test_few_are_refused():
    assert REFUSED.keys() <= {*every_type.TYPES}
    assert len(REFUSED) < 0.1 * len(every_type.TYPES)
