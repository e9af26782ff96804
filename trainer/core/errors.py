"""The errors that end an attempt without a traceback."""


class CollectiveError(Exception):
    """An error that all training ranks raise at the same point, so that they can still shut down together."""


class Stop(CollectiveError):
    """The run was asked to stop. It is raised where the state can be saved, and another attempt continues the run."""


class Ended(Exception):
    """The rank has reported its error, and must exit with `code`."""

    def __init__(self, code: int) -> None:
        self.code = code


class FatalError(Exception):
    """A failure that another attempt would only repeat. `cause` is the name under which `status` shows it."""

    cause = "fatal"


class UserError(FatalError):
    """A mistake in settings, data or a reward. The message names the field or file, the value and the remedy."""

    cause = "user_error"


class MismatchError(FatalError):
    """The inference engine and the trainer do not hold the same model."""

    cause = "mismatch"


class ProbabilityMismatchError(MismatchError, CollectiveError):
    """The inference engine and the trainer give the sampled tokens different probabilities."""


class StorageError(FatalError):
    """The run directory cannot be read or written."""

    cause = "storage"


class ServiceError(FatalError):
    """One of the job's services does not become ready, or keeps dying."""

    cause = "service_failed"


class NoSignalError(FatalError, CollectiveError):
    """Dynamic sampling found nothing to learn from."""

    cause = "no_signal"


class BrokenRewardError(UserError, CollectiveError):
    """The reward has failed on every response of a round or an evaluation."""


class RewardOutageError(FatalError, CollectiveError):
    """A service that the reward needs has been away for too long. Unlike other fatal errors, this one may pass."""

    cause = "reward_outage"
