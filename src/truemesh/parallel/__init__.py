"""Sharded weights, activation checkpointing, compilation and pipelines. Knows no model family."""
