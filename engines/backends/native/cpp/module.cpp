// The Python module. _native.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "model.h"
#include "training_matrix.h"

namespace py = pybind11;

namespace specdec {
namespace {

// A program bound to the caller's arrays, which it keeps alive.
class BoundProgram {
public:
    BoundProgram(std::shared_ptr<Model> model, std::string program, const std::map<std::string, py::buffer>& arrays,
                 int first_slot, int end_slot)
        : model_(std::move(model)), program_(std::move(program)), slots_{first_slot, end_slot} {
        for (const auto& [name, array] : arrays) {
            const py::buffer_info& view = views_.emplace_back(array.request(/*writable=*/true));
            require(PyBuffer_IsContiguous(view.view(), 'C'), "an array is not contiguous");
            require(reinterpret_cast<uintptr_t>(view.ptr) % sizeof(float) == 0, "an array is not aligned");
            if (view.item_type_is_equivalent_to<int32_t>()) {
                tensors_.integers[name] = {static_cast<int32_t*>(view.ptr), size_t(view.size)};
            } else {
                require(view.item_type_is_equivalent_to<float>(), "an array is neither int32 nor float32");
                tensors_.floats[name] = {static_cast<float*>(view.ptr), size_t(view.size)};
            }
        }
        require_no_overlap();
    }

    void run() const { model_->run(program_, tensors_, slots_); }

    std::optional<double> run_and_draft(const BoundProgram& drafter, const std::vector<int>& end_tokens) const {
        return model_->verify_and_draft(tensors_, drafter.tensors_, slots_, end_tokens);
    }

private:
    // If two tensors overlapped, an operation could overwrite an index that it has already checked.
    void require_no_overlap() const {
        std::vector<std::pair<uintptr_t, uintptr_t>> extents;
        for (const py::buffer_info& view : views_) {
            const auto start = reinterpret_cast<uintptr_t>(view.ptr);
            extents.emplace_back(start, start + view.size * view.itemsize);
        }
        std::sort(extents.begin(), extents.end());
        for (size_t index = 1; index < extents.size(); ++index) {
            require(extents[index - 1].second <= extents[index].first, "two tensors share their memory");
        }
    }

    std::shared_ptr<Model> model_;
    std::string program_;
    Range slots_;
    std::vector<py::buffer_info> views_;
    Tensors tensors_;
};

using ProgramTuple = std::tuple<std::string, std::string, std::string, std::vector<Fields>>;

std::shared_ptr<Model> load(const std::map<std::string, ProgramTuple>& programs, const std::string& weights,
                            const std::string& kernels, int threads, int slots, int source_capacity,
                            int output_capacity) {
    std::map<std::string, ProgramText> texts;
    for (const auto& [name, program] : programs) {
        const auto& [tokens, widths, positions, instructions] = program;
        texts[name] = {{tokens, widths, positions}, instructions};
    }
    // A forked child has none of the threads, and would wait for them for ever.
    auto destroy = [owner = getpid()](Model* model) {
        if (getpid() == owner) {
            delete model;
        }
    };
    py::gil_scoped_release released;
    return {new Model(texts, weights, kernels, threads, {slots, source_capacity, output_capacity}), destroy};
}

py::array_t<float> source_keys(Model& model, int slot, int layer, int head, int length) {
    std::vector<float> keys;
    {
        py::gil_scoped_release released;
        keys = model.source_keys(slot, layer, head, length);
    }
    return py::array_t<float>(keys.size(), keys.data());
}

using FloatArray = py::array_t<float, 0>;
using ContiguousFloats = py::array_t<float, py::array::c_style>;

StridedMatrix strided(const FloatArray& array) {
    require(array.ndim() == 2, "an array is not a matrix");
    const int rows = require_within("a matrix's rows", array.shape(0), 1, kLargestSize);
    const int columns = require_within("a matrix's columns", array.shape(1), 1, kLargestSize);
    return {array.data(), rows, columns, array.strides(0) / array.itemsize(), array.strides(1) / array.itemsize()};
}

TrainingMatrix round_matrix(const std::string& kernels, const FloatArray& weights,
                            const std::optional<ContiguousFloats>& factors, int threads) {
    const StridedMatrix matrix = strided(weights);
    require(!factors || factors->size() == matrix.columns, "there is not one factor for each input");
    require_within("the number of threads", threads, 1, kLargestSize);
    return {kernels_named(kernels), matrix, factors ? factors->data() : nullptr, threads};
}

void multiply_matrix(const TrainingMatrix& right, const FloatArray& left, ContiguousFloats output) {
    const StridedMatrix matrix = strided(left);
    require(matrix.columns == right.inputs(), "the two sides of a product do not match");
    require(output.size() == int64_t(matrix.rows) * round_up(right.outputs(), kPanel), "the output has another size");
    right.multiply(matrix, output.mutable_data());
}

std::vector<std::string> kernel_names() {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) {
        names.emplace_back(kernels->name);
    }
    return names;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    using namespace pybind11::literals;
    using WithoutGil = py::call_guard<py::gil_scoped_release>;

    py::register_exception<Fault>(module, "Fault");
    py::register_exception<WeightsChanged>(module, "WeightsChanged");
    module.def("supported_kernels", kernel_names);
    py::class_<Model, std::shared_ptr<Model>>(module, "Model")
        .def(py::init(&load), "programs"_a, "weights"_a, "kernels"_a, "threads"_a, "slots"_a, "source_capacity"_a,
             "output_capacity"_a)
        .def_property_readonly("slot_bytes", &Model::slot_bytes)
        .def("copy_slot", &Model::copy_slot, WithoutGil())
        .def("source_keys", source_keys);
    py::class_<BoundProgram>(module, "BoundProgram")
        .def(py::init<std::shared_ptr<Model>, std::string, const std::map<std::string, py::buffer>&, int, int>(),
             "model"_a.none(false), "program"_a, "arrays"_a, "first_slot"_a, "end_slot"_a)
        .def("run", &BoundProgram::run, WithoutGil())
        .def("run_and_draft", &BoundProgram::run_and_draft, WithoutGil());
    module.attr("PANEL") = kPanel;
    module.def("has_openmp", has_openmp);
    py::class_<TrainingMatrix>(module, "TrainingMatrix")
        .def(py::init(&round_matrix), "kernels"_a, "weights"_a, "factors"_a, "threads"_a)
        .def("multiply", multiply_matrix, "left"_a, "output"_a.noconvert());
}

}  // namespace specdec
