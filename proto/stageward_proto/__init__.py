"""The gRPC control plane: its messages, and what both ends share."""
