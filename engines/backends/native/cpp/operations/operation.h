// An operation takes its fields from an instruction at load, and checks what depends on a pass as it runs.
// export/graphs/targets/native.py writes the instructions.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "../instruction.h"

namespace specdec {

class Operation {
public:
    virtual ~Operation() = default;
    virtual void run(Pass& pass) const = 0;
};

template <class Kind>
std::unique_ptr<Operation> make(Instruction& instruction) {
    return std::make_unique<Kind>(instruction);
}

// Operations by the name in an instruction's field "op". Each file of operations defines one of these.
using Operations = std::map<std::string, std::unique_ptr<Operation> (*)(Instruction&)>;

extern const Operations kLookupOperations;
extern const Operations kRowOperations;
extern const Operations kLinearOperations;
extern const Operations kHeadOperations;
extern const Operations kCodedHeadOperations;
extern const Operations kAttentionOperations;
extern const Operations kVerdictOperations;
extern const Operations kDraftOperations;
extern const Operations kFrameOperations;

}  // namespace specdec
