"""The parts that models are assembled from: plain tensors and explicit collectives."""
