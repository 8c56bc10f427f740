"""The coordinator: the service that places jobs, watches them and decides how they recover.

It is never on the path of a training step, and imports no torch. From the top down:

    service, rest, dashboard    the process, and what people talk to
    cluster                     all that the leader knows, and which kind each job is of
    pipeline                    the pipeline job: its plans, its hangs and its reroutes
    jobs                        the life of any job: placement, attempts, restarts and its record
    diagnosis, nodes, alerts    who is at fault, the agents, and who is told
    store, records, deadlines   what is kept, and how long anything may take

`jobs` and all below it are the watchdog, which knows nothing of pipelines.
"""
