// The Python binding, and the only file that depends on Python: it checks tensors and passes their addresses to
// a registered kernel.
#include <pybind11/pybind11.h>

#include <map>

#include "cuda_ops/native/kernel.h"

namespace py = pybind11;
using namespace cuda_ops;

namespace {

class Dispatcher {
 public:
  explicit Dispatcher(std::string name) : name_(std::move(name)) {}

  void add_overload(const registry::Kernel& kernel) {
    Overload overload{&kernel, {}, {}};
    for (const std::string& type : kernel.parameters) {
      const Kind kind = type == "int" ? INTEGER : type == "float" ? REAL : type == "any" ? ANY_POINTER : TYPED_POINTER;
      overload.kinds.push_back(kind);
      overload.dtypes.push_back(kind == TYPED_POINTER ? py::object(torch_.attr(type.c_str())) : py::none());
    }
    overloads_.push_back(std::move(overload));
  }

  int64_t operator()(const py::args& args) const {
    std::vector<registry::Argument> values(args.size());
    std::vector<py::object> dtypes(args.size());
    const int device = read_tensors(args, values, dtypes);
    const Overload& overload = select_overload(device >= 0, args, dtypes);
    const registry::Kernel& kernel = *overload.kernel;
    for (size_t i = 0; i < args.size(); ++i) {
      if (overload.kinds[i] == INTEGER) values[i].integer = get_item(args, i).cast<int64_t>();
      if (overload.kinds[i] == REAL) values[i].real = get_item(args, i).cast<double>();
    }
#ifdef CUDA_OPS_WITH_CUDA
    if (device >= 0) {
      const auto stream = torch_.attr(c_module_).attr(get_stream_)(device).cast<uintptr_t>();
      py::gil_scoped_release gil_release;
      return registry::call_on_device(device, kernel, {1, reinterpret_cast<void*>(stream)}, values.data());
    }
#endif
    const Context context{torch_.attr("get_num_threads")().cast<int>(), nullptr};
    py::gil_scoped_release gil_release;
    return kernel.call(context, values.data());
  }

 private:
  enum Kind { INTEGER, REAL, ANY_POINTER, TYPED_POINTER };
  struct Overload {
    const registry::Kernel* kernel;
    std::vector<Kind> kinds;
    std::vector<py::object> dtypes;
  };

  // Fills in the address and dtype of each tensor. Returns their CUDA device, or -1 for the CPU.
  int read_tensors(const py::args& args, std::vector<registry::Argument>& values,
                   std::vector<py::object>& dtypes) const {
    py::object device;
    for (size_t i = 0; i < args.size(); ++i) {
      const py::handle arg = get_item(args, i);
      if (!PyObject_TypeCheck(arg.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr()))) continue;
      const py::object argument_device = arg.attr(device_);
      if (!device) device = argument_device;
      if (!argument_device.equal(device)) {
        throw py::value_error(name_ + ": tensors are on different devices, " + to_text(device) + " and " +
                              to_text(argument_device));
      }
      if (!call_method(arg, is_contiguous_).cast<bool>()) {
        throw py::value_error(name_ + ": argument " + std::to_string(i) + " is not contiguous");
      }
      values[i].pointer = reinterpret_cast<void*>(call_method(arg, data_ptr_).cast<uintptr_t>());
      dtypes[i] = arg.attr(dtype_);
    }
    if (!device) throw py::type_error(name_ + ": at least one argument must be a tensor, to select the device");
    const auto type = device.attr(type_).cast<std::string>();
    if (type == "cpu") return -1;
    if (type != "cuda") throw py::value_error("cuda_ops takes CPU and CUDA tensors, not " + type);
#ifndef CUDA_OPS_WITH_CUDA
    throw std::runtime_error(
        "cuda_ops was built without CUDA and was given a CUDA tensor. Put nvcc on PATH and rebuild: run "
        "`make setup CUDA=ON`, or `CUDA_OPS_CUDA=ON pip install --force-reinstall --no-deps .`, in the checkout.");
#endif
    return device.attr(index_).cast<int>();
  }

  const Overload& select_overload(bool on_cuda, const py::args& args, const std::vector<py::object>& dtypes) const {
    for (const Overload& overload : overloads_) {
      const registry::Kernel& kernel = *overload.kernel;
      bool matches = kernel.on_cuda == on_cuda && kernel.parameters.size() == args.size();
      for (size_t i = 0; matches && i < args.size(); ++i) {
        const Kind kind = overload.kinds[i];
        if (kind == INTEGER || kind == REAL) matches = !dtypes[i];
        else if (dtypes[i]) matches = kind == ANY_POINTER || dtypes[i].is(overload.dtypes[i]);
        else matches = get_item(args, i).is_none();
      }
      if (matches) return overload;
    }
    std::string message = name_ + ": no " + (on_cuda ? "CUDA" : "CPU") + " kernel takes (";
    for (size_t i = 0; i < args.size(); ++i) message += (i ? ", " : "") + to_text(dtypes[i] ? dtypes[i] : args[i]);
    throw py::type_error(message + ")");
  }

  static py::handle get_item(const py::args& args, size_t index) { return PyTuple_GET_ITEM(args.ptr(), index); }
  // Unlike `attr(name)()`, this allocates neither a bound method nor an argument tuple.
  static py::object call_method(py::handle object, py::handle name) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static std::string to_text(const py::object& value) { return py::str(value); }
  static py::object intern_string(const char* name) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name));
  }

  std::string name_;
  std::vector<Overload> overloads_;
  py::object torch_ = py::module_::import("torch"), tensor_ = torch_.attr("Tensor");
  py::object device_ = intern_string("device"), dtype_ = intern_string("dtype");
  py::object data_ptr_ = intern_string("data_ptr"), is_contiguous_ = intern_string("is_contiguous");
  py::object type_ = intern_string("type"), index_ = intern_string("index");
  py::object c_module_ = intern_string("_C"), get_stream_ = intern_string("_cuda_getCurrentRawStream");
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Dispatcher>(module, "Kernel").def("__call__", &Dispatcher::operator());
  std::map<std::string, Dispatcher> dispatchers;
  for (const registry::Kernel& kernel : registry::get_kernels()) {
    dispatchers.try_emplace(kernel.name, kernel.name).first->second.add_overload(kernel);
  }
  for (auto& [name, dispatcher] : dispatchers) module.attr(name.c_str()) = py::cast(std::move(dispatcher));
#ifdef _OPENMP
  module.attr("with_openmp") = true;
#else
  module.attr("with_openmp") = false;
#endif
#ifdef CUDA_OPS_WITH_CUDA
  module.attr("with_cuda") = true;
  module.attr("architectures") = CUDA_OPS_ARCHITECTURES;
  module.attr("nvcc_version") = CUDA_OPS_NVCC;
#else
  module.attr("with_cuda") = false;
#endif
}
