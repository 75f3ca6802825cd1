#include "reference.h"
#include <math.h>
#include <string.h>

static const struct definition {
    int bits;
    bool is_signed;
    int precision, lowest_exponent; /* of normal numbers */
    double largest;
} definitions[] = {
    [COMM_INT8] = {8, true, 0, 0, 0},
    [COMM_UINT8] = {8, false, 0, 0, 0},
    [COMM_INT32] = {32, true, 0, 0, 0},
    [COMM_UINT32] = {32, false, 0, 0, 0},
    [COMM_INT64] = {64, true, 0, 0, 0},
    [COMM_UINT64] = {64, false, 0, 0, 0},
    [COMM_FLOAT16] = {16, true, 11, -14, 65504},
    [COMM_FLOAT32] = {32, true, 24, -126, 0x1.fffffep127},
    [COMM_FLOAT64] = {64, true, 53, -1022, 0x1.fffffffffffffp1023},
    [COMM_BFLOAT16] = {16, true, 8, -126, 0x1.fep127},
    [COMM_FLOAT8_E4M3] = {8, true, 4, -6, 448},
    [COMM_FLOAT8_E5M2] = {8, true, 3, -14, 57344},
};

size_t reference_bytes(comm_type_t type) { return definitions[type].bits / 8; }
bool reference_is_float(comm_type_t type) { return definitions[type].precision > 0; }
int reference_precision(comm_type_t type) { return definitions[type].precision; }

double reference_tiniest(comm_type_t type) { return reference_decode(1, type); }

uint64_t reference_get(const void *array, size_t index, comm_type_t type) {
    switch (definitions[type].bits) {
    case 8: return ((const uint8_t *)array)[index];
    case 16: return ((const uint16_t *)array)[index];
    case 32: return ((const uint32_t *)array)[index];
    default: return ((const uint64_t *)array)[index];
    }
}

void reference_set(void *array, size_t index, comm_type_t type, uint64_t element) {
    memcpy((char *)array + index * reference_bytes(type), &element, reference_bytes(type));
}

static uint64_t sign_bit(comm_type_t type) { return 1ULL << (definitions[type].bits - 1); }

/* Infinity follows the largest finite value; float8_e4m3 has NaN there instead. */
static uint64_t first_special(comm_type_t type) {
    return sign_bit(type) -
           (type == COMM_FLOAT8_E4M3 ? 1 : 1ULL << (definitions[type].precision - 1));
}

double reference_decode(uint64_t element, comm_type_t type) {
    const struct definition *format = &definitions[type];
    uint64_t magnitude = element & (sign_bit(type) - 1), one = 1ULL << (format->precision - 1);
    int binade = (int)(magnitude / one), step = format->lowest_exponent - format->precision + 1;
    double value = binade ? ldexp((double)(one + magnitude % one), step + binade - 1)
                          : ldexp((double)magnitude, step);
    if (magnitude >= first_special(type)) value = magnitude % one ? NAN : INFINITY;
    return element & sign_bit(type) ? -value : value;
}

uint64_t reference_encode(double value, comm_type_t type) {
    const struct definition *format = &definitions[type];
    if (isnan(value)) return sign_bit(type) - 1;
    uint64_t sign = signbit(value) ? sign_bit(type) : 0;
    double magnitude = fabs(value);
    if (format->bits == 8 && magnitude > format->largest) magnitude = format->largest;
    if (magnitude / 2 > format->largest) return sign | first_special(type);

    int exponent = ilogb(magnitude);
    if (exponent < format->lowest_exponent) exponent = format->lowest_exponent;
    uint64_t steps = (uint64_t)rint(ldexp(magnitude, format->precision - 1 - exponent));
    uint64_t code =
        ((uint64_t)(exponent - format->lowest_exponent) << (format->precision - 1)) + steps;
    return sign | (code < first_special(type) ? code : first_special(type));
}

/* A double holds more than twice a float's bits, so rounding its result equals float arithmetic. */
static double accumulate(double value, comm_type_t type) {
    return type == COMM_FLOAT64 ? value : (float)value;
}

static uint64_t fold_floats(const uint64_t *elements, int count, comm_type_t type, comm_op_t op,
                            int divisor) {
    double fold = reference_decode(elements[0], type);
    for (int i = 1; i < count; i++) {
        double next = reference_decode(elements[i], type);
        if (op == COMM_SUM || op == COMM_PROD)
            fold = accumulate(op == COMM_SUM ? fold + next : fold * next, type);
        else if (isnan(next) || (op == COMM_MAX ? next > fold : next < fold))
            fold = next;
    }
    return reference_encode(accumulate(fold / divisor, type), type);
}

static uint64_t fold_integers(const uint64_t *elements, int count, comm_type_t type, comm_op_t op,
                              int divisor) {
    uint64_t sign = definitions[type].is_signed ? sign_bit(type) : 0;
    uint64_t mask = sign_bit(type) * 2 - 1, fold = elements[0];
    for (int i = 1; i < count; i++) {
        uint64_t next = elements[i];
        if (op == COMM_SUM || op == COMM_PROD)
            fold = (op == COMM_SUM ? fold + next : fold * next) & mask;
        else if (((next ^ sign) > (fold ^ sign)) == (op == COMM_MAX))
            fold = next;
    }
    return fold & sign ? -((-fold & mask) / divisor) & mask : fold / divisor;
}

uint64_t reference_fold(const uint64_t *elements, int count, comm_type_t type, comm_op_t op,
                        int divisor) {
    return (reference_is_float(type) ? fold_floats : fold_integers)(elements, count, type, op,
                                                                    divisor);
}
