// What matrix products share in int8 and in floats. Both multiply a few rows at a time, a *run*, by a panel of weights.
#pragma once

#include "functions.h"

namespace specdec {
namespace {

// Prefetches ahead of the weights that are being read. A single run streams through the weights. Several runs each
// prefetch a part of the next panel, so that memory is busy during all of them.
class Lookahead {
public:
    Lookahead(const uint8_t* panel, size_t bytes, int runs)
        : address_(reinterpret_cast<uintptr_t>(panel) + (runs == 1 ? kStreamingBytes : bytes)),
          step_(ceil_div(kCacheLine, runs)) {}

    // Call once for each cache line of weights that a run reads.
    void prefetch_next() {
        prefetch(address_);
        address_ += step_;
    }

private:
    static constexpr size_t kStreamingBytes = 16384;

    uintptr_t address_;
    uintptr_t step_;
};

// The rows of the output lie far apart, so the CPU does not prefetch them by itself.
template <int Panel>
inline void prefetch_outputs(const Epilogue& epilogue, Range rows, int panel) {
    for (const float* matrix : {static_cast<const float*>(epilogue.output), epilogue.addend}) {
        for (int row = rows.first; matrix && row < rows.end; ++row) {
            for (size_t byte = 0; byte < Panel * sizeof(float); byte += kCacheLine) {
                prefetch(reinterpret_cast<uintptr_t>(matrix + row * epilogue.stride + panel * Panel) + byte);
            }
        }
    }
}

// Applies the epilogue to `totals`, which is [rows][Panel].
template <int Panel>
inline void finish(const Epilogue& epilogue, const float* totals, Range rows, int panel) {
    for (int row = rows.first; row < rows.end; ++row) {
        UNROLL
        for (int lane = 0; lane < Panel; lane += kLanes) {
            int column = panel * Panel + lane;
            size_t at = row * epilogue.stride + column;
            Floats total = load(totals + (row - rows.first) * Panel + lane);
            Floats bias = epilogue.bias ? load(epilogue.bias + column) : Floats{};
            Floats y = epilogue.scales ? fma(total, load(epilogue.scales + column), bias) : total + bias;
            y = activate(epilogue.activation, y);
            if (epilogue.multiplier) {
                y *= load(epilogue.multiplier + at);
            }
            if (epilogue.addend) {
                y += load(epilogue.addend + at);
            }
            store(epilogue.output + at, y);
        }
    }
}

}  // namespace
}  // namespace specdec
