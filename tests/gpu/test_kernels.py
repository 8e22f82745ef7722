"""Each fast kernel beside plain code in float32, and what is said when one cannot run."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.gpu.runs import ROUNDING, relative_error
from tests.gpu.simulated import runtime
from tests.kernels import test_branches
from tests.kernels.test_attention import places_of
from tests.kernels.test_delta_rule import operands, with_gradients
from truemesh._torch import attention as torch_attention
from truemesh.devices import nvidia_generation
from truemesh.kernels import delta_fla
from truemesh.kernels.attention import attend
from truemesh.kernels.delta_rule import delta_rule
from truemesh.kernels.grouped import grouped_linear
from truemesh.kernels.mamba import selective_scan

# With a document of one token, and one that is longer than a kernel's tile.
PLACES = places_of([[300, 1, 83], [17, 367]])
WHOLE_ROWS = places_of([[384], [384]])
# One trunk in each row. Of each document: its first position, and its length.
BRANCHES = test_branches.places_of([[(0, 200), (150, 100), (150, 1), (2, 83)], [(0, 70), (70, 157), (64, 157)]])


def assert_matches_plain_code(function, inputs, gpu, tolerance, dtype=torch.bfloat16):
    """`function` is given the inputs, and a device. The result and each gradient are compared."""
    rounded = [t.detach().to(dtype) for t in inputs]
    on_gpu, on_cpu = [t.to(gpu).requires_grad_() for t in rounded], [t.float().requires_grad_() for t in rounded]
    results = (with_gradients(function(*each, each[0].device), each) for each in (on_gpu, on_cpu))
    errors = [relative_error(*pair).item() for pair in zip(*results, strict=True)]
    assert all(error < tolerance for error in errors), errors
    return f"{max(errors):.2%}"


def attention_case(
    gpu, heads=(4, 2), widths=(64, 64), queries=slice(None), sinks=False, dtype=torch.bfloat16, **options
):
    torch.manual_seed(0)
    on_host = options.pop("places", PLACES)
    q = torch.randn(*PLACES[:, queries].shape, heads[0], widths[0])
    k, v = (torch.randn(*PLACES.shape, heads[1], width) for width in widths)

    def function(q, k, v, *rest):
        *sinks, device = rest
        places = on_host.to(device)
        return attend(q, k, v, places[:, queries], places, sinks=next(iter(sinks), None), **options)

    # The weights, the result, its gradient and that of the scores are each rounded once.
    return assert_matches_plain_code(function, [q, k, v, *[torch.randn(heads[0])] * sinks], gpu, 3 * ROUNDING, dtype)


ATTENTION = {
    "qwen3": {"heads": (16, 8), "widths": (128, 128)},
    "qwen3 whole rows": {"heads": (16, 8), "widths": (128, 128), "places": WHOLE_ROWS},
    "sinks whole rows": {"heads": (8, 1), "sinks": True, "places": WHOLE_ROWS},
    "qwen3.5 whole rows": {"heads": (8, 2), "widths": (256, 256), "places": WHOLE_ROWS},
    "qwen3.5": {"heads": (8, 2), "widths": (256, 256)},
    "latent": {"heads": (2, 2), "widths": (192, 128)},
    "sinks": {"heads": (8, 1), "sinks": True},
    "window": {"window": 128, "sinks": True},
    "images": {"heads": (2, 2), "widths": (72, 72), "causal": False},
    "cp": {"queries": [*range(96, 192), *range(192, 288)]},
    "cp zigzag": {"queries": [*range(96), *range(288, 384)]},
    "cp window": {"queries": [*range(96), *range(288, 384)], "window": 20},
    "branches": {"places": BRANCHES},
    "branches window": {"places": BRANCHES, "window": 20, "sinks": True},
    "branches cp": {"places": BRANCHES, "queries": [*range(96), *range(288, 384)]},
    "cp images": {"queries": slice(192, None), "causal": False},
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(gpu, untried, capfd, record_property, case):
    record_property("error", attention_case(gpu, **ATTENTION[case]))
    assert "warning" not in capfd.readouterr().err


def grouped_case(gpu, inputs=64, outputs=128, dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = torch.tensor([7, 0, 130, 1, 0])
    tensors = torch.randn(138, inputs), torch.randn(5, outputs, inputs)
    return assert_matches_plain_code(
        lambda x, weight, device: grouped_linear(x, weight, sizes.to(device)), tensors, gpu, ROUNDING, dtype
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 128), (1, 13)])
def test_grouped_matmul(gpu, untried, capfd, record_property, inputs, outputs):
    record_property("error", grouped_case(gpu, inputs, outputs))
    assert ("one at a time" in capfd.readouterr().err) == (nvidia_generation(gpu) not in (9, 10))


def delta_rule_case(gpu, dtype=torch.bfloat16, places=PLACES):
    def function(q, k, v, decay, beta, device):
        kernels = "reference" if device.type == "cpu" else "auto"
        # Its first use, and so its trial, may be within a recomputed block.
        return checkpoint(delta_rule, q, k, v, decay.float(), beta, places.to(device), kernels, use_reentrant=False)

    # Its chunks have about ten intermediate results in bfloat16.
    return assert_matches_plain_code(function, operands(PLACES, 32, 32, rate=0.1), gpu, 4 * ROUNDING, dtype)


@pytest.mark.parametrize("places", [PLACES, BRANCHES], ids=["documents", "branches"])
def test_delta_rule(gpu, untried, capfd, record_property, places):
    record_property("error", delta_rule_case(gpu, places=places))
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("places", [PLACES, BRANCHES], ids=["documents", "branches"])
def test_mambas_scan_in_fla(gpu, untried, capfd, record_property, places):
    def function(x, decay, B, C, device):
        return selective_scan(
            x, decay.float(), B, C, places.to(device), "reference" if device.type == "cpu" else "auto"
        )

    torch.manual_seed(0)
    x, decay = torch.randn(*places.shape, 2, 3, 32), -torch.rand(*places.shape, 2, 3) / 10
    inputs = x, decay, *(10 * torch.randn(2, *places.shape, 2, 32))
    record_property("error", assert_matches_plain_code(function, inputs, gpu, 4 * ROUNDING))
    assert list(delta_fla._FAULTS.values()) == [""] and "warning" not in capfd.readouterr().err


def test_an_fla_that_drops_a_state_is_not_given_branches(gpu, untried, capfd, monkeypatch):
    real = delta_fla._kernel()

    def forgetful(*operands, initial_state=None, **options):
        return real(*operands, initial_state=None if initial_state is None else 0 * initial_state, **options)

    monkeypatch.setattr(delta_fla, "_kernel", lambda: forgetful)
    delta_rule_case(gpu, places=BRANCHES)
    assert capfd.readouterr().err.count("gives wrong results") == 1


@pytest.mark.parametrize(
    ("case", "said"),
    [(attention_case, "plain matmuls"), (grouped_case, "one at a time"), (delta_rule_case, "needs train.dtype")],
)
def test_float32_runs_the_slow_way_and_says_so_once(gpu, untried, capfd, case, said):
    for _ in range(2):
        case(gpu, dtype=torch.float32)
    assert (err := capfd.readouterr().err).count("warning") == err.count(said) == 1


def _missing():
    raise ModuleNotFoundError("No module named 'fla'")


def _wrong(q, k, v, decay, beta, **_):
    return v * (q * k).sum((2, 3))[..., None, None] * (decay * beta)[..., None], None


@pytest.mark.parametrize(("kernel", "said"), [(_missing, "is not installed"), (lambda: _wrong, "gives wrong results")])
def test_without_a_sound_fla(gpu, untried, capfd, monkeypatch, kernel, said):
    monkeypatch.setattr(delta_fla, "_kernel", kernel)
    delta_rule_case(gpu)
    assert capfd.readouterr().err.count(said) == 1


def test_a_wrong_kernel_gives_way_to_the_next(gpu, untried, capfd, monkeypatch):
    """Here one has another scale, and the other no causal mask."""
    cudnn, flash = torch_attention.cudnn_attention, torch_attention.gpu_flash
    monkeypatch.setattr(torch_attention, "cudnn_attention", lambda *each, scale: cudnn(*each, scale=2 * scale))
    monkeypatch.setattr(
        torch_attention, "gpu_flash", lambda *each: flash(*each[:3], each[3]._replace(causal=False), each[4])
    )
    attention_case(gpu, places=WHOLE_ROWS)
    assert capfd.readouterr().err.count("gives wrong results") == 1 + ((nvidia_generation(gpu) or 0) >= 9)


def test_an_a100_is_told_of_its_grouped_matmul(gpu, is_simulated, untried, capfd, monkeypatch):
    monkeypatch.setattr(runtime.state, "capability", (8, 0))
    grouped_case(gpu)
    attention_case(gpu, places=WHOLE_ROWS)
    said = capfd.readouterr().err
    assert said.count("warning") == said.count("synchronizing") == (nvidia_generation(gpu) not in (9, 10))
    assert said or not is_simulated


def test_a_logsumexp_that_is_padded_as_on_rocm(gpu, untried, capfd, monkeypatch):
    monkeypatch.setattr(runtime.state, "pads_logsumexp", True)
    attention_case(gpu, **ATTENTION["cp window"])
    assert "warning" not in capfd.readouterr().err


def test_a_grouped_matmul_that_leaves_empty_groups_unwritten(gpu, untried, monkeypatch):
    monkeypatch.setattr(runtime.state, "skips_empty_groups", True)
    grouped_case(gpu)


def test_running_out_of_memory_is_not_blamed_on_a_kernel(gpu, untried, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch_attention, "gpu_flash", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        attention_case(gpu)
