"""Small operations on tensors and generators that ranks and workloads share: copies to a GPU, seeds, fingerprints."""
