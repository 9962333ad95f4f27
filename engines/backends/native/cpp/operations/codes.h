// A product quantization of a head, with one bit for each weight. export/graphs/screen.py makes it and has the
// formulas.
//
// It guesses every logit, and knows how far off a guess tends to be. A token's *bound* is its guess plus several of
// those standard deviations. Unlike the bound in screen.h, it holds almost always and is not proven.
#pragma once

#include <vector>

#include "../instruction.h"

namespace specdec {

class Codes {
public:
    Codes(Instruction& in, int channels, int vocabulary);
    Codes(const Codes&) = delete;

    int blocks() const { return ceil_div(vocabulary_, kCodeBlock); }
    size_t entry_bytes() const { return size_t(head_.parts) * kCentroids; }

    // Fills in the look-up tables of `row` and the numbers that go with them. Returns false if the state is too large
    // or not finite. `scratch` has room for entry_bytes() floats.
    bool prepare(const float* state, ScanRow& row, float* scratch) const;
    // Writes the rows' bounds.
    void scan(Pass& pass, const std::vector<ScanRow>& rows) const;
    // Turns a row's bounds into estimates that suit a softmax: the logarithm of what exp(logit) is expected to be.
    void estimate(const Kernels& kernels, const ScanRow& row) const { kernels.estimate(head_, row, trust_, blocks()); }

private:
    int channels_;
    int vocabulary_;
    const float* state_means_;  // this and the next two are by channel
    const float* state_factors_;
    const float* mean_weights_;
    const float* centroids_;  // [channel][centroid]
    float deviations_;        // between a guess and its bound
    float trust_;             // the share of a guess's variance that is the logit's own
    std::vector<float> means_;
    CodedHead head_;
};

}  // namespace specdec
