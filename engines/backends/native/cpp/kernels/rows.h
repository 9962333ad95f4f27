// Kernels that work on one row of floats.
#pragma once

#include "functions.h"

namespace specdec {
namespace {

void normalize(const Norm& norm, const float* row, int width, float* output) {
    const float mean = norm.bias ? sum(width, [&](int index) { return load(row + index); }) / width : 0;
    const float squares = sum(width, [&](int index) {
        Floats centred = load(row + index) - mean;
        return centred * centred;
    });
    // An overflowed sum must give NaN, not a row of zeros.
    const float factor = std::isfinite(squares) ? 1 / std::sqrt(squares / width + norm.epsilon) : NAN;
    for (int index = 0; index < width; index += kLanes) {
        Floats bias = norm.bias ? load(norm.bias + index) : Floats{};
        store(output + index, fma((load(row + index) - mean) * factor, load(norm.weight + index), bias));
    }
}

void dequantize(const int8_t* row, float scale, int width, float* output) {
    for (int index = 0; index < width; index += kLanes) {
        store(output + index, to_floats(load_bytes(row + index)) * scale);
    }
}

void widen(const uint8_t* row, FloatType type, int width, float* output) {
    with_type(type, [&](auto constant) {
        for (int index = 0; index < width; index += kLanes) {
            store(output + index, load_as<constant>(row + index * item_bytes(type)));
        }
    });
}

float dot_rows(const float* a, const float* b, int width) {
    return sum(width, [&](int index) { return load(a + index) * load(b + index); });
}

float sum_exp(const float* values, int count, float largest) {
    return sum(count, [&](int index) { return exp_negative(load(values + index) - largest); });
}

int find_above(const float* values, Range range, float threshold) {
    constexpr int kVectors = 4;  // that are tested together, until one of them has such a value
    int index = range.first;
    for (; index + kVectors * kLanes <= range.end; index += kVectors * kLanes) {
        Ints are_within = ~Ints{};
        UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
            are_within &= load(values + index + vector * kLanes) <= threshold;
        }
        if (any(~are_within)) {
            break;
        }
    }
    while (index + kLanes <= range.end && !any(~(load(values + index) <= threshold))) {
        index += kLanes;
    }
    while (index < range.end && values[index] <= threshold) {
        ++index;
    }
    return index;
}

}  // namespace
}  // namespace specdec
