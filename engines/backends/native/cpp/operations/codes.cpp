#include "codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace specdec {
namespace {

constexpr int kBlocksInATask = 16;
constexpr float kLargestSquares = 1e20f;  // of a state, so that nothing computed from it overflows
constexpr float kLeastPeak = 1e-20f;
// A token's error is about 0.4 of its norm, so this turns a variance by norms into one by errors.
constexpr float kNormsToErrors = 6;

}  // namespace

Codes::Codes(Instruction& in, int channels, int vocabulary)
    : channels_(require_within("a coded head's width", channels, 1, kMostParts * kQuad)),
      vocabulary_(vocabulary),
      state_means_(in.floats("state_means", channels)),
      state_factors_(in.floats("state_factors", channels)),
      mean_weights_(in.floats("mean_weights", channels)),
      centroids_(in.floats("centroids", channels * kCentroids)),
      deviations_(in.real("deviations")),
      trust_(in.real("trust")),
      means_(size_t(blocks()) * kCodeBlock, -INFINITY) {
    require(channels % (kQuad * kPartsInAByteSum) == 0, "a coded head's width is not a multiple of 32");
    require(deviations_ > 0 && deviations_ < 1e3f && trust_ > 0 && trust_ < 1, "a coded head's margins are impossible");
    std::copy_n(in.floats("token_means", vocabulary), vocabulary, means_.begin());
    const int parts = channels / kQuad;
    const uint8_t* codes = in.machine.weights.bytes(in.offset("codes"), blocks() * code_block_bytes(parts));
    head_ = {codes, parts, in.floats("norms", vocabulary), means_.data(), in.floats("errors", vocabulary)};
}

bool Codes::prepare(const float* state, ScanRow& row, float* scratch) const {
    float squares[kQuad] = {}, shifts[kQuad] = {}, peaks[kCentroids] = {};
    for (int first = 0; first < channels_; first += kQuad) {
        float z[kQuad];
        for (int place = 0; place < kQuad; ++place) {
            const int channel = first + place;
            z[place] = (state[channel] - state_means_[channel]) * state_factors_[channel];
            squares[place] += z[place] * z[place];
            shifts[place] += state[channel] * mean_weights_[channel];
        }
        const float* own = centroids_ + first * kCentroids;
        float* products = scratch + first / kQuad * kCentroids;
#pragma GCC unroll 1  // or GCC unrolls it instead of vectorizing it
        for (int index = 0; index < kCentroids; ++index) {
            const float product = z[0] * own[index] + z[1] * own[kCentroids + index] +
                                  z[2] * own[2 * kCentroids + index] + z[3] * own[3 * kCentroids + index];
            products[index] = product;
            peaks[index] = std::max(peaks[index], std::abs(product));
        }
    }
    const float total_squares = squares[0] + squares[1] + squares[2] + squares[3];
    row.shift = shifts[0] + shifts[1] + shifts[2] + shifts[3];
    if (!(total_squares < kLargestSquares && std::isfinite(row.shift))) {
        return false;
    }

    row.step = std::max(*std::max_element(peaks, peaks + kCentroids), kLeastPeak) / kEntryLevels;
    row.least = -row.step * kEntryLevels * head_.parts;
    const float inverse = 1 / row.step;
    uint8_t* entries = row.entries;
    for (size_t index = 0, end = entry_bytes(); index < end; ++index) {
        const float shifted = scratch[index] * inverse + kRounder;
        uint32_t level;  // in the low byte
        std::memcpy(&level, &shifted, sizeof level);
        entries[index] = uint8_t(level + kEntryLevels);
    }
    const float rounding_variance = head_.parts * row.step * row.step / 12;
    row.spread = std::sqrt(total_squares / channels_ + kNormsToErrors * rounding_variance);
    row.margin = deviations_ * row.spread;
    return true;
}

void Codes::scan(Pass& pass, const std::vector<ScanRow>& rows) const {
    pass.machine.pool.run(ceil_div(blocks(), kBlocksInATask), [&](int task, int) {
        const Range own = {task * kBlocksInATask, std::min((task + 1) * kBlocksInATask, blocks())};
        pass.kernels.scan(head_, rows.data(), int(rows.size()), own);
    });
}

}  // namespace specdec
