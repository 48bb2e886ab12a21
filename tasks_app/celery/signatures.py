"""Where one of Celery's signatures holds further signatures."""

# The options that hold what follows the call: a chord's body, the rest of a chain, callbacks and errbacks.
FOLLOWER_OPTIONS = frozenset({"chord", "chain", "link", "link_error"})
# The keyword arguments in which a chain, a group and a chord hold their members.
MEMBER_ARGUMENTS = ("tasks", "header", "body")
