"""A chain, a group or a chord as one thing, which is stored once and can be seen and repaired.

Celery still sends each part, and still puts the rest of the canvas into each message. As the calls pass,
`recording` notes the `outline` of what is to come, and has `sharing` store what is large only once.
`snapshot` reads how far the parts have got from their tasks. `repair` lets a canvas go on when a part is
retried, and `joining` then sends the bodies of its chords. `handle` is what users get.
"""
