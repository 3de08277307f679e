from tests.support.browser import browser, page  # noqa: F401
from tests.support.runs import runs  # noqa: F401
