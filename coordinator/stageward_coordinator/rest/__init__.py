"""The REST API, its documentation, and the metrics for Prometheus.

Routes check the token, and then read or change the leader's `Cluster`. It may import everything below `service`.
"""
