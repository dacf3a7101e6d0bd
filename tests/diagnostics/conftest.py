import gc

import pytest


@pytest.fixture(autouse=True)
def no_old_garbage():
    """An earlier test's pool, collected during an audit, would be listed as a free."""
    gc.collect()
