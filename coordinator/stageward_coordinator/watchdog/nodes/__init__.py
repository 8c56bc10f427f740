"""The cluster's nodes: the gRPC stream from each agent, what each should run, what it last reported, and quarantines.

It may import `store`, `records`, `tokens` and `deadlines`. It passes orders and reports on without reading them.
"""
