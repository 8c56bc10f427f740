"""The alerts that are firing or have been resolved, and their delivery to webhooks.

It may import `store` and `records`. What raises an alert is decided in `jobs`.
"""
