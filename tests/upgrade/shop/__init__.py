"""A project to upgrade. `settings` and `tasks` run on both versions, so they keep to the released docs."""

import tasks_app

IS_0_1 = "Batch" not in tasks_app.__all__
