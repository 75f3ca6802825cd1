/* The host's vector arithmetic equals the reference bit for bit, on every instruction set. */
#include "base/types.h"
#include "engine/host/reduce.h"
#include "engine/host/reducer.h"
#include "support/options.h"
#include "support/reference.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SOURCES = 9, CODES = 1 << 16 };

static const struct host_reducer chosen = {host_reduce, host_reduce_carried, host_scale,
                                           host_widen};
static const struct host_reducer *const reducers[] = {&host_reducer_baseline, &chosen};

static void expect(uint64_t got, uint64_t wanted, const uint64_t *elements, comm_type_t type,
                   const char *what) {
    if (got != wanted)
        fail_msg("%s of %s %#lx, %#lx... is %#lx, not %#lx", what, type_name(type), elements[0],
                 elements[1], got, wanted);
}

static void check_fold(void *const *sources, int source_count, size_t count, comm_type_t type,
                       comm_op_t op, int divisor) {
    size_t bytes = count * type_bytes(type);
    /* One reducer works in place, and a guard element follows each output. */
    char *outputs[2];
    for (int i = 0; i < 2; i++) {
        const void *inputs[MAX_SOURCES];
        memcpy(inputs, sources, source_count * sizeof *inputs);
        outputs[i] = memset(malloc(bytes + 8), 0x5a, bytes + 8);
        if (count % 2 == (size_t)i) inputs[1] = memcpy(outputs[i], sources[1], bytes);
        reducers[i]->reduce(outputs[i], inputs, source_count, count, type, op, divisor);
        assert_memory_equal(outputs[i] + bytes, "ZZZZZZZZ", 8);
    }
    for (size_t at = 0; at < count; at++) {
        uint64_t elements[MAX_SOURCES] = {0};
        for (int i = 0; i < source_count; i++) elements[i] = reference_get(sources[i], at, type);
        uint64_t wanted = reference_fold(elements, source_count, type, op, divisor);
        for (int i = 0; i < 2; i++)
            expect(reference_get(outputs[i], at, type), wanted, elements, type, op_name(op));
    }
    for (int i = 0; i < 2; i++) free(outputs[i]);
}

/* Any bits at all, values close enough to round each other, and the edges of the format. */
static void *random_array(size_t count, comm_type_t type, uint64_t *state) {
    static const double edges[] = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, 448, 65504, 1e-40};
    void *array = malloc(count * type_bytes(type) + !count);
    for (size_t at = 0; at < count; at++) {
        uint64_t element = random_next(state), sort = random_next(state) % 16;
        if (reference_is_float(type) && sort > 2)
            element = reference_encode(sort > 3 ? (double)(int64_t)element / 0x1p62
                                                : edges[element % (sizeof edges / sizeof *edges)],
                                       type);
        reference_set(array, at, type, element);
    }
    return array;
}

static void folds_of_every_length_match(void **state) {
    uint64_t random = 1;
    for (comm_type_t type = 0; type < (int)TYPE_COUNT; type++) {
        for (size_t count = 0; count < 300; count += count < 40 ? 1 : 7) {
            void *sources[MAX_SOURCES];
            int source_count = 2 + (int)(random_next(&random) % (MAX_SOURCES - 1));
            for (int i = 0; i < source_count; i++) sources[i] = random_array(count, type, &random);
            for (comm_op_t op = COMM_SUM; op <= COMM_MIN; op++)
                check_fold(sources, source_count, count, type, op, 1);
            check_fold(sources, source_count, count, type, COMM_SUM, source_count);
            check_fold(sources, source_count, count, type, COMM_SUM, 300);
            for (int i = 0; i < source_count; i++) free(sources[i]);
        }
    }
}

static void every_pair_of_8_bit_floats_matches(void **state) {
    static uint8_t left[CODES], right[CODES];
    for (int i = 0; i < CODES; i++) left[i] = i, right[i] = i >> 8;
    for (comm_type_t type = COMM_FLOAT8_E4M3; type <= COMM_FLOAT8_E5M2; type++)
        for (comm_op_t op = COMM_SUM; op <= COMM_MIN; op++)
            check_fold((void *[]){left, right}, 2, CODES, type, op, 1);
}

static void check_scale(const void *in, size_t count, comm_type_t type, uint64_t factor) {
    void *out = malloc(count * type_bytes(type));
    for (int i = 0; i < 2; i++) {
        reducers[i]->scale(out, in, count, type, reducers[i]->widen(&factor, type));
        for (size_t at = 0; at < count; at++) {
            uint64_t elements[] = {reference_get(in, at, type), factor};
            expect(reference_get(out, at, type), reference_fold(elements, 2, type, COMM_PROD, 1),
                   elements, type, "scaling");
        }
    }
    free(out);
}

static void every_16_bit_float_scales_and_rounds_to_even(void **state) {
    static uint16_t all[CODES];
    for (int i = 0; i < CODES; i++) all[i] = i;
    static const double factors[] = {1, 1.5, -0x1p-7, 1.0 / 3};
    for (int i = 0; i < COUNT_OF(factors); i++) {
        check_scale(all, CODES, COMM_FLOAT16, reference_encode(factors[i], COMM_FLOAT16));
        check_scale(all, CODES, COMM_BFLOAT16, reference_encode(factors[i], COMM_BFLOAT16));
    }
}

static void every_type_scales(void **state) {
    uint64_t random = 2;
    for (comm_type_t type = 0; type < (int)TYPE_COUNT; type++) {
        for (size_t count = 1; count < 80; count++) {
            void *in = random_array(count, type, &random);
            check_scale(in, count, type, reference_get(in, count / 2, type));
            free(in);
        }
    }
}

static void a_single_source_is_copied_or_divided(void **state) {
    const uint8_t infinity = 0x7c;
    uint8_t copy;
    host_reduce(&copy, (const void *[]){&infinity}, 1, 1, COMM_FLOAT8_E5M2, COMM_SUM, 1);
    assert_int_equal(copy, infinity);
    int32_t value = -7;
    host_reduce(&value, (const void *[]){&value}, 1, 1, COMM_INT32, COMM_SUM, 2);
    assert_int_equal(value, -3);
}

static void the_reference_knows_the_published_codes(void **state) {
    static const struct {
        comm_type_t type;
        double value;
        uint64_t code;
    } known[] = {
        {COMM_FLOAT16, 65504, 0x7bff},    {COMM_FLOAT16, 0x1p-24, 1},
        {COMM_FLOAT16, INFINITY, 0x7c00}, {COMM_BFLOAT16, -2, 0xc000},
        {COMM_FLOAT32, 1, 0x3f800000},    {COMM_FLOAT64, 1, 0x3ff0000000000000},
        {COMM_FLOAT8_E4M3, 448, 0x7e},    {COMM_FLOAT8_E4M3, 0x1p-9, 1},
        {COMM_FLOAT8_E5M2, -57344, 0xfb}, {COMM_FLOAT8_E5M2, 0x1p-16, 1},
    };
    for (int i = 0; i < COUNT_OF(known); i++) {
        assert_int_equal(reference_encode(known[i].value, known[i].type), known[i].code);
        assert_true(reference_decode(known[i].code, known[i].type) == known[i].value);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_reference_knows_the_published_codes),
        cmocka_unit_test(folds_of_every_length_match),
        cmocka_unit_test(every_pair_of_8_bit_floats_matches),
        cmocka_unit_test(every_16_bit_float_scales_and_rounds_to_even),
        cmocka_unit_test(every_type_scales),
        cmocka_unit_test(a_single_source_is_copied_or_divided),
    };
    return RUN_TESTS(tests);
}
