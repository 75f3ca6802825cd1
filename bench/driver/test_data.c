#include "test_data.h"
#include "base/types.h"
#include <math.h>

/* A product has one factor up to 3 and at most this many twos, which even 8-bit types hold. */
enum { MAX_TWOS = 4 };

/* Terms from this one on are equal, so that no rank has to fold thousands of them. */
enum { FILLER = 8 };

static const struct format {
    int precision; /* every integer up to 2^precision is exact */
    int exponent_bits;
    bool is_unsigned;
} formats[TYPE_COUNT] = {
    [COMM_INT8] = {6},           [COMM_UINT8] = {7, 0, true},
    [COMM_INT32] = {30},         [COMM_UINT32] = {31, 0, true},
    [COMM_INT64] = {62},         [COMM_UINT64] = {62, 0, true},
    [COMM_FLOAT16] = {11, 5},    [COMM_FLOAT32] = {24, 8},
    [COMM_FLOAT64] = {53, 11},   [COMM_BFLOAT16] = {8, 8},
    [COMM_FLOAT8_E4M3] = {4, 4}, [COMM_FLOAT8_E5M2] = {3, 5},
};

static bool is_sum(const struct call *call) { return call->op == COMM_SUM || call->op == COMM_AVG; }

uint64_t test_data_random(uint64_t term, uint64_t index) {
    uint64_t bits = (term << 32 | index) + 1;
    for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    return bits ^ bits >> 32;
}

/* At each index the ranks take the terms in another rotation. A sum has no more terms than its type
 * can count; the other ranks add zero. */
static int term_count(const struct call *call) {
    int64_t limit = 1LL << formats[call->type].precision;
    return is_sum(call) && limit < call->nranks ? (int)limit : call->nranks;
}

static int64_t term_value(const struct call *call, int term, int index) {
    const struct format *format = &formats[call->type];
    if (term >= term_count(call)) return 0;
    if (term >= FILLER && call->op == COMM_PROD) return 1;
    uint64_t bits = test_data_random(term < FILLER ? term : FILLER, index);
    uint64_t limit = 1ULL << format->precision;
    if (is_sum(call)) limit /= term_count(call);
    if (call->op == COMM_PROD) limit = term == 0 ? 3 : term <= MAX_TWOS ? 2 : 1;
    /* An average's terms are positive: a tolerance in last places means nothing near zero. */
    bool negative = !format->is_unsigned && call->op != COMM_AVG && bits >> 63;
    int64_t magnitude = (int64_t)(1 + bits % limit);
    return negative ? -magnitude : magnitude;
}

static int64_t fold_terms(const struct call *call, int index) {
    int terms = term_count(call);
    int64_t folded = term_value(call, 0, index);
    for (int term = 1; term < terms && term <= FILLER; term++) {
        int64_t value = term_value(call, term, index);
        if (is_sum(call))
            folded += term == FILLER ? value * (terms - FILLER) : value;
        else if (call->op == COMM_PROD)
            folded *= value;
        else if ((value > folded) == (call->op == COMM_MAX))
            folded = value;
    }
    return folded;
}

static int lowest_exponent(const struct format *format) {
    return 2 - (1 << (format->exponent_bits - 1));
}

uint64_t test_data_encode(comm_type_t type, int64_t value, int divisor) {
    const struct format *format = &formats[type];
    if (format->exponent_bits == 0 || value == 0) return (uint64_t)(value / divisor);
    double magnitude = fabs((double)value / divisor);
    int fraction_bits = format->precision - 1, lowest = lowest_exponent(format);
    int exponent = ilogb(magnitude) > lowest ? ilogb(magnitude) : lowest;
    /* A normal number's leading one carries into the exponent field. */
    uint64_t bits = ((uint64_t)(exponent - lowest) << fraction_bits) +
                    (uint64_t)ldexp(magnitude, fraction_bits - exponent);
    return bits | (uint64_t)(value < 0) << (format->exponent_bits + fraction_bits);
}

double test_data_decode(comm_type_t type, uint64_t bits) {
    const struct format *format = &formats[type];
    int fraction_bits = format->precision - 1, width = format->exponent_bits + fraction_bits;
    uint64_t magnitude = bits & ((1ULL << width) - 1);
    if (magnitude == (1ULL << width) - 1) return NAN;
    int above = magnitude >> fraction_bits ? (int)(magnitude >> fraction_bits) - 1 : 0;
    double value = ldexp((double)(magnitude - ((uint64_t)above << fraction_bits)),
                         above + lowest_exponent(format) - fraction_bits);
    return bits >> width & 1 ? -value : value;
}

double test_data_spacing(comm_type_t type, double value) {
    const struct format *format = &formats[type];
    int lowest = lowest_exponent(format);
    return ldexp(1, (ilogb(value) > lowest ? ilogb(value) : lowest) - (format->precision - 1));
}

void test_data_for_reduction(const struct call *call, void *input, void *result) {
    int divisor = call->op == COMM_AVG ? call->nranks : 1;
    uint32_t bytes = type_bytes(call->type);
    for (int i = 0; i < TILE_ELEMENTS; i++) {
        int64_t own = term_value(call, (call->rank + i) % call->nranks, i);
        element_store(input, i, bytes, test_data_encode(call->type, own, 1));
        element_store(result, i, bytes, test_data_encode(call->type, fold_terms(call, i), divisor));
    }
}

uint32_t test_data_tolerance(const struct call *call) {
    bool power_of_two = (call->nranks & (call->nranks - 1)) == 0;
    bool is_float = formats[call->type].exponent_bits > 0;
    return call->op == COMM_AVG && is_float && !power_of_two ? call->nranks : 0;
}

float test_data_typical_result(const struct call *call) {
    double squares = 0;
    for (int i = 0; i < TILE_ELEMENTS; i++) squares += pow((double)fold_terms(call, i), 2);
    return (float)(sqrt(squares / TILE_ELEMENTS) / (call->op == COMM_AVG ? call->nranks : 1));
}

void test_data_for_copy(void *tile) {
    for (int i = 0; i < TILE_ELEMENTS; i++) element_store(tile, i, 8, test_data_random(0, i));
}
