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
                const char* line = reinterpret_cast<const char*>(matrix + row * epilogue.stride + panel * Panel) + byte;
                if (matrix == epilogue.output) {
                    __builtin_prefetch(line, 1, 2);  // for writing, since another core may hold a copy
                } else {
                    __builtin_prefetch(line, 0, 2);
                }
            }
        }
    }
}

// Applies the epilogue to `totals`, which is [rows][Panel] and is overwritten. Each stage has a loop of its own. The
// CPU overlaps the turns of a short loop, and would wait for each result in a long one.
template <int Panel>
inline void finish(const Epilogue& shared, float* totals, Range rows, int panel) {
    constexpr int kVectors = Panel / kLanes;
    const Epilogue epilogue = shared;  // a copy, which no store can change
    const int count = (rows.end - rows.first) * Panel;
    UNROLL
    for (int lane = 0; lane < Panel; lane += kLanes) {
        const Floats scales = epilogue.scales ? load(epilogue.scales + panel * Panel + lane) : splat(1);
        const Floats bias = epilogue.bias ? load(epilogue.bias + panel * Panel + lane) : Floats{};
        for (int index = lane; index < count; index += Panel) {
            store(totals + index, fma(load(totals + index), scales, bias));
        }
    }
    activate(epilogue.activation, totals, count);
    for (int row = rows.first; row < rows.end; ++row, totals += Panel) {
        const size_t start = row * epilogue.stride + panel * Panel;
        UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
            const size_t at = start + vector * kLanes;
            Floats y = load(totals + vector * kLanes);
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
