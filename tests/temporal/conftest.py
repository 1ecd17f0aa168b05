import pytest

from ignite_tasks.core.errors import DataError
from ignite_tasks.temporal.pretrained import fetch_hub_weights


@pytest.fixture(scope="session")
def hub_vit():
    try:
        return fetch_hub_weights("google/vit-base-patch16-224")
    except DataError as error:
        pytest.skip(str(error))
