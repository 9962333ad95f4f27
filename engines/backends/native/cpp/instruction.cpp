#include "instruction.h"

#include <cmath>
#include <limits>

namespace specdec {

template <class T>
const T& Instruction::take(const std::string& key) {
    auto found = fields_.find(key);
    if (found == fields_.end() || !std::holds_alternative<T>(found->second)) {
        throw Fault("the field " + key + " is missing or of the wrong type");
    }
    taken_.insert(key);
    return std::get<T>(found->second);
}

const std::string& Instruction::text(const std::string& key) { return take<std::string>(key); }

int Instruction::integer(const std::string& key, int least, int most) {
    return int(require_within(key.c_str(), take<int64_t>(key), least, most));
}

float Instruction::real(const std::string& key) {
    double value = take<double>(key);
    require(std::abs(value) <= std::numeric_limits<float>::max(), "a number is not finite");
    return float(value);
}

FloatType Instruction::float_type(const std::string& key) {
    static const std::map<std::string, FloatType> kByName = {
        {"float32", FloatType::kFloat32}, {"float16", FloatType::kFloat16}, {"bfloat16", FloatType::kBfloat16}};
    auto found = kByName.find(text(key));
    require(found != kByName.end(), "the type of the weights is unknown");
    return found->second;
}

int64_t Instruction::offset(const std::string& key) { return take<int64_t>(key); }

const float* Instruction::floats(const std::string& key, int count) {
    return machine.weights.floats(offset(key), count);
}

Value Instruction::input(const std::string& key) {
    auto found = values_.by_name.find(text(key));
    if (found == values_.by_name.end() || values_.lifetimes[found->second.id].written == index_) {
        throw Fault("the field " + key + " names no earlier value");
    }
    values_.lifetimes[found->second.id].last_read = index_;
    return found->second;
}

Value Instruction::input(const std::string& key, int expected_width) {
    Value value = input(key);
    require_within(("the width of " + key).c_str(), value.width, expected_width, expected_width);
    return value;
}

Value Instruction::output(int64_t width) {
    Value value = {int(values_.lifetimes.size()), int(require_within("the output's width", width, 1, kLargestSize))};
    require(values_.by_name.emplace(text("output"), value).second, "a value is written twice");
    values_.lifetimes.push_back({index_, index_});
    return value;
}

void Instruction::require_all_taken() const {
    for (const auto& [key, value] : fields_) {
        if (!taken_.count(key)) {
            throw Fault("the field " + key + " is unknown");
        }
    }
}

}  // namespace specdec
