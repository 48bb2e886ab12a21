"""How the attempts of an encrypted task end.

An outcome is encrypted as its attempt ends, before anything settles, announces or reports it. Its `error`,
which is copied to mail, logs and the task's owner, then names only the class of the exception. The text goes
into the `traceback`, from where `TaskRun.decrypted` takes it.
"""

from tasks_app.core import encryption
from tasks_app.engine.dialects import as_json
from tasks_app.engine.outcomes import Outcome
from tasks_app.exceptions import MissingKey


def public_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {encryption.PLACEHOLDER}"


def encrypt(outcome: Outcome) -> None:
    """It may be called twice. The result is encrypted already, since no result can show that it is."""
    task = outcome.task
    task.output = task.stored_output()
    if (following := outcome.next_attempt) and following.data is not None:
        following.data = encryption.encrypt_once(following.data)
    # An error with neither is Belfry's own, such as a timeout.
    if (outcome.exception or outcome.traceback) and not encryption.is_encrypted(outcome.traceback):
        try:
            outcome.traceback = encryption.encrypt(as_json([outcome.error, outcome.traceback]))
        except MissingKey:
            return  # Then the error came before anything was decrypted, as from importing the task's module.
        if outcome.exception is not None:
            outcome.error = public_error(outcome.exception)
