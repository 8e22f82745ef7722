import pytest

from tests.check import faults


@pytest.fixture(autouse=True)
def _uproot():
    """A planted fault changes truemesh itself, and would fail whichever test came next."""
    with faults.watching():
        yield


@pytest.fixture(scope="session")
def deep_model(tmp_path_factory):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 40}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=11, **sizes)).save_pretrained(
        folder := tmp_path_factory.mktemp("deep")
    )
    return {"model.name": str(folder), "data.seq_len": 32, "train.batch": 2}
