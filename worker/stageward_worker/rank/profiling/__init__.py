"""The probe, which runs before a job is planned. It measures the layers and the link, and refuses a workload that
would not train correctly.

It runs layers through the same code as training does, so it may import every other package of a rank.
"""
