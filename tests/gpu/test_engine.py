"""The Python API, and a model with auxiliary losses and a skip connection, beside float32 on one CPU."""

import pytest
import torch

from tests.api.engines import engine_on, exercise
from tests.gpu.runs import ROUNDING, TOLERANCE

MODEL = "examples.long_skip:build"


@pytest.mark.parametrize("layout", ["train.compile=blocks", "pp=2", "cp=2"])
def test_every_call(is_simulated, layout):
    keys = {"train.device": "cuda", "train.dtype": "bfloat16", "optim.lr": 1e-4}
    with engine_on(MODEL, layout, **keys, **{"train.compiler": "aot_eager" if is_simulated else "inductor"}) as engine:
        got = exercise(engine)
    with engine_on(MODEL, **keys | {"train.device": "cpu", "train.dtype": "float32"}) as engine:
        right = exercise(engine)
    for key in ("logprobs", "unequal calls", "all rows", "each row"):
        torch.testing.assert_close(got[key], right[key], rtol=ROUNDING, atol=0)
    for key in ("first step", "second step"):
        assert got[key] == pytest.approx(right[key], rel=TOLERANCE)
    assert {tensor.device.type for tensor in [*got["weights"].values(), *got["logprobs"]]} == {"cpu"}
