"""The `truemesh` command."""
