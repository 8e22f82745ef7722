"""Models and data on which a parallel bug cannot hide.

Nothing divides evenly, no bias is zero, no norm is one, rows have unequal numbers of targets, gradients are
accumulated, and clipping fires.
"""

import json
import random
from pathlib import Path

import pytest
import torch
from PIL import Image

VOCABULARY = 67
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "attention_bias": True,
    "pad_token_id": 3,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_EXPERTS = {"moe_intermediate_size": 13, "num_experts_per_tok": 3}
_DEEPSEEK = {
    **_COMMON,
    **_EXPERTS,
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "q_lora_rank": 11,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "rope_theta": 50.0,
}
_QWEN3_5 = {
    **_COMMON,
    "head_dim": 16,
    # A delta-net head's output can be all but zero, and its norm would then blow up float32's rounding.
    "rms_norm_eps": 1e-2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]},
}
_QWEN3_5_MOE = {
    **{key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"},
    **_EXPERTS,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "num_experts": 12,
    "shared_expert_intermediate_size": 11,
}
_NO_BIAS = {key: value for key, value in _COMMON.items() if key != "attention_bias"}
_SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": 2}
_WINDOW_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_GLM = {**_COMMON, **_EXPERTS, "model_type": "glm4_moe", "n_routed_experts": 12, "rope_theta": 50.0}
_QWEN3_NEXT = {
    **_QWEN3_5,
    **_EXPERTS,
    "model_type": "qwen3_next",
    "num_experts": 12,
    "shared_expert_intermediate_size": 11,
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.75},
}
_PHI3 = {**_NO_BIAS, **_SPECIAL_IDS, "model_type": "phi3", "rope_theta": 50.0}
_OLMO3 = {
    **_COMMON,
    **_SPECIAL_IDS,
    **_WINDOW_THEN_FULL,
    "model_type": "olmo3",
    "rope_parameters": {"full_attention": _YARN | {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 20.0}},
}
_GEMMA3 = {
    **_COMMON,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 11,
    "rope_theta": 50.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 3.0},
}
_GEMMA4 = {
    **_COMMON,
    "model_type": "gemma4_text",
    "global_head_dim": 12,
    "sliding_window": 5,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 50.0,
            "partial_rotary_factor": 0.4,
            "factor": 2.0,
        },
    },
}
IMAGE_TOKEN, TOKEN_PIXELS = VOCABULARY - 1, 4
_VISION = {
    "image_token_id": IMAGE_TOKEN,
    "vision_config": {
        "depth": 2,
        "hidden_size": 24,
        "intermediate_size": 19,
        "num_heads": 3,
        "patch_size": 2,
        "out_hidden_size": 24,
        "num_position_embeddings": 16,
    },
}
# Unsorted, so that the first merger feeds the last layer. That feature is added just before the norm.
_DEEPSTACK = {
    **_VISION,
    "vision_config": {**_VISION["vision_config"], "depth": 4, "deepstack_visual_indexes": [3, 0, 1]},
}
_QWEN3_VL = {**_COMMON, "num_hidden_layers": 3, "rope_theta": 50.0}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "pad_token_id": 3,
    "mamba_head_dim": 5,
    "ssm_state_size": 7,
    "chunk_size": 8,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 13,
    "moe_shared_expert_intermediate_size": 11,
}
CONFIGS = {
    "llama": {
        **_COMMON,
        "model_type": "llama",
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_theta": 50.0,
        "rope_scaling": _LLAMA3,
    },
    "qwen3": {
        **_COMMON,
        "model_type": "qwen3",
        "rope_theta": 50.0,
        "rope_scaling": _YARN,
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    # SmolLM2's heads.
    "nine-heads": {**_COMMON, "model_type": "qwen3", "num_attention_heads": 9, "num_key_value_heads": 3},
    "one-kv-head": {**_COMMON, "model_type": "llama", "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"},
    "qwen3-moe": {
        **_COMMON,
        **_EXPERTS,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 3,
        "num_experts": 12,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "deepseek": {
        **_DEEPSEEK,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "gpt-oss": {
        **_COMMON,
        "model_type": "gpt_oss",
        "intermediate_size": 13,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "sliding_window": 5,
        # Low enough to clamp.
        "swiglu_limit": 1.0,
        "rope_theta": 50.0,
        "rope_scaling": _YARN | {"truncate": False},
    },
    # The other side of each option.
    "qwen3-moe-plain": {
        **_COMMON,
        **_EXPERTS,
        "model_type": "qwen3_moe",
        "num_experts": 12,
        "num_experts_per_tok": 1,
        "decoder_sparse_step": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "tie_word_embeddings": True,
    },
    "deepseek-plain": {
        **_DEEPSEEK,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "first_k_dense_replace": 0,
        "q_lora_rank": None,
        "v_head_dim": 17,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "rope_interleave": False,
    },
    "qwen3.5": {**_QWEN3_5, "model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3.5-moe": {**_QWEN3_5_MOE, "model_type": "qwen3_5_moe_text"},
    "qwen3.5-vision": {**_VISION, "model_type": "qwen3_5", "text_config": _QWEN3_5, "tie_word_embeddings": True},
    "qwen3.5-moe-vision": {**_VISION, "model_type": "qwen3_5_moe", "text_config": _QWEN3_5_MOE},
    "qwen3-vl-vision": {
        **_DEEPSTACK,
        "model_type": "qwen3_vl",
        "text_config": {**_QWEN3_VL, "num_key_value_heads": 1, "rope_scaling": _YARN | {"mrope_section": [2, 1, 1]}},
        "tie_word_embeddings": True,
    },
    "qwen3-vl-moe-vision": {
        **_VISION,
        "model_type": "qwen3_vl_moe",
        "vision_config": {**_VISION["vision_config"], "deepstack_visual_indexes": [0, 1]},
        "text_config": {**_QWEN3_VL, **_EXPERTS, "head_dim": 12, "num_experts": 12, "mlp_only_layers": [2]},
    },
    "qwen2": {
        **_NO_BIAS,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "mistral": {**_NO_BIAS, "model_type": "mistral", "sliding_window": 5, "num_key_value_heads": 1},
    "ministral": {**_NO_BIAS, **_WINDOW_THEN_FULL, "model_type": "ministral"},
    "mixtral": {**_NO_BIAS, "model_type": "mixtral", "sliding_window": 5, "num_local_experts": 12},
    "glm4-moe": {**_GLM, "use_qk_norm": True, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.7},
    "glm4-moe-plain": {
        **_GLM,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "partial_rotary_factor": 0.75,
        "rope_scaling": _YARN,
        "tie_word_embeddings": True,
    },
    "qwen3-next": {**_QWEN3_NEXT, "mlp_only_layers": [1]},
    "qwen3-next-plain": {
        **_QWEN3_NEXT,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "decoder_sparse_step": 2,
        "norm_topk_prob": False,
    },
    # Documents of up to 23 tokens fall on both sides of the original context.
    "phi3": {
        **_PHI3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 12,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.3, 2.5, 7.0]},
    },
    "phi3-plain": {**_PHI3, "sliding_window": 5, "tie_word_embeddings": True},
    "olmo3": {**_OLMO3, "num_key_value_heads": 1},
    "olmo3-nine-heads": {**_OLMO3, "num_attention_heads": 9, "num_key_value_heads": 3},
    "smollm3": {
        **_COMMON,
        **_SPECIAL_IDS,
        "model_type": "smollm3",
        "mlp_bias": True,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "rope_theta": 50.0,
    },
    "granite": {
        **_COMMON,
        "model_type": "granite",
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    # Low enough to cap.
    "gemma3": {**_GEMMA3, "model_type": "gemma3_text", "final_logit_softcapping": 2.0, "num_key_value_heads": 1},
    # As the small ones. Layers 3 and 4 read the keys of layer 2, and layer 5 those of layer 1.
    "gemma4": {
        **_GEMMA4,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 3, "full_attention"],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 5,
        "num_key_value_heads": 1,
        "final_logit_softcapping": 2.0,
        # A branch of five features can be all but zero, and its norm would then blow up float32's rounding.
        "rms_norm_eps": 1e-2,
    },
    # As the large ones.
    "gemma4-moe": {
        **_GEMMA4,
        **_WINDOW_THEN_FULL,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 3,
        "moe_intermediate_size": 13,
    },
    # Both at once, which nobody has published.
    "gemma4-mixed": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 9,
        "per_layer_config": {
            **{layer: {"num_key_value_heads": 3} for layer in "02"},
            **{layer: {"head_dim": 6} for layer in "13"},
        },
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 7,
        "vocab_size_per_layer_input": VOCABULARY + 4,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 2,
        "moe_intermediate_size": 13,
        "hidden_activation": "silu",
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "linear", "rope_theta": 20.0, "factor": 3.0},
            "full_attention": {**_YARN, "rope_type": "yarn", "rope_theta": 50.0},
        },
    },
    # Three groups of three heads: tp=2 pads the groups, and cp=2 the heads, unless tp=2 has left it two groups.
    "nemotron-h": {
        **_NEMOTRON,
        "hybrid_override_pattern": "M*E-M",
        "mamba_num_heads": 9,
        "n_groups": 3,
        "use_bias": True,
        "mlp_bias": True,
        "moe_latent_size": 10,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        # Both limits clamp.
        "time_step_limit": [0.3, 1.0],
    },
    "nemotron-h-plain": {
        **_NEMOTRON,
        "layers_block_type": ["mamba", "moe", "attention"],
        "mamba_num_heads": 4,
        "n_groups": 1,
        "conv_kernel": 3,
        "use_conv_bias": False,
        "mamba_hidden_act": "gelu",
        "mlp_hidden_act": "silu",
        "norm_topk_prob": False,
        "layer_norm_epsilon": 1e-3,
    },
}
# Its tower is not trained, so it is not among those whose every gradient is compared.
GEMMA3_WITH_TOWER = {
    "model_type": "gemma3",
    "text_config": _GEMMA3,
    "vision_config": {
        "hidden_size": 12,
        "intermediate_size": 7,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    },
    "mm_tokens_per_image": 4,
}
MOE = ["qwen3-moe", "deepseek", "gpt-oss"]
# The other sides of the later families' options, which only the slow tests train.
SLOW_CONFIGS = ["ministral", "glm4-moe-plain", "qwen3-next-plain", "phi3-plain", "olmo3-nine-heads", "nemotron-h-plain"]
SLOW_CONFIGS += ["gemma4-moe", "gemma4-mixed"]

RECIPE = {
    "data.seq_len": 23,
    "train.steps": 3,
    "train.batch": 8,
    "train.micro_batch": 1,
    "train.dtype": "float64",
    "train.device": "cpu",
    "train.check": False,
    "report.tensorboard": False,
    "report.picture": False,
    "moe.aux_loss": 0.1,
    "moe.bias_rate": 0.02,
    "optim.lr": 1e-2,
    # Above the rounding noise of a gradient that is zero in theory, which Adam would blow up to a full step.
    "optim.eps": 1e-4,
    "optim.clip": 0.25,
    "optim.warmup": 2,
    "optim.groups": [{"match": "*embed*", "lr": 3e-3, "weight_decay": 0.0}],
}


def auto_class(config):
    import transformers

    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def save_model(folder, config, **options):
    import transformers

    torch.manual_seed(0)
    parsed = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = auto_class(config).from_config(parsed)
    if "vision_config" in config and not config["model_type"].startswith("gemma"):
        settings = {"patch_size": 2, "min_pixels": 16, "max_pixels": 128, "image_mean": [0.3, 0.4, 0.5]}
        transformers.Qwen2VLImageProcessorPil(**settings).save_pretrained(folder)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(parameter.mean().item() if "norm" in name or name.endswith("scale") else 0.0, 0.2)
            # Gemma 4 leaves the scores' scale to this norm. Unscaled, transformers' own float32 is off by 7e-5.
            if config["model_type"].startswith("gemma4") and "k_norm" in name:
                parameter.mul_(0.25)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.1)
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **options)
    return folder


def opened(folder, **options):
    # Its grouped matmul refuses sizes as odd as these.
    return auto_class(json.loads(Path(folder, "config.json").read_text())).from_pretrained(
        folder, experts_implementation="eager", **options
    )


def documents(count, longest=23, seed=0):
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [draw.randrange(VOCABULARY) for _ in range(draw.randint(2, longest))]
        masked = draw.random() * 0.8
        rows.append({"input_ids": ids, "labels": [-100 if draw.random() < masked else token for token in ids]})
    return rows


def documents_with_images(count, folder):
    """Documents with none, one or two, of several sizes. The second eight have none at all."""
    draw, rows = random.Random(1), documents(count, longest=11)
    for index, row in enumerate(rows):
        row["input_ids"], row["images"] = [token % IMAGE_TOKEN for token in row["input_ids"]], []
        for number in range(0 if 8 <= index < 16 else draw.choice([0, 0, 1, 2])):
            height, width = draw.randint(1, 2), draw.randint(1, 3)
            # A pixel too many, so that it is resized.
            size = (width * TOKEN_PIXELS + 1, height * TOKEN_PIXELS)
            row["images"].insert(0, f"{index}-{number}.png")
            Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1])).save(folder / row["images"][0])
            row["input_ids"][1 - number : 1 - number] = [IMAGE_TOKEN] * (height * width)
            row["labels"][1 - number : 1 - number] = [-100] * (height * width)
    return rows


def rows_of(keys):
    return [json.loads(line) for line in Path(keys["data.train"][0]).read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flags(keys):
    return [
        part for key, value in keys.items() for part in (f"--{key}", value if type(value) is str else json.dumps(value))
    ]


def mesh_keys(layout):
    """'dp_shard=2,train.recompute=full' as recipe keys. A name with no table is the mesh's."""
    pairs = (item.split("=") for item in layout.split(",") if item)
    return {
        key if "." in key else f"mesh.{key}": json.loads(value)
        if value.replace(".", "", 1).isdecimal() or value in ("true", "false")
        else value
        for key, value in pairs
    }


def with_slow(quick, others):
    """Each case once, marked slow unless it is in `quick`."""
    return [
        *quick,
        *(pytest.param(*case, marks=pytest.mark.slow) for case in dict.fromkeys(others) if case not in quick),
    ]


def validation(out):
    """The loss by step."""
    return {line["step"]: line["loss"] for line in map(json.loads, (out / "validation.jsonl").read_text().splitlines())}


def metrics(out):
    """A run's metrics, without the timings."""
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def build_model(config, mesh):
    from truemesh.models.registry import FAMILIES

    return FAMILIES[config["model_type"]].build(config, mesh)


def step(engine, batches):
    engine.forward_backward(batches)
    return engine.step()
