import pytest

from tests.support.tables import Delta, Iceberg


@pytest.fixture(params=[Delta, Iceberg])
def kind(request):
    return request.param
