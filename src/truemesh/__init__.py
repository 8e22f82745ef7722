"""A trainer in which any mesh gives the single-device result."""
