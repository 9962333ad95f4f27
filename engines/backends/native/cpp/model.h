// A bundle's programs, loaded. Its methods may be called from any thread, and run one at a time.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "program.h"

namespace specdec {

class Model {
public:
    Model(const std::map<std::string, ProgramText>& programs, const std::string& weights_path,
          const std::string& kernels, int threads, Capacities capacities);

    size_t slot_bytes() const;  // of all the caches, when they are full
    void run(const std::string& program, const Tensors& tensors, Range slots);
    // Runs the verifier, accepts its drafts, and runs the drafter unless every row has reached one of the `end_tokens`.
    // Returns the drafter's seconds if it ran.
    std::optional<double> verify_and_draft(const Tensors& verifier, const Tensors& drafter, Range slots,
                                           const std::vector<int>& end_tokens);
    // `lengths` says, by cache name, how many positions to copy. Other caches are left alone.
    void copy_slot(int from, int to, const std::map<std::string, int>& lengths);
    // Copies one head's keys out of a slot of the verifier's cross-attention cache, as [head size][length].
    std::vector<float> source_keys(int slot, int layer, int head, int length);

private:
    std::mutex mutex_;
    Machine machine_;
    std::map<std::string, Program> programs_;
    std::map<std::string, Cache*> caches_;
};

}  // namespace specdec
