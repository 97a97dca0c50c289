from tests.producer.conftest import *  # noqa: F403
