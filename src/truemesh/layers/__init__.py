"""The parts that models are assembled from: plain tensors and explicit collectives."""

from truemesh.batch import Batch
from truemesh.layers.attention import Attention
from truemesh.layers.block import Block
from truemesh.layers.context import own_tokens, whole_rows
from truemesh.layers.delta_net import GatedDeltaNet
from truemesh.layers.embedding import Embedding
from truemesh.layers.head import Head
from truemesh.layers.latent_attention import LatentAttention
from truemesh.layers.linear import ColumnLinear, RowLinear
from truemesh.layers.mamba import Mamba2
from truemesh.layers.mlp import GatedMLP
from truemesh.layers.model import Model, Named
from truemesh.layers.moe import Experts, MoE
from truemesh.layers.norm import RMSNorm
from truemesh.layers.parameter import Contract, Layer, constant, normal
from truemesh.layers.plain import whole
from truemesh.layers.reporting import AuxLoss, Metric
from truemesh.layers.rope import Rope
from truemesh.layers.router import Balancing, Router

__all__ = [
    "Attention",
    "AuxLoss",
    "Balancing",
    "Batch",
    "Block",
    "ColumnLinear",
    "Contract",
    "Embedding",
    "Experts",
    "GatedDeltaNet",
    "GatedMLP",
    "Head",
    "LatentAttention",
    "Layer",
    "Mamba2",
    "Metric",
    "MoE",
    "Model",
    "Named",
    "RMSNorm",
    "Rope",
    "Router",
    "RowLinear",
    "constant",
    "normal",
    "own_tokens",
    "whole",
    "whole_rows",
]
