from tests.support.hosted_service import service  # noqa: F401
