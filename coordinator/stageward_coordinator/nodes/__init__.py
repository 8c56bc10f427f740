"""The cluster's nodes: the gRPC stream from each agent, what each node should run, and what it last reported.

It may import `store`, `records`, `tokens` and `deadlines`. It passes orders and reports on without reading them.
"""
