// What a verifier pass is asked for: each row's `wants`, and each token's edits and bounds. See signatures.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "../fault.h"
#include "../pass.h"

namespace specdec {

// The bits of a row's entry in `wants`, as in signatures.py.
constexpr int kWantsLogits = 1;
constexpr int kWantsRanks = 2;
constexpr int kWantsTop = 4;
constexpr int kWantsNothing = 8;
constexpr int kWantsWholeHead = 16;

constexpr float kBanned = 0;  // as in engines/verifier/logits.py

struct Edits {
    const int32_t* tokens;
    const float* factors;
    int count;
};

// Bans a logit or penalizes it, as transformers' logits processors do.
inline float edit(float logit, float factor) {
    return factor == kBanned ? -INFINITY : logit < 0 ? logit * factor : logit / factor;
}

// Applies the edits to each logit minus `normalizer`.
inline void apply(const Edits& edits, float* logits, float normalizer = 0) {
    for (int index = 0; index < edits.count; ++index) {
        float& logit = logits[edits.tokens[index]];
        logit = edit(logit - normalizer, edits.factors[index]) + normalizer;
    }
}

// Returns what the edits make of one token's logit.
inline float edited(const Edits& edits, int token, float logit) {
    for (int index = 0; index < edits.count; ++index) {
        logit = edits.tokens[index] == token ? edit(logit, edits.factors[index]) : logit;
    }
    return logit;
}

// Returns each token's edits, which are checked to lie within the vocabulary.
inline std::vector<Edits> read_edits(const Pass& pass, int vocabulary) {
    std::vector<Edits> edits;
    Span<int32_t> counts = pass.integers("edit_counts", pass.tokens());
    Span<int32_t> edited = pass.integers("edit_ids");
    Span<float> factors = pass.floats("edit_factors", edited.size);
    size_t used = 0;
    for (int token = 0; token < pass.tokens(); ++token) {
        int count = require_within("a token's number of edits", counts[token], 0, edited.size - used);
        edits.push_back({edited.data + used, factors.data + used, count});
        for (size_t end = used + count; used < end; ++used) {
            require_within("an edited token", edited[used], 0, vocabulary - 1);
            require(factors[used] >= 0, "an edit's factor is negative, and would reverse the order of logits");
        }
    }
    return edits;
}

// The tokens that a speech model's timestamp rules allow, as in engines/verifier/logits.py.
struct Bounds {
    Range text;
    Range timestamps;

    bool allow(int token) const {
        return (text.first <= token && token < text.end) || (timestamps.first <= token && token < timestamps.end);
    }
};

// Returns each token's bounds, cut to the vocabulary. Unless the program is `bounded`, every token is text.
inline std::vector<Bounds> read_bounds(const Pass& pass, bool bounded, int vocabulary) {
    constexpr size_t kEdges = 4;
    std::vector<Bounds> all(pass.tokens(), {{0, vocabulary}, {vocabulary, vocabulary}});
    if (bounded) {
        const int32_t* edges = pass.integers("bounds", pass.tokens() * kEdges).data;
        for (Bounds& bounds : all) {
            int least = 0;
            for (int* edge : {&bounds.text.first, &bounds.text.end, &bounds.timestamps.first, &bounds.timestamps.end}) {
                least = *edge = std::clamp(*edges++, least, vocabulary);
            }
        }
    }
    return all;
}

}  // namespace specdec
