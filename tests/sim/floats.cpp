// The GPU's conversions between float and the narrow formats.
#include "kernel.h"
#include <algorithm>
#include <cmath>
#include <cstring>

namespace sim {
namespace {

struct Layout {
    int width, mantissa_bits, bias;
    uint32_t largest_finite;
    bool has_infinity, saturates;
};

constexpr Layout layouts[] = {{16, 10, 15, 0x7bff, true, false},
                              {16, 7, 127, 0x7f7f, true, false},
                              {8, 3, 7, 0x7e, false, true},
                              {8, 2, 15, 0x7b, true, true}};

double power_of_two(int exponent) {
    uint64_t bits = uint64_t(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

} // namespace

float widen(Format format, uint32_t bits) {
    const Layout &layout = layouts[int(format)];
    uint32_t sign = 1U << (layout.width - 1), magnitude = bits & (sign - 1);
    if (magnitude > layout.largest_finite + layout.has_infinity) return NAN;
    int exponent = std::max(int(magnitude >> layout.mantissa_bits), 1);
    uint32_t units = magnitude - ((exponent - 1) << layout.mantissa_bits);
    float value = magnitude > layout.largest_finite
                      ? INFINITY
                      : float(units * power_of_two(exponent - layout.bias - layout.mantissa_bits));
    return bits & sign ? -value : value;
}

uint32_t narrow(Format format, float value) {
    const Layout &layout = layouts[int(format)];
    uint32_t sign = 1U << (layout.width - 1), bits;
    if (std::isnan(value)) return sign - 1;
    memcpy(&bits, &value, sizeof bits);
    uint32_t magnitude = layout.largest_finite + !layout.saturates;
    if (!std::isinf(value)) {
        int exponent = std::max(int(bits >> 23 & 0xff) - 127 + layout.bias, 1);
        double scale = power_of_two(layout.mantissa_bits + layout.bias - exponent);
        auto units = uint32_t(std::lrint(std::fabs(value) * scale));
        magnitude = std::min(magnitude, ((exponent - 1) << layout.mantissa_bits) + units);
    }
    return magnitude | (bits >> 31 ? sign : 0);
}

} // namespace sim
