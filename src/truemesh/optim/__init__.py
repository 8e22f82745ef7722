"""The optimizer, clipping, learning-rate schedules and the balancing of experts."""
