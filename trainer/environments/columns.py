"""Says which of a row's columns the user's code gets, whether that code is an agent or an environment."""

from trainer.config import Config
from trainer.data.remarks import Taken
from trainer.environments import check, check_agent, specs
from trainer.environments.specs import Source


def taken(config: Config, source: Source = specs.unchanged) -> Taken:
    """Return the columns that the code gets. Where its file does not tell, it may get all."""
    return (check_agent if config.agent else check).taken_columns(config, source)


def required(config: Config, source: Source) -> set[str]:
    """Return the parameters that a row must have, as columns or as entries of `extra_info`."""
    return (check_agent if config.agent else check).required_columns(config, source)
