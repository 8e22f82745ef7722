"""A conversation whose history its template rewrites is several documents, and still one row to the caller."""

import pytest
import torch

from tests.api.engines import engine_on, of_a_row, ranking
from tests.data.chatting import Lesson, answer, tokenizer_files, tokenizer_for, trl_template, user
from truemesh.files import write_files

ROWS = [
    {"messages": [user("Q"), answer("A", "R"), user("Again"), answer("Wrong", loss=False), user("No"), answer("B")]},
    {"messages": [user("Q"), answer("C")]},
]


@pytest.mark.parametrize("layout", ["", pytest.param("dp_shard=2", marks=pytest.mark.slow)])
def test_a_row_has_the_log_probabilities_of_all_its_turns(tmp_path, capfd, layout):
    write_files(tmp_path, tokenizer_files(trl_template("qwen3")))
    with engine_on("llama-tiny", layout, **{"model.tokenizer": str(tmp_path), "data.seq_len": 128}) as engine:
        found = engine.logprobs(ROWS)
        for row, own in zip(ROWS, found, strict=True):
            turns = Lesson(tokenizer_for("qwen3"), row).turns
            alone = [{"input_ids": before + ids, "labels": [-100] * len(before) + ids} for before, ids in turns]
            torch.testing.assert_close(own, torch.cat(engine.logprobs(alone)))
        assert engine.forward_backward(ROWS, ranking) == pytest.approx(ranking(found).item())
        by_row = sum(of_a_row(own, index) for index, own in enumerate(found))
        assert engine.forward_backward(ROWS, row_loss=of_a_row) == pytest.approx(by_row.item())
    assert capfd.readouterr().err.count("1 assistant turn: not learnt") == 1
