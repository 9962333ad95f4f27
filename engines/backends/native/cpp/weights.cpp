#include "weights.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "fault.h"

namespace specdec {
namespace {

constexpr int kRowsInAPage = 64;    // of a table's rows that have been read
constexpr int kInputsInARead = 16;  // of a matrix that is being packed

// kQuad rows of a matrix, for one panel's outputs.
void interleave(const uint8_t* __restrict rows, size_t stride, uint8_t* __restrict packed) {
    for (int output = 0; output < kPanel; ++output) {
        for (int input = 0; input < kQuad; ++input) {
            packed[output * kQuad + input] = rows[input * stride + output] ^ kWeightOffset;
        }
    }
}

}  // namespace

WeightsFile::WeightsFile(const std::string& path) : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (descriptor_ < 0) {
        throw std::system_error(errno, std::generic_category(), "opening the weights file");
    }
    size_ = lseek(descriptor_, 0, SEEK_END);
}

WeightsFile::~WeightsFile() { close(descriptor_); }

void WeightsFile::require_range(int64_t offset, int64_t bytes) const {
    require(offset >= 0 && bytes <= size_ && offset <= size_ - bytes, "a tensor lies outside the weights file");
}

void WeightsFile::read(int64_t offset, int64_t bytes, void* into) const {
    require_range(offset, bytes);
    for (int64_t done = 0; done < bytes;) {
        ssize_t count = pread(descriptor_, static_cast<char*>(into) + done, bytes - done, offset + done);
        if (count < 0 && errno == EINTR) {
            continue;
        }
        require(count > 0, "the weights file was cut short while in use");
        done += count;
    }
}

Table::Table(const WeightsFile& file, TableShape shape, const float* scales)
    : file_(file), shape_(shape), scales_(scales) {
    require(shape.bits == 4 || shape.bits == 8, "a table has neither 4 nor 8 bits");
    file.require_range(shape.offset, shape.rows * stored_bytes());
    fetched_.resize(shape.rows);
}

void Table::read_row(const Kernels& kernels, int row, float* output) {
    require_within("an index into a table", row, 0, shape_.rows - 1);
    if (!fetched_[row]) {
        fetched_[row] = fetch(row);
    }
    kernels.dequantize(fetched_[row], scales_[row], shape_.width, output);
}

const int8_t* Table::fetch(int row) {
    const size_t padded = round_up(shape_.width, kBlock);
    if (pages_.empty() || rows_in_last_page_ == kRowsInAPage) {
        pages_.emplace_back(kRowsInAPage * padded);
        rows_in_last_page_ = 0;
    }
    int8_t* values = pages_.back().data() + rows_in_last_page_ * padded;
    file_.read(shape_.offset + row * stored_bytes(), stored_bytes(), values);
    ++rows_in_last_page_;
    if (shape_.bits == 4) {
        for (int index = shape_.width - 1; index >= 0; --index) {  // backwards, so that it can be done in place
            int nibble = uint8_t(values[index / 2]) >> (index % 2 * 4) & 15;
            values[index] = int8_t(nibble < 8 ? nibble : nibble - 16);
        }
    }
    return values;
}

const float* Weights::floats(int64_t offset, int count) {
    const float*& known = floats_[{offset, count}];
    if (!known) {
        float* values = arena_.take<float>(round_up(count, kGroup));
        file_.read(offset, int64_t(count) * sizeof(float), values);
        known = values;
    }
    return known;
}

std::vector<int32_t> Weights::integers(int64_t offset, int count) const {
    std::vector<int32_t> values(count);
    file_.read(offset, int64_t(count) * sizeof(int32_t), values.data());
    return values;
}

const uint8_t* Weights::matrix(int64_t offset, int inputs, int outputs) {
    const uint8_t*& known = matrices_[{offset, inputs, outputs}];
    if (known) {
        return known;
    }
    file_.require_range(offset, int64_t(inputs) * outputs);
    const int panels = ceil_div(outputs, kPanel);
    const size_t bytes = panel_bytes(ceil_div(inputs, kGroup));
    uint8_t* packed = arena_.take<uint8_t>(panels * bytes);

    // Padding may hold anything: `quantize` gives the extra inputs the level 0, and `floats` pads the scales with 0.
    std::vector<std::vector<uint8_t>> buffers(pool_.threads());
    pool_.run(ceil_div(inputs, kInputsInARead), [&](int task, int thread) {
        const int first = task * kInputsInARead;
        const int count = std::min(kInputsInARead, inputs - first);
        std::vector<uint8_t>& rows = buffers[thread];
        rows.resize(size_t(kInputsInARead) * outputs + kPanel);
        file_.read(offset + int64_t(first) * outputs, int64_t(count) * outputs, rows.data());
        for (int panel = 0; panel < panels; ++panel) {
            for (int input = 0; input < count; input += kQuad) {
                uint8_t* to = packed + panel * bytes + size_t(first + input) * kPanel;
                interleave(rows.data() + size_t(input) * outputs + panel * kPanel, outputs, to);
            }
        }
    });
    return known = packed;
}

Table& Weights::table(TableShape shape, int64_t scales) {
    auto key = std::tuple(shape.offset, shape.rows, shape.width, shape.bits, scales);
    return tables_.try_emplace(key, file_, shape, floats(scales, shape.rows)).first->second;
}

}  // namespace specdec
