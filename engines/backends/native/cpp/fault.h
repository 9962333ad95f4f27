// The errors that this extension raises on purpose.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace specdec {

// No width, length or count may exceed this, so that sums of a few never overflow an int.
constexpr int kLargestSize = 1 << 24;

// Something in a bundle or a request is out of bounds.
struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct WeightsChanged : std::runtime_error {
    WeightsChanged() : std::runtime_error("the weights file was written over while in use") {}
};

inline void require(bool holds, const char* otherwise) {
    if (!holds) {
        throw Fault(otherwise);
    }
}

// Returns `value` if it is in range, and throws a Fault if not.
template <class Integer>
Integer require_within(const char* what, Integer value, int64_t least, int64_t most) {
    if (int64_t(value) < least || int64_t(value) > most) {
        throw Fault(std::string(what) + " is " + std::to_string(value) + ", outside " + std::to_string(least) + " to " +
                    std::to_string(most));
    }
    return value;
}

}  // namespace specdec
