// The dense nodes of cuda_ops/onnx.py as IPluginV3 plugins, for TensorRT 10 and later.
#include <NvInferRuntime.h>

#include <cstdio>

#include "cuda_ops/fps/fps.h"
#include "cuda_ops/neighbors/neighbors.h"

namespace cuda_ops {
namespace {

using namespace nvinfer1;

ILoggerFinder* logger_finder = nullptr;

// Exceptions must not propagate into TensorRT: this logs them and returns a nonzero status.
template <class Function>
int32_t run_with_status(Function function) noexcept try {
  function();
  return 0;
} catch (const std::exception& error) {
  ILogger* logger = logger_finder ? logger_finder->findLogger() : nullptr;
  if (logger) logger->log(ILogger::Severity::kERROR, error.what());
  else std::fprintf(stderr, "cuda_ops: %s\n", error.what());
  return 1;
}

// Depending on its version, the ONNX parser passes an integer attribute as INT32 or INT64.
double read_field(const PluginFieldCollection* fields, const std::string& name) {
  for (int i = 0; fields && i < fields->nbFields; ++i) {
    const PluginField& field = fields->fields[i];
    if (!field.name || name != field.name || !field.data || field.length != 1) continue;
    if (field.type == PluginFieldType::kINT32) return *static_cast<const int32_t*>(field.data);
    if (field.type == PluginFieldType::kINT64) return *static_cast<const int64_t*>(field.data);
    if (field.type == PluginFieldType::kFLOAT32) return *static_cast<const float*>(field.data);
  }
  throw std::invalid_argument("the field " + name + " must be one INT32, INT64 or FLOAT32");
}

int32_t read_count(const PluginFieldCollection* fields, const std::string& name) {
  const double value = read_field(fields, name);
  if (value >= 1 && value <= kMaxPoints && value == int32_t(value)) return value;
  throw std::invalid_argument("the field " + name + " must be an integer from 1 to 2^30");
}

struct Batch {
  int cloud_count, cloud_size;

  explicit Batch(const Dims& dims) : cloud_count(dims.d[0]), cloud_size(dims.d[1]) {
    require(dims.nbDims == 3 && dims.d[2] == 3 && dims.d[0] >= 0 && dims.d[1] >= 0, "points must be (B, N, 3)");
    require(double(dims.d[0]) * dims.d[1] <= kMaxPoints, "the point count must be at most 2^30");
  }
  int point_count() const { return cloud_count * cloud_size; }
};

struct FpsNode {
  static constexpr const char* kName = "FarthestPointSample";
  static constexpr int kInputCount = 1;
  static constexpr int kOutputCount = 1;
  int32_t count = 0;

  void read_fields(const PluginFieldCollection* collection) { count = read_count(collection, "count"); }
  std::vector<PluginField> get_fields() const { return {{"count", &count, PluginFieldType::kINT32, 1}}; }
  DimsExprs get_output_shape(const DimsExprs* inputs, IExprBuilder& builder) const {
    return {2, {inputs->d[0], builder.constant(count)}};
  }

  void check_shapes(Batch batch, Batch) const {
    require(batch.cloud_size > 0, "cannot sample from an empty cloud");
    require(int64_t(batch.cloud_count) * count <= kMaxPoints, "the sample count must be at most 2^30");
  }
  size_t get_workspace_size(Batch batch, Batch) const {
    return cuda::get_fps_workspace_size({}, nullptr, batch.cloud_count, batch.point_count(), batch.cloud_size);
  }
  void run(Context context, Batch batch, Batch, const void* const* inputs, void* const* outputs,
           void* workspace) const {
    cuda::sample_farthest_points(context, static_cast<const float*>(inputs[0]), nullptr, nullptr, batch.cloud_count,
                                 batch.point_count(), batch.cloud_size, batch.cloud_count * count, workspace,
                                 static_cast<int64_t*>(outputs[0]));
  }
};

struct NeighborsNode {
  static constexpr const char* kName = "Neighbors";
  static constexpr int kInputCount = 2;
  static constexpr int kOutputCount = 2;
  int32_t k = 0;
  float radius = 0;

  void read_fields(const PluginFieldCollection* collection) {
    k = read_count(collection, "k");
    radius = read_field(collection, "radius");
    require(radius >= 0, "the field radius must not be negative or NaN");
  }
  std::vector<PluginField> get_fields() const {
    return {{"k", &k, PluginFieldType::kINT32, 1}, {"radius", &radius, PluginFieldType::kFLOAT32, 1}};
  }
  DimsExprs get_output_shape(const DimsExprs* inputs, IExprBuilder& builder) const {
    return {3, {inputs[1].d[0], inputs[1].d[1], builder.constant(k)}};
  }

  void check_shapes(Batch batch, Batch queries) const {
    require(batch.cloud_count == queries.cloud_count, "points and queries must have the same number of clouds");
  }
  size_t get_workspace_size(Batch batch, Batch queries) const {
    return cuda::get_neighbors_workspace_size({}, nullptr, batch.cloud_count, batch.point_count(), batch.cloud_size,
                                              queries.point_count());
  }
  void run(Context context, Batch batch, Batch queries, const void* const* inputs, void* const* outputs,
           void* workspace) const {
    cuda::find_neighbors(context, static_cast<const float*>(inputs[0]), nullptr, static_cast<const float*>(inputs[1]),
                         nullptr, batch.cloud_count, batch.point_count(), batch.cloud_size, queries.point_count(), k,
                         radius, workspace, static_cast<int64_t*>(outputs[0]), static_cast<float*>(outputs[1]));
  }
};

// A plugin and its creator have the same name, version and namespace.
template <class Node, class Interface>
struct NamedInterface : Interface {
  const char* getPluginName() const noexcept override { return Node::kName; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
};

// The inputs are (B, N, 3) floats, with the queries last. The first output is INT64 indices.
template <class Node>
class Plugin : public IPluginV3,
               public NamedInterface<Node, IPluginV3OneCore>,
               public IPluginV3OneBuild,
               public IPluginV3OneRuntime {
 public:
  explicit Plugin(Node node) : node_(node) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(node_); }

  int32_t getNbOutputs() const noexcept override { return Node::kOutputCount; }
  int32_t getOutputDataTypes(DataType* types, int32_t output_count, const DataType*,
                             int32_t input_count) const noexcept override {
    return run_with_status([&] {
      check_counts(input_count, output_count);
      for (int i = 0; i < output_count; ++i) types[i] = get_tensor_type(input_count + i);
    });
  }
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t output_count, IExprBuilder& builder) noexcept override {
    return run_with_status([&] {
      check_counts(input_count, output_count);
      for (int i = 0; i < input_count; ++i) require(inputs[i].nbDims == 3, "points must be (B, N, 3)");
      for (int i = 0; i < output_count; ++i) outputs[i] = node_.get_output_shape(inputs, builder);
    });
  }
  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* descriptors, int32_t,
                                 int32_t) noexcept override {
    return descriptors[position].desc.format == TensorFormat::kLINEAR &&
           descriptors[position].desc.type == get_tensor_type(position);
  }
  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count, const DynamicPluginTensorDesc*,
                          int32_t output_count) noexcept override {
    return run_with_status([&] {
      check_counts(input_count, output_count);
      node_.check_shapes(Batch(inputs[0].max), Batch(inputs[kQueryInput].max));
    });
  }
  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    size_t bytes = 0;
    run_with_status([&] { bytes = node_.get_workspace_size(Batch(inputs[0].max), Batch(inputs[kQueryInput].max)); });
    return bytes;
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count, const PluginTensorDesc*,
                        int32_t output_count) noexcept override {
    return run_with_status([&] {
      check_counts(input_count, output_count);
      node_.check_shapes(Batch(inputs[0].dims), Batch(inputs[kQueryInput].dims));
    });
  }
  int32_t enqueue(const PluginTensorDesc* descriptors, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return run_with_status([&] {
      const Batch batch(descriptors[0].dims);
      const Batch queries(descriptors[kQueryInput].dims);
      node_.check_shapes(batch, queries);
      require(workspace || !node_.get_workspace_size(batch, queries), "these shapes need a workspace");
      node_.run({1, stream}, batch, queries, inputs, outputs, workspace);
      const cudaError_t status = cudaGetLastError();
      require(status == cudaSuccess, cudaGetErrorString(status));
    });
  }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

 private:
  static constexpr int kQueryInput = Node::kInputCount - 1;

  static DataType get_tensor_type(int position) {
    return position == Node::kInputCount ? DataType::kINT64 : DataType::kFLOAT;
  }
  static void check_counts(int input_count, int output_count) {
    require(input_count == Node::kInputCount && output_count == Node::kOutputCount,
            "wrong number of inputs or outputs");
  }

  const Node node_;
  const std::vector<PluginField> fields_ = node_.get_fields();
  const PluginFieldCollection collection_{int32_t(fields_.size()), fields_.data()};
};

template <class Node>
class Creator : public NamedInterface<Node, IPluginCreatorV3One> {
 public:
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields, TensorRTPhase) noexcept override {
    IPluginV3* plugin = nullptr;
    run_with_status([&] {
      Node node;
      node.read_fields(fields);
      plugin = new Plugin<Node>(node);
    });
    return plugin;
  }

 private:
  const Node default_node_{};
  const std::vector<PluginField> fields_ = default_node_.get_fields();
  const PluginFieldCollection collection_{int32_t(fields_.size()), fields_.data()};
};

}  // namespace
}  // namespace cuda_ops

#pragma GCC visibility push(default)
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { cuda_ops::logger_finder = finder; }

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static cuda_ops::Creator<cuda_ops::FpsNode> fps_creator;
  static cuda_ops::Creator<cuda_ops::NeighborsNode> neighbors_creator;
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&fps_creator, &neighbors_creator};
  count = std::size(creators);
  return creators;
}
#pragma GCC visibility pop
