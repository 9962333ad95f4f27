// A speech model's front end: its frames of features, and the neighbourhoods that make a convolution a linear layer.
#include <algorithm>

#include "operation.h"

namespace specdec {
namespace {

// The caller's `tensor`, which holds `frames` rows for each row of the pass.
struct LoadFrames : Operation {
    std::string tensor;
    int frames;
    Value output;

    explicit LoadFrames(Instruction& in)
        : tensor(in.text("tensor")), frames(in.size("frames")), output(in.output(in.size("width"))) {}

    void run(Pass& pass) const override {
        const int64_t count = require_within("the number of frames", int64_t(pass.batch()) * frames, 1, kLargestSize);
        Span<float> given = pass.floats(tensor, size_t(count) * output.width);
        Matrix rows = pass.write(output, count);
        for (int row = 0; row < rows.count; ++row) {
            std::copy_n(&given[size_t(row) * output.width], output.width, rows[row]);
        }
    }
};

// Every `stride`-th frame, with the one before and the one after it at its sides. Zeros lie beyond a row's ends.
struct Neighbours : Operation {
    static constexpr int kTaps = 3;
    Value input;
    int stride;
    Value output;

    explicit Neighbours(Instruction& in)
        : input(in.input()), stride(in.size("stride")), output(in.output(int64_t(kTaps) * input.width)) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input);
        require(from.count % (int64_t(pass.batch()) * stride) == 0, "the rows do not hold equally many frames");
        const int frames = from.count / pass.batch();
        Matrix to = pass.write(output, from.count / stride);
        pass.for_each(to.count, output.width, [&](int row, int) {
            const int centre = row * stride;
            for (int tap = 0; tap < kTaps; ++tap) {
                float* part = to[row] + tap * input.width;
                const int frame = centre % frames + tap - 1;
                if (frame < 0 || frame == frames) {
                    std::fill_n(part, input.width, 0.0f);
                } else {
                    std::copy_n(from[centre + tap - 1], input.width, part);
                }
            }
        });
    }
};

}  // namespace

const Operations kFrameOperations = {{"load_frames", make<LoadFrames>}, {"neighbours", make<Neighbours>}};

}  // namespace specdec
