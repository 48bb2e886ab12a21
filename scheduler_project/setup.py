"""`import scheduler_project.setup` readies Belfry for use from a plain script."""

import django

django.setup()
