"""Whether a due task may start. That is decided here, during the claim, for every claimer.

A call gets its keys as it is enqueued (`tasks.keys`). In a claim, `rules` says what each key allows, `usage`
reads how much of that is taken, and a `decision` lets each task start, ends it, or parks it outside the ready
index. `waking` makes parked tasks ready again. Only the decision keeps a limit, so waking too many is safe.
`rates`, `fairness`, `unused_turns`, `parking_ahead` and `uniqueness` hold what those options need besides.
`overrides` changes a limit for an operator, and `declarations` for a deploy.
"""
