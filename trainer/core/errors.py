"""Failures that another attempt would only repeat."""


class FatalError(Exception):
    """Ends the run with a message and no traceback. `cause` is what `status` shows."""

    cause = "fatal"


class UserError(FatalError):
    """A mistake in settings, data or a reward. The message names the field or file, the value and the remedy."""

    cause = "user_error"


class MismatchError(FatalError):
    """The generating and the training model are not the same model."""

    cause = "mismatch"


class StorageError(FatalError):
    """The run directory cannot be read or written."""

    cause = "storage"


class NoSignalError(FatalError):
    """Dynamic sampling found nothing to learn from."""

    cause = "no_signal"
