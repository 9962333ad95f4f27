// Arithmetic on each row by itself. Most sums and products never come here: a linear layer applies them as it stores.
#include "operation.h"

namespace specdec {
namespace {

struct Normalize : Operation {
    Value input;
    Norm norm;
    Value output;

    explicit Normalize(Instruction& in)
        : input(in.input()),
          norm{in.floats("weight", input.width), in.optional_floats("bias", input.width), in.real("epsilon")},
          output(in.output(input.width)) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input);
        Matrix to = pass.write(output, from.count);
        pass.for_each(from.count, input.width,
                      [&](int row, int) { pass.kernels.normalize(norm, from[row], input.width, to[row]); });
    }
};

struct Add : Operation {
    Value input;
    Value addend;
    Value output;

    explicit Add(Instruction& in)
        : input(in.input()), addend(in.input("addend", input.width)), output(in.output(input.width)) {}

    void run(Pass& pass) const override {
        Matrix a = pass.read(input);
        Matrix b = pass.read(addend, a.count);
        Matrix to = pass.write(output, a.count);
        pass.for_each(a.count, input.width, [&](int row, int) {
            std::transform(a[row], a[row] + input.width, b[row], to[row], std::plus<float>());
        });
    }
};

struct Scale : Operation {
    Value input;
    float factor;
    Value output;

    explicit Scale(Instruction& in) : input(in.input()), factor(in.real("factor")), output(in.output(input.width)) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input);
        Matrix to = pass.write(output, from.count);
        pass.for_each(from.count, input.width, [&](int row, int) {
            std::transform(from[row], from[row] + input.width, to[row], [by = factor](float x) { return x * by; });
        });
    }
};

}  // namespace

const Operations kRowOperations = {{"norm", make<Normalize>}, {"add", make<Add>}, {"scale", make<Scale>}};

}  // namespace specdec
