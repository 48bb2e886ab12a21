"""What users write tasks with: `@task`, its handles, `current_task` and middleware."""
