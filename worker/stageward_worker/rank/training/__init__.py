"""The step loop, and what comes before and after a step: resuming, evaluation, the audit, metrics and saving.

It may import `pipeline`, `storage` and the packages below them.
"""
