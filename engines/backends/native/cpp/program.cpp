#include "program.h"

#include <algorithm>

namespace specdec {
namespace {

std::unique_ptr<Operation> read_operation(Instruction& instruction) {
    const std::string& name = instruction.text("op");
    for (const Operations* family :
         {&kLookupOperations, &kRowOperations, &kLinearOperations, &kHeadOperations, &kCodedHeadOperations,
          &kAttentionOperations, &kVerdictOperations, &kDraftOperations, &kFrameOperations}) {
        if (auto found = family->find(name); found != family->end()) {
            std::unique_ptr<Operation> operation = found->second(instruction);
            instruction.require_all_taken();
            return operation;
        }
    }
    throw Fault("the operation " + name + " is unknown");
}

}  // namespace

Program::Program(Machine& machine, const ProgramText& text) : machine_(machine), layout_(text.layout) {
    ValueTable values;
    for (const Fields& fields : text.instructions) {
        const int index = int(operations_.size());
        Instruction instruction(machine, values, index, fields);
        try {
            operations_.push_back(read_operation(instruction));
        } catch (const Fault& fault) {
            throw Fault("in instruction " + std::to_string(index) + ", " + fault.what());
        }
    }
    assign_buffers(values);
}

// Each value reuses the first buffer whose content is no longer needed.
void Program::assign_buffers(const ValueTable& values) {
    std::vector<int> busy_until;
    for (const auto& [written, last_read] : values.lifetimes) {
        size_t buffer = 0;
        while (buffer < busy_until.size() && busy_until[buffer] >= written) {
            ++buffer;
        }
        busy_until.resize(std::max(busy_until.size(), buffer + 1));
        busy_until[buffer] = last_read;
        buffer_of_value_.push_back(int(buffer));
    }
    machine_.buffers.resize(std::max(machine_.buffers.size(), busy_until.size()));
}

void Program::run(const Tensors& tensors, Range slots) const {
    Pass pass(machine_, buffer_of_value_, layout_, tensors, slots);
    for (const auto& operation : operations_) {
        if (!pass.ended) {
            operation->run(pass);
        }
    }
}

}  // namespace specdec
