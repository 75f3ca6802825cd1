"""Communicator.all_reduce_norm on host memory. tests/api/norm_test.c checks the bits."""

import libcomm
import numpy as np
import pytest
from test_module import on_ranks


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_norm_works_in_place_and_apart(dtype):
    random = np.random.default_rng(1)
    every = random.integers(-9, 9, (3, 2, 5, 40)).astype(dtype)
    residual = random.integers(-9, 9, (2, 5, 40)).astype(dtype)
    weight = random.normal(size=40).astype(dtype)

    def check(total, new_residual, normed):
        np.testing.assert_array_equal(new_residual, total)
        mean = (total.astype(float) ** 2).mean(-1, keepdims=True)
        right = total.astype(float) * weight / np.sqrt(mean + 0.5)
        np.testing.assert_allclose(normed, right, rtol=3 * np.finfo(dtype).eps, atol=1e-7)

    def rank_main(comm):
        x, running = every[comm.rank].copy(), residual.copy()
        total, normed = np.empty_like(x), np.empty_like(x)
        with libcomm.group():
            comm.all_reduce_norm(x, None, weight, epsilon=0.5, new_residual=total, normed=normed)
            comm.all_reduce_norm(x, running, weight, epsilon=0.5)
        check(every.sum(0), total, normed)
        check(every.sum(0) + residual, running, x)

    on_ranks(3, rank_main)


def test_arrays_that_do_not_fit_are_refused():
    x, residual, weight = np.ones((2, 8), "f4"), np.ones((2, 8), "f4"), np.ones(8, "f4")

    def rank_main(comm):
        def refused(error, text, *arrays, epsilon=1e-5, **options):
            with pytest.raises(error, match=text):
                comm.all_reduce_norm(*arrays, epsilon=epsilon, **options)

        refused(ValueError, "not whole rows", x, residual, weight[:7])
        refused(ValueError, "residual has 8 elements, not 16", x, residual[0], weight)
        refused(TypeError, "weight holds float16", x, residual, weight.astype("f2"))
        refused(TypeError, "an array for new_residual", x, None, weight)
        refused(TypeError, "other types need neither", x, residual, weight, scale=weight[:1])
        refused(libcomm.Error, "not int32", *(each.astype("i4") for each in (x, residual, weight)))
        refused(libcomm.Error, "overlaps", x, x, weight)
        refused(libcomm.Error, "epsilon", x, residual, weight, epsilon=-1)

    on_ranks(1, rank_main)
