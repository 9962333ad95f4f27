// What all of a model's programs share: threads, weights, caches and working memory.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "caches.h"
#include "weights.h"

namespace specdec {

struct Capacities {
    int slots;
    int source;  // positions in a slot of cross-attention
    int output;  // positions in a slot of self-attention
};

struct Machine {
    Machine(const Kernels& kernels, const std::string& weights_path, int threads, Capacities capacities)
        : kernels(kernels), capacities(capacities), pool(threads), weights(weights_path, pool), scratch(threads) {}

    // Returns the cache of this name, and creates it on first use.
    SourceCache& source_cache(const std::string& name) {
        return source_caches.try_emplace(name, capacities.slots, capacities.source).first->second;
    }
    OutputCache& output_cache(const std::string& name) {
        return output_caches.try_emplace(name, capacities.slots, capacities.output).first->second;
    }

    const Kernels& kernels;
    const Capacities capacities;
    Pool pool;
    Weights weights;
    std::map<std::string, SourceCache> source_caches;
    std::map<std::string, OutputCache> output_caches;

    std::vector<Memory> buffers;  // these hold a pass's values
    Memory quantized;             // a product's input
    std::vector<Memory> scratch;  // by thread
};

}  // namespace specdec
