"""libcomm.MoE and all-to-all-v, on host memory."""

import libcomm
import numpy as np
import pytest
from test_module import on_ranks

SHAPE = {"experts": 5, "top_k": 2, "hidden": 8, "max_tokens": 6, "dtype": "float32"}


def test_tokens_visit_their_experts_and_come_back():
    def rank_main(comm):
        random, count = np.random.default_rng(comm.rank), 3 * comm.rank
        tokens = random.integers(9, size=(count, 8)).astype(np.float32)
        experts = random.integers(-1, 5, size=(count, 2), dtype=np.int32)
        weights = random.integers(9, size=(count, 2)).astype(np.float32)
        with libcomm.MoE(comm, **SHAPE) as moe:
            rows, handle = np.zeros((moe.rows, 8), np.float32), np.empty(moe.handle_bytes, np.uint8)
            row_experts, row_weights = np.empty(moe.rows, np.int32), np.empty(moe.rows, np.float32)
            routing = {"experts": experts, "weights": weights}
            outputs = {"row_experts": row_experts, "row_weights": row_weights}
            with libcomm.group():
                for phase in ("send", "receive"):
                    moe.dispatch(tokens, rows, handle, **routing, **outputs, phase=phase)
            rows *= (1 + row_experts + comm.rank * moe.local_experts)[:, None]
            result = np.empty_like(tokens)
            moe.combine(rows, result, handle, row_weights=row_weights)
        np.testing.assert_array_equal(result, tokens * (weights * (1 + experts)).sum(1)[:, None])

    on_ranks(3, rank_main)


def test_arrays_of_the_wrong_size_or_type_are_refused():
    def rank_main(comm):
        moe = libcomm.MoE(comm, **SHAPE)
        assert (moe.rows, moe.local_experts) == (12, 5) and moe.bytes > 6 * 8 * 4
        tokens, rows = np.zeros((1, 8), np.float32), np.zeros((moe.rows, 8), np.float32)
        handle, experts = np.empty(moe.handle_bytes, np.uint8), np.array([[0, 5]], np.int32)
        with pytest.raises(ValueError, match="not open"):
            moe.dispatch(tokens, rows, handle, experts=experts)
        with pytest.raises(ValueError, match="`rows` has 88 elements, not 96"):
            moe.open().dispatch(tokens, rows[1:], handle, experts=experts)
        with pytest.raises(TypeError, match="`experts` holds int64"):
            moe.dispatch(tokens, rows, handle, experts=experts.astype(np.int64))
        with pytest.raises(libcomm.Error, match="routed its token 0 to expert 5"):
            moe.dispatch(tokens, rows, handle, experts=experts)
        assert np.isnan(rows).all()

    on_ranks(1, rank_main)


def test_all_to_all_v_tells_what_came():
    def rank_main(comm):
        counts, received = np.arange(3) + comm.rank, np.empty(3, np.int64)
        with libcomm.Window(comm, 64) as window:
            send = np.repeat(10 * comm.rank + np.arange(3), counts).astype(np.int32)
            window.all_to_all_v(send, counts, received, offset=4)
            got = np.frombuffer(window.part(), np.int32)[1 : 1 + received.sum()]
        np.testing.assert_array_equal(received, counts)
        np.testing.assert_array_equal(got, np.repeat(10 * np.arange(3) + comm.rank, counts))

    on_ranks(3, rank_main)
