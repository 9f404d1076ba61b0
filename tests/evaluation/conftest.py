from scored_fixtures import *  # noqa: F403
