// Calls the TensorRT plugins as a builder and a runtime do, and compares their results with brute force on the host.
// `tensorrt_test --time` prints the time of `enqueue` for PointNet++'s four nodes instead.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <deque>
#include <memory>
#include <random>

#include "cuda_ops/spatial/geometry.h"

using namespace nvinfer1;
using namespace cuda_ops;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

#define CHECK(condition) ((condition) ? void() : (std::printf("line %d: %s\n", __LINE__, #condition), std::exit(1)))

struct ConstantExpression : IDimensionExpr, apiv::VDimensionExpr {
  int64_t value;
  explicit ConstantExpression(int64_t value) : value(value) { mImpl = this; }
  bool isConstant() const override { return true; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
};

struct ExpressionBuilder : IExprBuilder, apiv::VExprBuilder {
  std::deque<ConstantExpression> expressions;
  ExpressionBuilder() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) override { return &expressions.emplace_back(value); }
  const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) override {
    abort();
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override { abort(); }
};

using Plugin = std::unique_ptr<IPluginV3>;

Plugin create_plugin(const std::string& name, std::vector<PluginField> fields,
                     TensorRTPhase phase = TensorRTPhase::kBUILD) {
  int32_t count;
  IPluginCreatorInterface* const* creators = getCreators(count);
  const PluginFieldCollection collection{int32_t(fields.size()), fields.data()};
  for (int i = 0; i < count; ++i) {
    auto* creator = static_cast<IPluginCreatorV3One*>(creators[i]);
    if (name == creator->getPluginName()) return Plugin(creator->createPlugin("node", &collection, phase));
  }
  return nullptr;
}

Plugin create_fps_plugin(int64_t count) {
  return create_plugin("FarthestPointSample", {{"count", &count, PluginFieldType::kINT64, 1}});
}

Plugin create_neighbors_plugin(int32_t k, float radius) {
  return create_plugin("Neighbors",
                       {{"k", &k, PluginFieldType::kINT32, 1}, {"radius", &radius, PluginFieldType::kFLOAT32, 1}});
}

IPluginV3OneBuild& get_build_interface(const Plugin& plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& get_runtime_interface(const Plugin& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// Simulates an engine file: copies the serialized fields, destroys the plugin and creates another from them.
Plugin serialize_and_restore(Plugin plugin) {
  const std::string name =
      static_cast<IPluginV3OneCore*>(plugin->getCapabilityInterface(PluginCapabilityType::kCORE))->getPluginName();
  const PluginFieldCollection* stored = get_runtime_interface(plugin).getFieldsToSerialize();
  std::vector<PluginField> fields(stored->fields, stored->fields + stored->nbFields);
  std::deque<uint32_t> words;
  for (PluginField& field : fields) {
    memcpy(&words.emplace_back(), field.data, 4);
    field.data = &words.back();
  }
  plugin.reset();
  return Plugin(get_runtime_interface(create_plugin(name, fields, TensorRTPhase::kRUNTIME)).attachToContext(nullptr));
}

DynamicPluginTensorDesc make_descriptor(Dims dims, DataType type = DataType::kFLOAT) {
  return {{dims, type, TensorFormat::kLINEAR, 1}, dims, dims, dims};
}

int64_t count_elements(const Dims& dims) { return dims.d[0] * dims.d[1] * (dims.nbDims == 3 ? dims.d[2] : 1); }

// One node, built for the largest shapes of a profile and run on random lattice points of `sizes`.
struct PluginRun {
  std::vector<std::vector<float>> inputs;
  std::vector<int64_t> index;
  std::vector<float> distance;
  size_t workspace_bytes;
  float milliseconds;

  PluginRun(Plugin plugin, int cloud_count, std::vector<int> sizes, int repeat_count = 1) {
    CHECK(plugin);
    const int input_count = sizes.size();
    const int output_count = get_build_interface(plugin).getNbOutputs();
    ExpressionBuilder builder;
    IExprBuilder& exprs = builder;
    std::vector<DynamicPluginTensorDesc> descriptors;
    DimsExprs input_shapes[2], output_shapes[2];
    for (int i = 0; i < input_count; ++i) {
      descriptors.push_back(make_descriptor(Dims{3, {cloud_count, sizes[i], 3}}));
      descriptors[i].max.d[0] = 32;
      input_shapes[i] = {3, {exprs.constant(cloud_count), exprs.constant(sizes[i]), exprs.constant(3)}};
    }
    DataType input_types[2] = {DataType::kFLOAT, DataType::kFLOAT};
    DataType output_types[2];
    CHECK(get_build_interface(plugin).getOutputDataTypes(output_types, output_count, input_types, input_count) == 0 &&
          output_types[0] == DataType::kINT64);
    CHECK(get_build_interface(plugin).getOutputShapes(input_shapes, input_count, nullptr, 0, output_shapes,
                                                      output_count, exprs) == 0);
    for (int i = 0; i < output_count; ++i) {
      Dims dims{output_shapes[i].nbDims};
      for (int axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = output_shapes[i].d[axis]->getConstantValue();
      descriptors.push_back(make_descriptor(dims, output_types[i]));
    }
    std::vector<PluginTensorDesc> static_descriptors;
    for (int i = 0; i < input_count + output_count; ++i) {
      CHECK(get_build_interface(plugin).supportsFormatCombination(i, descriptors.data(), input_count, output_count));
      static_descriptors.push_back(descriptors[i].desc);
    }
    CHECK(get_build_interface(plugin).configurePlugin(descriptors.data(), input_count, &descriptors[input_count],
                                                      output_count) == 0);
    workspace_bytes = get_build_interface(plugin).getWorkspaceSize(descriptors.data(), input_count,
                                                                   &descriptors[input_count], output_count);
    plugin = serialize_and_restore(std::move(plugin));

    std::mt19937 generator(0);
    void* buffers[5] = {};
    for (int i = 0; i < input_count + output_count; ++i) {
      const size_t value_count = count_elements(static_descriptors[i].dims);
      const size_t bytes = value_count * (i == input_count ? 8 : 4);
      CHECK(cudaMalloc(&buffers[i], bytes) == cudaSuccess);
      if (i >= input_count) continue;
      for (float& value : inputs.emplace_back(value_count)) value = generator() % 64 / 32.f;
      cudaMemcpy(buffers[i], inputs[i].data(), bytes, cudaMemcpyHostToDevice);
    }
    void*& workspace = buffers[4];
    if (workspace_bytes) CHECK(cudaMalloc(&workspace, workspace_bytes) == cudaSuccess);
    CHECK(get_runtime_interface(plugin).onShapeChange(static_descriptors.data(), input_count,
                                                      &static_descriptors[input_count], output_count) == 0);
    cudaDeviceSynchronize();

    // Capture fails if the plugin synchronizes, allocates or launches on a stream other than the caller's.
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaStreamCreate(&stream);
    const auto enqueue = [&] {
      CHECK(!get_runtime_interface(plugin).enqueue(static_descriptors.data(), &static_descriptors[input_count], buffers,
                                                   &buffers[input_count], workspace, stream));
    };
    enqueue();
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    enqueue();
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaSuccess);

    cudaEvent_t start, stop;
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
    cudaEventRecord(start, stream);
    for (int i = 0; i < repeat_count; ++i) enqueue();
    cudaEventRecord(stop, stream);
    CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
    cudaEventElapsedTime(&milliseconds, start, stop);
    milliseconds /= repeat_count;

    index.resize(count_elements(static_descriptors[input_count].dims));
    distance.resize(index.size());
    cudaMemcpy(index.data(), buffers[input_count], index.size() * 8, cudaMemcpyDeviceToHost);
    if (output_count == 2) {
      cudaMemcpy(distance.data(), buffers[input_count + 1], index.size() * 4, cudaMemcpyDeviceToHost);
    }
    for (void* buffer : buffers) cudaFree(buffer);
  }

  int get_squared_distance(int row, int other_input, int other_row) const {
    const Point other = load_point(inputs[other_input].data(), other_row);
    return squared_distance(load_point(inputs[0].data(), row), other.x, other.y, other.z);
  }
};

void test_sampling_matches_brute_force(int cloud_count, int size, int count) {
  const PluginRun run(create_fps_plugin(count), cloud_count, {size});
  CHECK(run.index.size() == size_t(cloud_count * count));
  for (int cloud = 0; cloud < cloud_count; ++cloud) {
    std::vector<int> nearest(size, kInfinityBits);
    for (int i = 0; i < count; ++i) {
      const int row = std::max_element(nearest.begin(), nearest.end()) - nearest.begin();
      CHECK(run.index[cloud * count + i] == row);
      for (int j = 0; j < size; ++j) {
        nearest[j] = std::min(nearest[j], run.get_squared_distance(cloud * size + j, 0, cloud * size + row));
      }
    }
  }
}

void test_search_matches_brute_force(int cloud_count, int size, int query_count, int k, float radius) {
  const PluginRun run(create_neighbors_plugin(k, radius), cloud_count, {size, query_count});
  CHECK(run.index.size() == size_t(cloud_count * query_count * k));
  for (int query = 0; query < cloud_count * query_count; ++query) {
    std::vector<Key> keys;
    for (int j = 0; j < size; ++j) {
      keys.push_back(make_key(run.get_squared_distance(query / query_count * size + j, 1, query), j));
    }
    std::partial_sort(keys.begin(), keys.begin() + k, keys.end());
    for (int j = 0; j < k; ++j) {
      const float squared = bit_cast<float>(get_key_distance(keys[j]));
      CHECK(run.index[query * k + j] == (squared < radius * radius ? get_key_row(keys[j]) : -1));
      CHECK(run.distance[query * k + j] == (squared < radius * radius ? std::sqrt(squared) : INFINITY));
    }
  }
}

void test_invalid_fields_and_shapes_are_rejected() {
  CHECK(!create_fps_plugin(0) && !create_fps_plugin(int64_t(1) << 40) && !create_plugin("FarthestPointSample", {}) &&
        !create_neighbors_plugin(4, -1));
  const Plugin plugin = create_fps_plugin(8);
  DynamicPluginTensorDesc descriptors[] = {make_descriptor(Dims{3, {1, 16, 3}}, DataType::kHALF),
                                           make_descriptor(Dims{2, {1, 8}})};
  CHECK(!get_build_interface(plugin).supportsFormatCombination(0, descriptors, 1, 1) &&
        !get_build_interface(plugin).supportsFormatCombination(1, descriptors, 1, 1));
  for (const Dims& dims : {Dims{3, {1, 16, 4}}, Dims{2, {16, 3}}, Dims{3, {1, 0, 3}}}) {
    descriptors[0] = make_descriptor(dims);
    CHECK(get_build_interface(plugin).configurePlugin(descriptors, 1, descriptors + 1, 1) != 0);
    CHECK(get_runtime_interface(plugin).onShapeChange(&descriptors[0].desc, 1, &descriptors[1].desc, 1) != 0);
    CHECK(get_runtime_interface(plugin).enqueue(&descriptors[0].desc, &descriptors[1].desc, nullptr, nullptr, nullptr,
                                                nullptr) != 0);
  }
}

int main(int argc, char**) {
  if (argc > 1) {
    for (const int cloud_count : {1, 8, 32}) {
      const PluginRun runs[] = {{create_fps_plugin(512), cloud_count, {1024}, 200},
                                {create_neighbors_plugin(32, 0.2), cloud_count, {1024, 512}, 200},
                                {create_fps_plugin(128), cloud_count, {512}, 200},
                                {create_neighbors_plugin(64, 0.4), cloud_count, {512, 128}, 200}};
      std::printf("batch %2d:", cloud_count);
      for (const PluginRun& run : runs) std::printf("  %.3f ms, workspace %zu", run.milliseconds, run.workspace_bytes);
      std::puts("");
    }
    return 0;
  }
  test_invalid_fields_and_shapes_are_rejected();
  for (const int cloud_count : {1, 8, 32}) {
    test_sampling_matches_brute_force(cloud_count, 1024, 512);
    test_search_matches_brute_force(cloud_count, 1024, 64, 32, 0.4);
  }
  test_sampling_matches_brute_force(2, 20000, 300);
  test_search_matches_brute_force(2, 20000, 100, 40, INFINITY);
  std::puts("passed");
}
