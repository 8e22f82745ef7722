"""Hugging Face and peft files, in and out."""
