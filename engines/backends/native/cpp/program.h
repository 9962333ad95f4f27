// An encoder, a verifier or a drafter: a list of operations that is checked at load and then run pass by pass.
#pragma once

#include <memory>
#include <vector>

#include "operations/operation.h"

namespace specdec {

struct ProgramText {
    RowLayout layout;
    std::vector<Fields> instructions;
};

class Program {
public:
    Program(Machine& machine, const ProgramText& text);

    void run(const Tensors& tensors, Range slots) const;

private:
    void assign_buffers(const ValueTable& values);

    Machine& machine_;
    RowLayout layout_;
    std::vector<std::unique_ptr<Operation>> operations_;
    std::vector<int> buffer_of_value_;
};

}  // namespace specdec
