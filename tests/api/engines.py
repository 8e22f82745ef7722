import torch

from tests import fixtures
from truemesh import Engine

LR, EPS, DECAY, CLIP = 1e-2, 1e-4, 0.1, 0.25
KEYS = {
    "data.seq_len": 24,
    "train.micro_batch": 1,
    "train.dtype": "float64",
    "train.device": "cpu",
    "train.check": False,
    "moe.aux_loss": 0.0,
    "moe.bias_rate": 0.0,
    "optim.lr": LR,
    "optim.eps": EPS,
    "optim.clip": CLIP,
    "optim.schedule": "constant",
    "optim.warmup": 0,
    "optim.groups": [{"match": "*", "weight_decay": DECAY}],
}
ROWS = fixtures.documents(12)


def engine_on(model, layout="", **keys):
    return Engine(**KEYS | {"model.name": model} | fixtures.mesh_keys(layout) | keys)


def ranking(logprobs):
    """No sum over rows: each row's gradient depends on all the others."""
    totals = torch.stack([row.sum() / 10 for row in logprobs])
    return -(totals.log_softmax(0) * torch.linspace(0, 1, len(totals), dtype=totals.dtype)).sum()


def of_a_row(logprobs, index):
    return (logprobs.sum() / (10 + index)).square()


def exercise(engine, rows=ROWS):
    """Every call, and all that it returns."""
    seen = {"logprobs": engine.logprobs(rows), "one row's": engine.logprobs(rows[3:4])}
    seen["unequal calls"] = [engine.forward_backward(rows[:1]), engine.forward_backward(rows[1:])]
    seen["first step"] = engine.step()
    seen["all rows"] = [engine.forward_backward(rows, loss=ranking), engine.forward_backward(rows[:2], loss=ranking)]
    seen["each row"] = engine.forward_backward(rows[4:], row_loss=of_a_row)
    seen["second step"] = engine.step()
    return seen | {"weights": dict(engine.weights())}


def assert_close(got, expected, tolerance=1e-9):
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)
