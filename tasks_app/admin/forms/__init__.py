"""The forms that write jobs and tasks. They parse what was typed; the verbs that they call check it."""
