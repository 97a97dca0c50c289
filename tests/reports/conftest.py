from tests.browser import page  # noqa: F401
