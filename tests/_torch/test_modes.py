"""The dispatcher's state that `_torch.modes` sets up."""

from concurrent.futures import ThreadPoolExecutor

import torch

from plait._torch import modes


def keys():
    return [each.raw_repr() for each in modes._dispatch_keys()]


def test_a_pristine_dispatcher_has_the_keys_of_a_new_thread():
    with ThreadPoolExecutor() as pool:
        want = pool.submit(keys).result()
    modes._default_dispatch_keys.cache_clear()
    with torch.inference_mode(), torch.autocast("cpu"):
        before = keys()
        with modes.pristine_dispatcher():
            assert keys() == want != before
        assert keys() == before
