"""Belfry's migrations, which must work with and without a user model, and when one is added later.

Django refuses a dependency on an app that is not installed, and an applied migration whose dependency is not
applied. So the only migration that depends on the user model, `0005_link_accounts`, is part of the history
only where there is one. What follows it there replaces an empty migration that other projects apply:

    with accounts:     0005_history <- 0005_link_accounts <- 0005_ready_with_accounts    <- 0006
    without accounts:  0005_history <---------------------- 0005_ready_without_accounts <- 0006
"""

from importlib import import_module
from pathlib import Path

from tasks_app.core import accounts

# `0001_tables` replaces the released first migration. Django would still check that one's dependency on the
# user model, and hand it on to the replacement.
import_module(f"{__name__}.0001_initial").Migration.dependencies = []

__path__.append(str(Path(__file__).with_name("with_accounts" if accounts.exist() else "without_accounts")))
