"""What a drill trains: a `pipeline` workload and a plain `script`, which harm their own ranks as the `events` say.

Only ranks import the first two, since they need torch.
"""
