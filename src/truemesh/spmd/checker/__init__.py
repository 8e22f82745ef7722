"""The sharding type checker: runs code on fake tensors, and gives every tensor a type on every axis."""
