import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each stock data set calls `gc.collect`, which would walk all that earlier tests imported."""
    gc.collect()
    gc.freeze()
