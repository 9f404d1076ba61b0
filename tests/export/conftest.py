from format_fixtures import *  # noqa: F403
